# The programs of the corpus's slow cases. The quick ones need only tests/workloads.txt.
CORPUS_PACKAGES := lammps openmpi-bin r-base-core default-jdk-headless postgresql sqlite3
SSSD_PACKAGES := sssd-common sssd-proxy libnss-sss

.PHONY: corpus-tools
slow-test-tools: corpus-tools

corpus-tools: gromacs mpi-tools $(TESTBED)/workloads/trainer $(TESTBED)/apptainer/ready \
		$(TESTBED)/languages/ready $(TESTBED)/sssd/ready
	dpkg --status $(CORPUS_PACKAGES) >/dev/null 2>&1 || { $(APT_INSTALL) $(CORPUS_PACKAGES); }

$(TESTBED)/workloads/trainer: tests/corpus/requirements.txt $(TESTBED)/workloads/ready
	$(SUDO) sh -c 'umask 022 && $(@D)/bin/pip install --quiet -r tests/workloads.txt -r $< && touch $@'

$(TESTBED)/apptainer/ready: | develop
	$(call CONDA_INSTALL,apptainer)
	$(SUDO) touch $@

# Go listens with Multipath TCP from 1.24.
$(TESTBED)/languages/ready: | develop
	$(call CONDA_INSTALL,'go-nocgo>=1.24' nodejs)
	$(SUDO) touch $@

# Only unpacked: installing it would start a daemon and change this machine's PAM and NSS.
$(TESTBED)/sssd/ready:
	$(SUDO) sh -c 'umask 022 && mkdir -p $(@D)/debs/partial'
	$(APT_INSTALL) --download-only --reinstall -o Dir::Cache::archives=$(@D)/debs $(SSSD_PACKAGES)
	$(SUDO) sh -ec 'umask 022; for deb in $(@D)/debs/*.deb; do dpkg-deb --extract $$deb $(@D); done'
	$(SUDO) rm -r $(@D)/debs
	$(SUDO) touch $@
