# Prometheus and its promtool, which later Debians pack apart. Only unpacked: installing would
# start a server.
test-tools: $(TESTBED)/prometheus/ready

$(TESTBED)/prometheus/ready:
	$(SUDO) rm -rf $(@D)
	$(SUDO) apt-get update -qq
	$(SUDO) sh -ec 'umask 022; mkdir -p $(@D); cd $(@D); \
		apt-get download -qq -o APT::Sandbox::User=root prometheus \
			$$(apt-cache search --names-only ^promtool$$ | cut -d" " -f1); \
		for deb in *.deb; do dpkg-deb --extract $$deb .; rm $$deb; done; \
		usr/bin/promtool --version; touch $@'
