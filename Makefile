# Every target does its own set-up, on a fresh machine too.
PYTHON ?= python3
# pyenv's shim fails unless its version is the active one, so its real interpreters are tried as well.
PYTHON312 ?= python3.12 $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.12*/bin/python3.12)

BIN := .venv/bin
INSTALL = $(BIN)/uv pip install --quiet --python $(@D)/bin/python
# The lock file is the same for everyone, so a machine's own index settings are kept out of it.
PLAIN_UV := env -u UV_INDEX -u UV_DEFAULT_INDEX -u UV_INDEX_URL -u UV_EXTRA_INDEX_URL -u UV_FIND_LINKS \
  $(BIN)/uv --no-config
PROJECT_FILES := pyproject.toml setup.py uv.lock
TORCH := $(shell grep -o 'torch==[0-9.]*' pyproject.toml)
PYTEST := pytest -n 2 --dist loadgroup
CORE_TESTS := tests/models tests/engines/test_builtin.py tests/learning tests/runtime tests/training
# Of those, one of each kind: the model, its gradient, the engine and a whole run.
FEW_CORE_TESTS := tests/models/test_attention.py tests/models/test_decoder.py \
  tests/learning/test_gradients.py::test_every_row_width_is_right_and_none_compiles_after_the_first_update \
  tests/engines/test_builtin.py::test_twins_share_rows_until_they_part_and_each_draws_what_it_would_alone \
  tests/training/test_runs.py::test_a_run_folder_holds_what_the_docs_say
ACCEL_TESTS := tests/models/kernels tests/plan tests/engines/test_decode_step.py

# Without bytecode, each of the many processes that the tests start would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

# Install this project with the extras in $(1), and any more arguments in $(2), at the versions in uv.lock.
# They are given as constraints, since `uv sync` would replace a CPU build of torch with the CUDA one.
define install_locked
@$(PLAIN_UV) lock --check --offline --quiet --python $(@D)/bin/python 2>/dev/null || \
  { echo "uv.lock does not match pyproject.toml. Run 'make lock', and commit the result." >&2; exit 1; }
@$(PLAIN_UV) export --frozen --quiet --no-emit-project $(addprefix --extra=,$(1)) >$(@D)/locked.txt
$(INSTALL) --constraints $(@D)/locked.txt --editable ".$(if $(1),[$(subst $() ,$(COMMA),$(1))])" $(2)
endef
COMMA := ,

.PHONY: quickstart install lock programs docs lint test integration-tools test-integration test-accel test-tpu test-slow bench

# XLA takes fresh memory for each program on a CPU, and huge pages spare it most of the page faults.
quickstart: install
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/python launch/train.py --config configs/quickstart.yaml

install: .venv/.installed programs

# Keeps the versions that are locked already. To move one: make lock UPGRADE="jax flax"
lock: | $(BIN)/uv
	$(PLAIN_UV) lock --python $(BIN)/python $(addprefix --upgrade-package=,$(UPGRADE))
	$(PLAIN_UV) pip compile --quiet --universal --python-version 3.11 --no-annotate --no-header \
	  launch/sglang-gpu.in --output-file launch/sglang-gpu.txt >/dev/null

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

integration-tools: .venv/.installed-test .venv-clients/.installed .venv-agents/.installed .venv-harbor/.installed .venv-swebench/.installed programs
	@bash launch/install_programs.sh chromium:chromium fc-list:fontconfig skopeo:skopeo umoci:umoci
	PYTHON=$(PYTHON) launch/install_sglang.sh cpu

# Real SGLang servers, agents, a browser, OCI images, Ray, an install of the package itself, and long trainings.
# Docker, Podman and Apptainer are each tested if installed. .ci/run installs all three.
test-integration: integration-tools
	$(BIN)/$(PYTEST) -m "integration and not slow"

# On Python 3.12 and the newest JAX that we allow: compile recipes for GPUs, and run a few core tests again.
# Rented images often come with JAX 0.11, so `bench` is run on that too.
test-accel: .venv-accel/.installed-cuda .venv-newest/.installed .venv-rented/.installed programs
	.venv-accel/bin/$(PYTEST) -m "accel and not tpu and not slow" $(ACCEL_TESTS)
	.venv-rented/bin/$(PYTEST) tests/models/kernels/test_cudnn.py tests/plan/test_bench.py -k "cudnn or every_case"
	.venv-newest/bin/$(PYTEST) -m "not integration and not accel" $(FEW_CORE_TESTS)

