# The last agent with map layout 1, built from the repository's history, for the upgrade test.
LAYOUT1_COMMIT := 46326b2

$(BUILD)/layout1/build/tollgated:
	rm -rf $(BUILD)/layout1 && mkdir -p $(BUILD)/layout1
	git -c safe.directory='$(CURDIR)' archive $(LAYOUT1_COMMIT) | tar -x -C $(BUILD)/layout1
	PATH=$(dir $(realpath $(shell command -v $(LLVM_STRIP)))):$$PATH $(MAKE) -s -C $(BUILD)/layout1 BUILD=build CC='$(CC)' \
	    CLANG=$(CLANG) WARNINGS=-w HARDEN= CFLAGS='-O0 -fzero-init-padding-bits=all' build/tollgated

.PHONY: test-layout1
test-layout1: all $(BUILD)/tools/traffic $(BUILD)/layout1/build/tollgated
	for mode in xdp tc; do MODE=$$mode BUILD=$(abspath $(BUILD)) bats tests/install/layout1.bats || exit; done
