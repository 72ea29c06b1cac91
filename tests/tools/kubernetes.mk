# A real Kubernetes: its own programs, etcd, runc, the network plugins and Helm from conda-forge.
KUBERNETES_PACKAGES := kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 \
	kubernetes-helm etcd runc cni-plugins
# The kubelet hears of a shutdown from logind.
NODE_PACKAGES := systemd dbus-daemon dbus-bin dbus-system-bus-common openssl patchelf

.PHONY: kubernetes-tools
test-tools: kubernetes-tools

kubernetes-tools: $(TESTBED)/kubernetes/ready $(TESTBED)/containerd/ready
	dpkg --status $(NODE_PACKAGES) >/dev/null 2>&1 || { $(APT_INSTALL) $(NODE_PACKAGES); }

$(TESTBED)/kubernetes/ready: | develop
	$(call CONDA_INSTALL,$(KUBERNETES_PACKAGES))
	$(SUDO) touch $@

# Only unpacked: installing containerd would start it, and may displace Docker's.
$(TESTBED)/containerd/ready:
	$(SUDO) rm -rf $(@D)
	$(SUDO) apt-get update -qq
	$(SUDO) sh -ec 'umask 022; mkdir -p $(@D); cd $(@D); \
		apt-get download -qq -o APT::Sandbox::User=root containerd busybox-static; \
		for deb in *.deb; do dpkg-deb --extract $$deb .; rm $$deb; done; touch $@'
