# Every target does its own set-up, on a fresh machine too.
PYTHON ?= python3
# pyenv's shim fails unless its version is the active one, so its real interpreters are tried as well.
PYTHON312 ?= python3.12 $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.12*/bin/python3.12)

BIN := .venv/bin
INSTALL = $(BIN)/uv pip install --quiet --python $(@D)/bin/python
TORCH := $(shell grep -o 'torch==[0-9.]*' pyproject.toml)
PYTEST := pytest -n 2 --dist loadgroup
CORE_TESTS := tests/models tests/engines tests/models/kernels tests/training

# Without bytecode, each of the many processes that the tests start would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart install programs docs lint test test-integration test-accel bench

quickstart: install
	$(BIN)/python launch/train.py --config configs/quickstart.yaml

install: .venv/.installed programs

programs:
	@bash launch/install_programs.sh

docs: .venv/.installed
	$(BIN)/python -m codescout_jax.config.reference >docs/config.md

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: .venv/.installed-test programs
	$(BIN)/$(PYTEST) -m "not integration and not accel"

# Real SGLang servers, agents, a browser, OCI images and installs of the package itself.
test-integration: .venv/.installed-test .venv-clients/.installed programs
	@bash launch/install_programs.sh chromium:chromium fc-list:fontconfig skopeo:skopeo umoci:umoci
	PYTHON=$(PYTHON) launch/install_sglang.sh cpu
	$(BIN)/$(PYTEST) -m integration

# On Python 3.12 and the newest JAX that we allow: compile the recipes for H100 and TPU, and run the core tests again.
test-accel: .venv-accel/.installed .venv-newest/.installed programs
	.venv-accel/bin/$(PYTEST) -m accel tests/models/kernels tests/plan
	.venv-newest/bin/$(PYTEST) -m "not integration and not accel" $(CORE_TESTS)

bench: install .venv-trl/.installed .venv-tunix/.installed
	$(BIN)/python -m benchmarks.run $(BENCHMARKS)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.installed: pyproject.toml setup.py | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

# torch goes through pip, which honours a CPU build that the machine has configured.
.venv/.installed-test: .venv/.installed
	$(BIN)/pip install --quiet --no-compile $(TORCH)
	$(INSTALL) --editable ".[test,reference]"
	touch $@

.venv-accel/bin/python .venv-newest/bin/python: | $(BIN)/uv
	@for python in $(PYTHON312) $$($(BIN)/uv python find --no-project --no-python-downloads 3.12 2>/dev/null); do \
	  if "$$python" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then \
	    exec $(BIN)/uv venv --quiet --python "$$python" $(@D:/bin=); \
	  fi; \
	done; \
	echo "No Python 3.12 was found. Install one, or name it: make PYTHON312=/path/to/python3.12" >&2; exit 1

.venv-clients/bin/python .venv-trl/bin/python .venv-tunix/bin/python: | $(BIN)/uv
	$(PYTHON) -m venv $(@D:/bin=)

.venv-accel/.installed: pyproject.toml setup.py | .venv-accel/bin/python
	$(INSTALL) --editable ".[cuda,tpu,test]"
	touch $@

# Apart from .venv-accel, because torch would take JAX's CUDA libraries back to older ones.
.venv-newest/.installed: pyproject.toml setup.py | .venv-newest/bin/python
	$(INSTALL) --editable ".[test,reference]" "jax>=0.12.1"
	touch $@

# Agents and peers bring many packages, which stay out of our environment.
.venv-clients/.installed: tests/proxy/clients/requirements.txt | .venv-clients/bin/python
	$(INSTALL) --requirement $<
	touch $@

.venv-trl/.installed: | .venv-trl/bin/python
	.venv-trl/bin/pip install --quiet --no-compile $(TORCH)
	$(INSTALL) trl==1.20.0
	touch $@

.venv-tunix/.installed: | .venv-tunix/bin/python
	$(INSTALL) google-tunix==0.1.7
	touch $@
