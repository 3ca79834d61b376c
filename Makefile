# Shared rules. Each part of the tree adds its own targets from a *.mk file beside its sources.

BUILD  ?= build
PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
CFLAGS ?= -O2 -g

include toolchain.mk

PACKAGES := glib-2.0 json-c yaml-0.1 libevent_core libevent_extra sqlite3 libsodium smartcols libbpf libmnl \
            libpq libcurl ncursesw libsystemd
# WERROR=1 makes warnings errors, as in CI.
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat-security $(if $(WERROR),-Werror)
HARDEN   := -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=3 -fstack-protector-strong -fstack-clash-protection \
            $(if $(filter x86_64-%,$(MULTIARCH)),-fcf-protection)
HARDEN_LINK := -Wl,-z,relro,-z,now,-z,noexecstack
SANITIZE := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
# The sanitizers' libraries must be the compiler's own, which may be outside the loader's path.
SANITIZE_LINK = $(SANITIZE) -Wl,-rpath,$(dir $(realpath $(shell $(CC) -print-file-name=libasan.so)))

TG_CPPFLAGS := -std=gnu23 -D_GNU_SOURCE -I. -Iinclude -isystem $(BUILD)/gen \
               $(patsubst -I%,-isystem %,$(shell pkg-config --cflags $(PACKAGES)))
TG_LDLIBS   := -Wl,--as-needed $(shell pkg-config --libs $(PACKAGES)) -lm -pthread

# $(call list-sources,DIRECTORY...): the C files below them, apart from each main.c and the nginx glue.
list-sources = $(filter-out %/main.c gateway/nginx/%,$(wildcard $(foreach top,$(1),$(top)/*.c $(top)/*/*.c $(top)/*/*/*.c)))

# Each layer is an archive. A program links only its own and lib.a, so a call across layers fails to link. Tests link all.
LAYERS    := ctl agent gateway lib
CORE      := $(LAYERS:%=$(BUILD)/obj/%.a)
CORE_ASAN := $(LAYERS:%=$(BUILD)/asan/%.a)

.PHONY: all install test-programs bench-programs bench clean
.DELETE_ON_ERROR:
.SECONDARY:
.DEFAULT_GOAL := all

$(BUILD)/obj/%.o: %.c Makefile | check-toolchain
	@mkdir -p $(@D)
	$(CC) $(TG_CPPFLAGS) $(CPPFLAGS) $(WARNINGS) $(HARDEN) $(CFLAGS) -fPIC -MD -MP -c $< -o $@

$(BUILD)/asan/%.o: %.c | check-toolchain
	@mkdir -p $(@D)
	$(CC) $(TG_CPPFLAGS) $(CPPFLAGS) $(WARNINGS) $(SANITIZE) -MD -MP -c $< -o $@

$(foreach variant,obj asan,$(foreach layer,$(LAYERS),\
    $(eval $(BUILD)/$(variant)/$(layer).a: $(patsubst %.c,$(BUILD)/$(variant)/%.o,$(call list-sources,$(layer))))))
$(BUILD)/%.a:
	@mkdir -p $(@D) && rm -f $@
	$(AR) qcs $@ $^

LINK      = mkdir -p $(@D) && $(CC) $(CFLAGS) -pie $(HARDEN_LINK) $(LDFLAGS) $(filter %.o,$^) $(filter %.a,$^) \
            $(TG_LDLIBS) $(LDLIBS) -o $@
LINK_ASAN = mkdir -p $(@D) && $(CC) $(SANITIZE_LINK) $(filter %.o,$^) $(filter %.a,$^) $(TG_LDLIBS) $(LDLIBS) -o $@

# `make tidy` checks every C file; a part that needs other flags sets TIDY_FLAGS on its own stamps.
TIDY_SOURCES := $(shell find agent bpf ctl gateway lib packaging tests -name '*.c' -not -path '*/node_modules/*' 2>/dev/null)
TIDY_FLAGS    = $(TG_CPPFLAGS)
.PHONY: tidy
tidy: $(TIDY_SOURCES:%.c=$(BUILD)/tidy/%.ok)
$(BUILD)/tidy/%.ok: %.c .clang-tidy
	@mkdir -p $(@D)
	@$(CLANG_TIDY) --quiet $< -- $(TIDY_FLAGS) >$@.log 2>&1 || { cat $@.log; exit 1; }
	@$(CLANG) $(TIDY_FLAGS) -MM -MP -MT $@ -MF $@.new $< && mv $@.new $(@:.ok=.d)
	@touch $@

include $(wildcard */*.mk tests/*/*.mk)
-include $(shell find $(BUILD)/obj $(BUILD)/asan $(BUILD)/tidy -name '*.d' 2>/dev/null)

clean:
	rm -rf $(BUILD)
