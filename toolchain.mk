# The compilers, and the check of their versions. scripts/install-packages installs them.

# $(call get-macro,COMPILER,NAME): the value of a predefined macro, or 0 if the compiler or the macro is missing.
get-macro = $(or $(shell echo $(2) | $(1) -E -P -x c - 2>/dev/null | grep -x '[0-9][0-9]*'),0)
# $(call is-at-least,COMPILER,NAME,MINIMUM): "yes", or empty.
is-at-least = $(shell [ $(call get-macro,$(1),$(2)) -ge $(3) ] && echo yes)

ifeq ($(origin CC),default)
CC := $(if $(call is-at-least,cc,__GNUC__,16),cc,gcc-16)
endif
CLANG      ?= clang-22
CLANG_TIDY ?= clang-tidy-22
LLVM_STRIP ?= llvm-strip-22
BPFTOOL    ?= $(or $(shell command -v bpftool),/usr/sbin/bpftool)
MULTIARCH  := $(shell uname -m)-linux-gnu

.PHONY: check-toolchain
check-toolchain:
	$(if $(call is-at-least,$(CC),__GNUC__,16),,$(error GCC 16 or later is required, and CC=$(CC) is older or missing: \
	    run "sudo scripts/install-packages build", or set CC))
	$(if $(call is-at-least,$(CLANG),__clang_major__,22),,$(error clang 22 or later is required, and CLANG=$(CLANG) is \
	    older or missing: run "sudo scripts/install-packages build", or set CLANG))
