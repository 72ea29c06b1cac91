# Users other than root must be able to read the interpreter, so the system's comes first.
PYTHON ?= $(firstword $(wildcard /usr/bin/python3) python3)
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
BIN := $(CURDIR)/.venv/bin
APT_INSTALL = $(SUDO) apt-get update -qq && \
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends
# The locks only constrain: pyproject.toml says what is installed, and they say which files.
LOCKED := --constraints locks/packages.txt --build-constraints locks/build.txt
# Makes the target's folder anew, with the packages of conda-forge that it is called with.
CONDA_CREATE = umask 022 && $(BIN)/python integration/conda_create.py $(@D) $(1)
CONDA_INSTALL = $(SUDO) sh -c "$(CONDA_CREATE)"

# The testbed's users cannot be expected to read this checkout.
TESTBED ?= /opt/reprise-test
TEST_PACKAGES := slurmd slurmctld slurm-client munge iproute2 procps gcc libc6-dev
PYTEST = $(SUDO) env TESTBED_PRODUCT=$(TESTBED)/product TESTBED_WORKLOADS=$(TESTBED)/workloads \
	TESTBED_TOOLS=$(TESTBED) \
	$(BIN)/pytest --numprocesses=4 --dist=loadgroup

.PHONY: demo install develop lock bundle manual lint format test test-all test-tools slow-test-tools
.DEFAULT_GOAL := demo

demo: install
	$(BIN)/reprise setup
	$(BIN)/reprise drill

$(BIN)/uv: locks/uv.txt
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || { $(APT_INSTALL) python3-venv; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement $<
	touch $@

install: $(BIN)/uv
	$(BIN)/uv pip install --quiet $(LOCKED) --python $(BIN)/python --editable '.[all]'

develop: $(BIN)/uv
	$(BIN)/uv pip install --quiet $(LOCKED) --python $(BIN)/python --editable '.[all]' --group dev

# Keeps the versions that still fit. ARGS=--upgrade takes the newest.
COMPILE = $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes \
	--no-annotate --custom-compile-command 'make lock' $(ARGS)
lock: $(BIN)/uv
	$(COMPILE) pyproject.toml --all-extras --group dev -o locks/packages.txt
	$(BIN)/python -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer); print(*project["build-system"]["requires"], sep="\n")' < pyproject.toml \
		| $(COMPILE) - -o locks/build.txt
	echo uv | $(COMPILE) - -o locks/uv.txt

# conda-forge's Python runs on an old glibc. OpenSSL in it would obey files in the folder where it
# was installed, so it is told of one that only root could make.
build/python/ready: export CONDA_OVERRIDE_GLIBC := 2.28
build/python/ready: | develop
	$(call CONDA_CREATE,--relocated /nonexistent python=3.12 libstdcxx packaging)
	touch $@

bundle: $(BIN)/uv build/python/ready
	build/python/bin/python -Es -m integration.bundle.build $(BIN)/uv dist

manual: develop
	$(BIN)/python integration/manual/command_line.py >docs/cli.md
	$(BIN)/mkdocs build

lint: develop
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: develop
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

$(TESTBED)/workloads/ready: tests/workloads.txt | $(BIN)/uv
	$(SUDO) sh -c 'umask 022 && $(PYTHON) -m venv $(@D) && $(@D)/bin/pip install --quiet -r $< && touch $@'

# Each area adds what it needs to `test-tools`, or to `slow-test-tools`.
include $(wildcard tests/tools/*.mk benchmarks/*.mk)

test-tools: develop $(TESTBED)/workloads/ready
	dpkg --status $(TEST_PACKAGES) >/dev/null 2>&1 || { $(APT_INSTALL) $(TEST_PACKAGES); }
	$(SUDO) sh -c 'umask 022 && $(BIN)/uv venv --quiet --allow-existing --python $(PYTHON) $(TESTBED)/product && \
		$(BIN)/uv pip install --quiet --compile-bytecode --link-mode=copy --python $(TESTBED)/product \
		$(LOCKED) --reinstall-package reprise-agent ".[all]"'
	$(SUDO) $(TESTBED)/product/bin/reprise setup

# A `-m` in ARGS replaces this one, so that an area runs whole, and needs its slow tools too.
TOOLS_slurm := slow-slurm-tools
TOOLS_corpus := corpus-tools
TOOLS_gpu := gpu-bundle $(TESTBED)/apptainer/ready $(TESTBED)/gpu-machine/ready $(TOOLS_nccl)
test: test-tools $(foreach word,$(subst ",,$(subst ',,$(ARGS))),$(TOOLS_$(word)))
	$(PYTEST) -m 'not slow' $(ARGS)

# Beside other tests, emulated machines are so slow that systemd gives up on their boot, and four
# ranks of PyTorch outlast the time that gpu-check gives them.
WHOLE_GPU_CHECK := tests/gpu/test_bundle.py::test_every_check_passes_as_root
test-all: test-tools slow-test-tools
	$(PYTEST) --ignore=tests/site $(or $(ARGS),--deselect=$(WHOLE_GPU_CHECK))
	$(if $(ARGS),,$(PYTEST) $(WHOLE_GPU_CHECK))
	$(if $(ARGS),,$(PYTEST) tests/site)
