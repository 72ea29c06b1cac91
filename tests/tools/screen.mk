.PHONY: slow-screen-tools
TOOLS_screen := slow-screen-tools
slow-test-tools: slow-screen-tools

slow-screen-tools: slow-slurm-packages $(TESTBED)/slurm/ready
	dpkg --status chromium >/dev/null 2>&1 || { $(APT_INSTALL) chromium; }
