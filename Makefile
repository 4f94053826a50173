# Each target sets up what it needs in .venv. A stamp file there marks each finished step.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH):$(CURDIR)/build/minio/bin:$(CURDIR)/build/nginx/bin:$(CURDIR)/build/azurite/node_modules/.bin
TORCH = torch==2.13.0
# Many container images set this. Each process that a test starts would then compile its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow environments lint fuzz
.NOTPARALLEL:

demo: .venv/.base
	.venv/bin/python examples/train_digits.py

test: .venv/.extra-test
	.venv/bin/python -m pytest -n 2 --dist worksteal

# The tests are handed out one by one, since a few of them take minutes.
test-slow: .venv/.extra-dev
	.venv/bin/python -m pytest -n 2 --maxschedchunk 1 -m slow --durations 30

# Where test-slow also runs the README's example: on conda-forge's Python, and on the lower bounds of pyproject.toml.
# And the torchtitan that an example is tested against.
environments: build/conda/.made build/lowest/.made build/torchtitan/.made

lint: .venv/.extra-dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

fuzz: .venv/.atheris
	.venv/bin/python -m tests.fuzz.run --seconds 600

# torch goes in first, so that the package's version range does not pull in another release.
.venv/.torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "streammix needs Python 3.11 or later. Choose one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet $(TORCH)
	@touch $@

.venv/.base: .venv/.torch pyproject.toml
	.venv/bin/python -m pip install --quiet --editable .
	@touch $@

.venv/.extra-%: .venv/.torch pyproject.toml
	.venv/bin/python -m pip install --quiet --editable '.[$*]'
	@touch $@ .venv/.base

.venv/.atheris: .venv/.extra-test
	.venv/bin/python -m pip install --quiet atheris
	@touch $@

build/conda/.made: pyproject.toml
	micromamba create --quiet -y -p $(CURDIR)/$(@D) -c conda-forge python=3.11 pip
	$(@D)/bin/python -m pip install --quiet --no-compile $(TORCH) --editable .
	@touch $@

# Without its dependencies, which ask for another torch.
build/torchtitan/.made: .venv/.torch
	.venv/bin/python -m pip install --quiet --no-compile --no-deps --target $(@D) torchtitan==0.4.0 spmd_types==0.3.1
	@touch $@

build/lowest/.made: pyproject.toml tests/environments/lowest.py
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python tests/environments/lowest.py >$(@D)/pins.txt
	$(@D)/bin/python -m pip install --quiet --no-compile $(TORCH) pytest --requirement $(@D)/pins.txt --editable .
	@touch $@
