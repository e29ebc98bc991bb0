# Every target does its own set-up, on a fresh machine too.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart install programs lint test test-integration test-accel test-all

quickstart: install
	$(BIN)/python launch/train.py --config configs/quickstart.yaml

install: .venv/.installed programs

programs:
	@bash launch/install_programs.sh

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: .venv/.installed-test programs
	$(BIN)/pytest -n 2 -m "not integration and not accel"

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.installed: pyproject.toml setup.py | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable .
	touch $@

# torch goes through pip, which honours a CPU build that the machine has configured.
.venv/.installed-test: .venv/.installed
	$(BIN)/pip install --quiet --no-compile "$$(grep -o 'torch==[0-9.]*' pyproject.toml)"
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[test,reference]"
	touch $@

# Real agents and gateways for the proxy's tests. They bring many packages, which stay out of our environment.
.venv-clients/.installed: tests/proxy/clients/requirements.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-clients
	$(BIN)/uv pip install --quiet --python .venv-clients/bin/python --requirement $<
	touch $@

# The newest JAX with both accelerators' compilers, for `plan`. pyenv's shim fails unless its version is the active one.
PYTHON312 ?= python3.12 $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.12*/bin/python3.12)
.venv-accel/.installed: pyproject.toml setup.py | $(BIN)/uv
	@for python in $(PYTHON312) $$($(BIN)/uv python find --no-project --no-python-downloads 3.12 2>/dev/null); do \
	  if "$$python" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then \
	    exec $(BIN)/uv venv --quiet --allow-existing --python "$$python" .venv-accel; \
	  fi; \
	done; \
	echo "No Python 3.12 was found. Install one, or name it: make PYTHON312=/path/to/python3.12" >&2; exit 1
	$(BIN)/uv pip install --quiet --python .venv-accel/bin/python --editable ".[cuda,tpu,test]"
	touch $@
