# tests/unit/NAME_test.c is a cmocka program, and may call the other C files there. Those in tests/support/ serve
# the tools as well.
SUPPORT      := $(wildcard tests/support/*.c)
UNIT_TESTS   := $(patsubst tests/unit/%.c,$(BUILD)/unit/%,$(wildcard tests/unit/*_test.c))
UNIT_SUPPORT := $(filter-out %_test.c,$(wildcard tests/unit/*.c)) $(SUPPORT)

$(BUILD)/asan/unit.a: $(UNIT_SUPPORT:%.c=$(BUILD)/asan/%.o)
# The demo builds tools without cmocka installed.
$(BUILD)/obj/support.a: $(patsubst %.c,$(BUILD)/obj/%.o,$(filter-out %/admission_fixture.c %/meter_oracle.c,$(SUPPORT)))

$(BUILD)/unit/%: $(BUILD)/asan/tests/unit/%.o $(BUILD)/asan/unit.a $(CORE_ASAN)
	$(LINK_ASAN) -lcmocka

# tests/tools/NAME.c is a program that BATS files, benchmarks or the demo run.
TEST_TOOLS := $(patsubst tests/tools/%.c,$(BUILD)/tools/%,$(wildcard tests/tools/*.c))

$(BUILD)/tools/%: $(BUILD)/obj/tests/tools/%.o $(BUILD)/obj/support.a $(CORE)
	$(LINK)

test-programs: all $(UNIT_TESTS) $(TEST_TOOLS)
bench-programs: all $(TEST_TOOLS)

# Each tests/bench/NAME.sh prints its own table; `make bench ONLY=NAME` runs one.
bench:
	scripts/install-packages build bench
	$(MAKE) -s bench-programs
	set -e; . scripts/lib/toolchain.bash; \
	    for script in tests/bench/$(or $(ONLY),*).sh; do BUILD=$(abspath $(BUILD)) $$script; done
