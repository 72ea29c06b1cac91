# GROMACS, as `gmx` on the system's PATH.
.PHONY: gromacs
slow-test-tools: gromacs

gromacs:
	dpkg --status gromacs >/dev/null 2>&1 || { $(APT_INSTALL) gromacs; }
