all: $(BUILD)/tollgated

$(BUILD)/tollgated: $(BUILD)/obj/agent/main.o $(BUILD)/obj/agent.a $(BUILD)/obj/lib.a
	$(LINK)

# The BATS files of the agent run this one, so that a leak or an invalid access fails them.
test-programs: $(BUILD)/asan/tollgated
$(BUILD)/asan/tollgated: $(BUILD)/asan/agent/main.o $(BUILD)/asan/agent.a $(BUILD)/asan/lib.a
	$(LINK_ASAN)

.PHONY: install-agent
install: install-agent
install-agent: $(BUILD)/tollgated
	install -D -m 755 $< "$(DESTDIR)"$(PREFIX)/sbin/tollgated
