# The nginx module. NGINX_SRC is Debian's nginx-dev, or any nginx source tree from 1.22 on.
NGINX_SRC     ?= /usr/share/nginx/src
NGINX_MODULES ?= $(PREFIX)/lib/nginx/modules
NGINX_BUILD   := $(abspath $(BUILD))/nginx
NGINX_MODULE  := $(BUILD)/ngx_http_tollgate_module.so

TG_LDLIBS += -lz

# nginx's configure lists the sources, so it runs again when a directory gains or loses one.
$(NGINX_BUILD)/Makefile: gateway/nginx/config gateway/build.mk $(BUILD)/nginx.sources | check-toolchain
	@rm -rf $(NGINX_BUILD) && mkdir -p $(NGINX_BUILD)/tree
	ln -s $(abspath $(NGINX_SRC))/auto $(abspath $(NGINX_SRC))/src $(NGINX_BUILD)/tree/
	cd $(NGINX_BUILD)/tree && sh $(abspath $(firstword $(wildcard $(NGINX_SRC)/configure) $(NGINX_SRC)/auto/configure)) \
	    --builddir=$(NGINX_BUILD) --with-compat --with-http_v2_module --with-cc='$(CC)' \
	    --with-cc-opt='$(CPPFLAGS) $(HARDEN) $(CFLAGS) -fno-semantic-interposition $(if $(WERROR),,-Wno-error)' \
	    --with-ld-opt='$(HARDEN_LINK) $(LDFLAGS)' \
	    --add-dynamic-module=$(CURDIR)/gateway/nginx >../configure.log || { tail ../configure.log; exit 1; }

$(BUILD)/nginx.sources: $(wildcard gateway/*/) lib/json lib/protocol
	@mkdir -p $(@D) && ls gateway/*/*.[ch] lib/json/* lib/protocol/* >$@.new && { cmp -s $@.new $@ || cp $@.new $@; }

# CFLAGS from our command line would replace nginx's own, which configure has added them to.
$(NGINX_MODULE): MAKEOVERRIDES =
$(NGINX_MODULE): $(NGINX_BUILD)/Makefile $(wildcard gateway/*/*.[ch] lib/base/*.[ch] lib/json/* lib/protocol/* include/*/*.h)
	$(MAKE) -s -C $(NGINX_BUILD)/tree -f ../Makefile modules
	cp --remove-destination $(NGINX_BUILD)/$(@F) $@

all: $(NGINX_MODULE)

.PHONY: install-module
install: install-module
install-module: $(NGINX_MODULE)
	install -D -m 644 -t "$(DESTDIR)"$(NGINX_MODULES) $<

NGINX_STAMPS := $(patsubst %.c,$(BUILD)/tidy/%.ok,$(wildcard gateway/nginx/*.c))
$(NGINX_STAMPS): TIDY_FLAGS += -isystem $(NGINX_BUILD) \
    $(addprefix -isystem $(NGINX_SRC)/src/,core event event/modules event/quic os/unix http http/modules http/v2)
$(NGINX_STAMPS): | $(NGINX_BUILD)/Makefile
