# Debian's Open MPI 4, and conda-forge's MPICH and Open MPI 5, each with mpi4py.
# Slurm's libpmi2 is the only client of PMI-2 among them.
MPI_PACKAGES := libopenmpi-dev gfortran python3-mpi4py libpmi2-0-dev

.PHONY: mpi-tools
slow-test-tools: mpi-tools
TOOLS_mpi := mpi-tools

mpi-tools: $(TESTBED)/mpich/ready $(TESTBED)/openmpi/ready
	dpkg --status $(MPI_PACKAGES) >/dev/null 2>&1 || { $(APT_INSTALL) $(MPI_PACKAGES); }

$(TESTBED)/mpich/ready $(TESTBED)/openmpi/ready: | develop
	$(call CONDA_INSTALL,$(notdir $(@D)) mpi4py)
	$(SUDO) touch $@
