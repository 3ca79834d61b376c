bench-programs test-programs: $(BUILD)/obj/tests/bench/peers.bpf.o
