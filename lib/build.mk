# libtollgate, the client of the control protocol.
CLIENT_LIBRARY := $(BUILD)/libtollgate.so.2
CLIENT_SOURCES := $(wildcard lib/client/*.c lib/protocol/*.c lib/json/*.c) lib/base/error.c lib/base/text.c

all: $(CLIENT_LIBRARY)

$(CLIENT_LIBRARY): $(CLIENT_SOURCES:%.c=$(BUILD)/obj/%.o) lib/client/exports.map
	$(CC) $(CFLAGS) $(HARDEN_LINK) $(LDFLAGS) -shared -Wl,-soname,$(@F),-z,defs,--version-script,lib/client/exports.map \
	    $(filter %.o,$^) $(shell pkg-config --libs glib-2.0 json-c) -o $@

.PHONY: install-client
install: install-client
install-client: $(CLIENT_LIBRARY)
	install -D -m 644 -t "$(DESTDIR)"$(LIBDIR) $<
	ln -sf $(<F) "$(DESTDIR)"$(LIBDIR)/libtollgate.so
	install -D -m 644 -t "$(DESTDIR)"$(PREFIX)/include/tollgate include/tollgate/client.h include/tollgate/protocol.h
