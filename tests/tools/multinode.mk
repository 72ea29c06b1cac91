MULTINODE_PACKAGES := lammps openmpi-bin

.PHONY: multinode-tools
test-tools: multinode-tools

multinode-tools:
	dpkg --status $(MULTINODE_PACKAGES) >/dev/null 2>&1 || { $(APT_INSTALL) $(MULTINODE_PACKAGES); }
