# Programs that change files in other ways than Python and the shell do.
UNDO_PACKAGES := golang-go gfortran python3-h5py sqlite3

.PHONY: undo-tools
slow-test-tools: undo-tools
TOOLS_faults += undo-tools

undo-tools:
	dpkg --status $(UNDO_PACKAGES) >/dev/null 2>&1 || { $(APT_INSTALL) $(UNDO_PACKAGES); }
