# tests/fuzz/NAME.c is a libFuzzer target, which starts from tests/fuzz/seeds/NAME. It takes what it calls from these.
FUZZERS      := $(patsubst tests/fuzz/%.c,$(BUILD)/fuzz/%,$(wildcard tests/fuzz/*.c))
FUZZ_SOURCES := $(call list-sources,gateway $(addprefix lib/,base format json policy protocol report storage) \
                                    $(addprefix agent/,admission backend metering runtime)) \
                tests/support/meter_oracle.c tests/support/admission_fixture.c

$(BUILD)/obj/fuzz/%.o: %.c | check-toolchain
	@mkdir -p $(@D)
	$(CLANG) $(TG_CPPFLAGS) $(SANITIZE) -fsanitize=fuzzer-no-link -MD -MP -c $< -o $@

$(BUILD)/obj/fuzz/core.a: $(FUZZ_SOURCES:%.c=$(BUILD)/obj/fuzz/%.o)

$(FUZZERS): $(BUILD)/fuzz/%: $(BUILD)/obj/fuzz/tests/fuzz/%.o $(BUILD)/obj/fuzz/core.a
	@mkdir -p $(@D)
	$(CLANG) $(SANITIZE) -fsanitize=fuzzer $(filter %.o,$^) $(filter %.a,$^) $(TG_LDLIBS) -lcmocka -o $@

test-programs: $(FUZZERS)
