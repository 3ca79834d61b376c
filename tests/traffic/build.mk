$(BUILD)/tools/traffic: $(patsubst %,$(BUILD)/obj/tests/traffic/%.o,main clients server spoof) $(BUILD)/obj/support.a $(CORE)
	$(LINK)

test-programs bench-programs: $(BUILD)/tools/traffic
test-programs: $(BUILD)/obj/tests/traffic/port_nat.bpf.o
