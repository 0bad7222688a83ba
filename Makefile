PYTHON ?= python3
BIN := .venv/bin
REQUIRED_VERSION := $(shell cat .python-version)
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: demo test lint lint-script benchmark gpu constraints

demo: .venv/.installed
	$(BIN)/python generate.py

test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint-script:  # needs ESLint, which Debian packages
	NODE_PATH=/usr/share/nodejs eslint --format unix cfimg/report/assets/script

benchmark: .venv/.installed-benchmarks
	$(BIN)/python -m benchmarks.speed

gpu:  # uses the host's Python and installs nothing, since a GPU host may have no network
	$(PYTHON) -m benchmarks.gpu

# The latest releases, for every platform. Keep the file once the tests pass with them.
constraints:
	uv pip compile pyproject.toml --all-extras --universal --python-version $(REQUIRED_VERSION) \
		--upgrade --no-annotate --custom-compile-command 'make constraints' \
		--output-file constraints.txt

IS_SUPPORTED = $(shell $(PYTHON) 2>/dev/null -c \
	'import sys; print(sys.version_info >= tuple(map(int, "$(REQUIRED_VERSION)".split("."))))')

.venv/pyvenv.cfg: .python-version
	$(if $(filter True,$(IS_SUPPORTED)),,$(error cfimg requires Python $(REQUIRED_VERSION), and \
		$(PYTHON) is older or missing: install it, and pass PYTHON=python$(REQUIRED_VERSION) to make))
	$(PYTHON) -m venv --clear .venv

.venv/.installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(INSTALL) .
	touch $@

.venv/.installed-%: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(INSTALL) '.[$*]'
	touch $@ .venv/.installed
