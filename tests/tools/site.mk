# QEMU, and the disks of the virtual machines. They are kept, and follow the source.
SITE_PACKAGES := qemu-system-x86 qemu-utils mmdebstrap e2fsprogs git
VM = $(SUDO) $(if $(SUDO),--preserve-env) env PYTHONPATH=integration \
	unshare --mount $(BIN)/python -m testbed.vm --images $(TESTBED)/site

.PHONY: site-tools site-packages site
TOOLS_site := site-tools
slow-test-tools: site-tools

site-packages:
	dpkg --status $(SITE_PACKAGES) >/dev/null 2>&1 || { $(APT_INSTALL) $(SITE_PACKAGES); }

site-tools: develop site-packages
	$(VM) build site
	$(VM) build workstation

site: develop site-packages
	$(VM) build site
	$(VM) up
