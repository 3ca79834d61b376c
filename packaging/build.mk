# What is installed beside the programs, and the Debian packages.
UNITDIR ?= $(PREFIX)/lib/systemd/system
SHARE    = "$(DESTDIR)"$(PREFIX)/share
MANUALS := $(patsubst packaging/%,$(BUILD)/%,$(wildcard packaging/man/*))

# $(call install-template,FILE,PATH), with the prefix written into it.
install-template = sed 's|@PREFIX@|$(PREFIX)|g' $(1) | install -D -m 644 /dev/stdin $(2)

all: $(MANUALS)

$(BUILD)/man/%: packaging/man/% $(BUILD)/tools/manual
	@mkdir -p $(@D)
	$(BUILD)/tools/manual <$< >$@

$(BUILD)/tools/manual: $(BUILD)/obj/packaging/manual.o $(CORE)
	$(LINK)

.PHONY: install-docs install-service deb
install: install-docs install-service

install-docs: $(MANUALS)
	set -e; for page in $(^F); do $(call install-template,$(BUILD)/man/$$page,$(SHARE)/man/man$${page##*.}/$$page); done
	install -D -m 644 -t $(SHARE)/bash-completion/completions packaging/completion/*
	install -D -m 644 -t $(SHARE)/tollgate docs/monitoring/*
	find README.md CHANGELOG.md docs -type f -not -name '*.pyc' -exec install -D -m 644 {} $(SHARE)/doc/tollgate/{} \;

install-service:
	$(call install-template,packaging/systemd/tollgate.service.in,"$(DESTDIR)"$(UNITDIR)/tollgate.service)
	install -m 644 -t "$(DESTDIR)"$(UNITDIR) packaging/systemd/tollgate-directories.service
	install -D -m 644 packaging/systemd/tollgate.sysusers "$(DESTDIR)"$(PREFIX)/lib/sysusers.d/tollgate.conf

# dpkg-buildpackage writes into its source tree and the parent directory. So it gets a tree of links, and the objects already built.
DEB_TREE := $(BUILD)/deb/tree
deb:
	scripts/install-packages build deb
	$(MAKE) all
	rm -rf $(BUILD)/deb && mkdir -p $(DEB_TREE)
	cp -a debian README.md CHANGELOG.md docs $(DEB_TREE)
	ln -s $(abspath $(filter-out build debian docs %.md,$(wildcard *))) $(DEB_TREE)
	cd $(DEB_TREE) && dh_clean && MAKEFLAGS= BUILD=$(abspath $(BUILD)) DEB_BUILD_OPTIONS=noautodbgsym \
	    dpkg-buildpackage --build=binary --no-sign --no-pre-clean >../log 2>&1 || { cat ../log; exit 1; }
	rm -rf $(DEB_TREE)
	@ls $(BUILD)/deb/*.deb
