FAULTS_PACKAGES := strace e2fsprogs mount
FAULTS = $(SUDO) env TESTBED_PRODUCT=$(TESTBED)/product PYTHONPATH=integration $(BIN)/python -m
# One for each state of the source, so that a campaign which is started again goes on.
LEDGER ?= build/faults-$(shell { git rev-parse HEAD; git diff HEAD; } | sha256sum | cut -c-12).jsonl

.PHONY: faults soak faults-tools
test-tools: faults-tools

faults-tools:
	dpkg --status $(FAULTS_PACKAGES) >/dev/null 2>&1 || { $(APT_INSTALL) $(FAULTS_PACKAGES); }

faults: test-tools
	mkdir -p $(dir $(LEDGER))
	$(FAULTS) tests.faults.campaign $(LEDGER) $(ARGS)

soak: test-tools
	$(FAULTS) tests.faults.soak $(ARGS)
