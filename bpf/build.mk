# BPF objects are embedded in the programs that load them, as skeleton headers.
BPF_FLAGS := -target bpf -mcpu=v3 -std=gnu23 -fno-strict-aliasing -I. -Iinclude -idirafter /usr/include/$(MULTIARCH)

$(BUILD)/obj/%.bpf.o: %.bpf.c | check-toolchain
	@mkdir -p $(@D)
	$(CLANG) $(BPF_FLAGS) -Wall -Wextra $(if $(WERROR),-Werror) -O2 -g -fdebug-prefix-map=$(CURDIR)=. -MD -MP -c $< -o $@
	$(LLVM_STRIP) -g $@

$(BUILD)/gen/tollgate.skel.h: $(BUILD)/obj/bpf/tollgate.bpf.o
	@mkdir -p $(@D)
	$(BPFTOOL) gen skeleton $< name tg_skeleton >$@

$(BUILD)/tidy/%.bpf.ok: TIDY_FLAGS = $(BPF_FLAGS)

$(BUILD)/obj/agent/datapath/loader.o $(BUILD)/asan/agent/datapath/loader.o $(BUILD)/tidy/agent/datapath/loader.ok: \
    $(BUILD)/gen/tollgate.skel.h
