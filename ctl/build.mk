all: $(BUILD)/tollctl

$(BUILD)/tollctl: $(BUILD)/obj/ctl/main.o $(BUILD)/obj/ctl.a $(BUILD)/obj/lib.a
	$(LINK)

.PHONY: install-ctl
install: install-ctl

install-ctl: $(BUILD)/tollctl
	install -D -m 755 $< "$(DESTDIR)"$(PREFIX)/bin/tollctl
