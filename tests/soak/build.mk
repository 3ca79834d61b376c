# The module under the sanitizers is a build of its own, as nginx's configure fixes the flags.
.PHONY: soak-programs
soak-programs: $(BUILD)/asan/tollgated $(BUILD)/tollctl $(BUILD)/tools/traffic $(BUILD)/tools/stub-server
	$(MAKE) BUILD=$(BUILD)/asan CFLAGS='$(SANITIZE)' LDFLAGS='$(SANITIZE_LINK)' $(BUILD)/asan/ngx_http_tollgate_module.so