test-tpu: .venv-accel/.installed
	.venv-accel/bin/$(PYTEST) -m tpu tests/models/kernels tests/plan

# What the targets above leave out, to save CI's time.
test-slow: integration-tools .venv-accel/.installed-cuda .venv-newest/.installed
	$(BIN)/$(PYTEST) -m "integration and slow"
	.venv-accel/bin/$(PYTEST) -m "accel and slow" $(ACCEL_TESTS)
	.venv-newest/bin/$(PYTEST) -m "not integration and not accel" $(CORE_TESTS)

bench: install .venv-trl/.installed .venv-tunix/.installed .venv-llama/.installed
	$(BIN)/python -m benchmarks.run $(BENCHMARKS)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.13.15

.venv/.installed: $(PROJECT_FILES) | $(BIN)/uv
	$(call install_locked)
	touch $@

# torch goes through pip, which honours a CPU build that the machine has configured.
.venv/.installed-test: .venv/.installed
	$(BIN)/pip install --quiet --no-compile $(TORCH)
	$(call install_locked,test reference ray trackio wandb)
	touch $@

.venv-accel/bin/python .venv-newest/bin/python .venv-rented/bin/python .venv-harbor/bin/python: | $(BIN)/uv
	@for python in $(PYTHON312) $$($(BIN)/uv python find --no-project --no-python-downloads 3.12 2>/dev/null); do \
	  if "$$python" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then \
	    exec $(BIN)/uv venv --quiet --python "$$python" $(@D:/bin=); \
	  fi; \
	done; \
	echo "No Python 3.12 was found. Install one, or name it: make PYTHON312=/path/to/python3.12" >&2; exit 1

.venv-clients/bin/python .venv-swebench/bin/python .venv-trl/bin/python .venv-tunix/bin/python: | $(BIN)/uv
	$(PYTHON) -m venv $(@D:/bin=)

.venv-accel/.installed-cuda: $(PROJECT_FILES) | .venv-accel/bin/python
	$(call install_locked,cuda test)
	touch $@

# --no-config brings in libtpu, which pyproject.toml leaves out of the lock file.
.venv-accel/.installed: $(PROJECT_FILES) | .venv-accel/bin/python
	$(call install_locked,cuda tpu test,--no-config)
	touch $@

# Apart from .venv-accel, because torch would take JAX's CUDA libraries back to older ones.
.venv-newest/.installed: $(PROJECT_FILES) | .venv-newest/bin/python
	$(call install_locked,test reference,"jax>=0.12.1")
	touch $@

# At the locked versions, but for JAX.
.venv-rented/.installed: $(PROJECT_FILES) | .venv-rented/bin/python
	$(call install_locked,test)
	$(INSTALL) jax==0.11.2
	touch $@

# Agents and peers bring many packages, which stay out of our environment.
.venv-clients/.installed: tests/proxy/clients/requirements.txt | .venv-clients/bin/python
	$(INSTALL) --requirement $<
	touch $@

# Claude Code and Codex, which their makers publish on npm.
.venv-agents/.installed: tests/proxy/clients/package.json
	@bash launch/install_programs.sh npm:npm
	mkdir -p $(@D) && cp $< $(@D)/
	npm install --prefix $(@D) --no-audit --no-fund --no-update-notifier --loglevel=error
	touch $@

.venv-harbor/.installed: | .venv-harbor/bin/python
	$(INSTALL) harbor==0.26.0
	touch $@

# The official harness, as a reference. Version 4 has the commands, and version 5 the latest grading.
.venv-swebench/.installed: | .venv-swebench/bin/python
	$(INSTALL) swebench==4.1.0
	$(INSTALL) --no-deps --target $(@D)/five swebench==5.0.2
	touch $@

# With this project, whose tools and rewards TRL is given.
.venv-trl/.installed: $(PROJECT_FILES) | .venv-trl/bin/python
	.venv-trl/bin/pip install --quiet --no-compile $(TORCH)
	$(call install_locked,,trl==1.20.0 gguf httpx)
	touch $@

.venv-llama/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge "llama.cpp=9222=cpu*"
	touch $@

.venv-tunix/.installed: | .venv-tunix/bin/python
	$(INSTALL) google-tunix==0.1.7
	touch $@
