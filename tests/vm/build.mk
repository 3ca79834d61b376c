# The packet tests again, without sanitizers, which are too slow under emulation.
VM_TESTS := $(patsubst %,$(BUILD)/vm/kernel_%_test,accuracy floods flows frames rates stateless tenants)

$(BUILD)/vm/%: $(BUILD)/obj/tests/unit/%.o $(BUILD)/obj/tests/unit/kernel_suite.o $(BUILD)/obj/support.a $(CORE)
	$(LINK) -lcmocka

test-programs: $(VM_TESTS)
