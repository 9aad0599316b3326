# Every target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = -m pip install --quiet --constraint

export WANDB_MODE = offline
export WANDB_ERROR_REPORTING = false

.PHONY: demo test test-quick lint docs benchmark gpu test-wheel test-oldest test-newest test-field

demo: $(VENV)/.examples
	$(BIN)/python examples/with_lightning.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Each layer's own tests, without those that start processes, compile, or train for long.
QUICK = $(addprefix tests/, test_*.py compat manual_logging provenance receptive_fields \
	$(foreach file, callbacks/ignite cli/inspect_history cli/report_and_export diagnostics/kinds \
		diagnostics/non_finite graph/collapse graph/tracing monitor/notes monitor/true monitor/watch \
		pictures/images probes/graph probes/samples probes/step_probes readings/shared \
		report/contents report/thinning runs/round_trip runs/version_1 sinks/every_kind \
		sinks/run_folder sinks/tensorboard stats/kernels stats/merging stats/transfer twin/calls \
		twin/twin, $(subst /,/test_,$(file)).py))
test-quick: $(VENV)/.dev
	$(BIN)/python -m pytest --quiet --numprocesses 2 --dist loadfile $(QUICK) $(ARGS)

docs: $(VENV)/.dev
	$(BIN)/python -m tests.manual.api_reference > docs/api.md

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# The CUDA tests and the GPU benchmark. It installs nothing, so that it runs on a bare machine, and
# takes the system's Python where there is no environment. DEVICE=cpu rehearses it.
DEVICE ?= cuda
gpu:
	PYTHONPATH=src $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu --device $(DEVICE) $(ARGS)

# Installs the built package, and the repository through git, into clean environments.
test-wheel: $(VENV)/.dev
	$(BIN)/python -m tests.installation.check

# The tests on the lowest versions that pyproject.toml allows.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python $(INSTALL) constraints-oldest.txt --editable ".[test]"
	.venv-oldest/bin/python -m pytest --numprocesses 2 --dist loadfile

# The tests on the newest Python, with each library's newest release for it. Nothing is pinned, and
# a library that has no wheel for that Python yet is compiled. Each skipped test is listed with
# its reason. ARGS replaces the default arguments, as in ARGS=tests/runs.
NEWEST_PYTHON ?= python3.15
NEWEST_VENV ?= .venv-newest
test-newest:
	$(NEWEST_PYTHON) -m venv $(NEWEST_VENV)
	$(NEWEST_VENV)/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager --editable ".[test]"
	$(NEWEST_VENV)/bin/python -m pytest -rfEs $(or $(ARGS),--numprocesses 2 --dist loadfile)

# Other people's trainers, each run bare and with layerscope's one line. ARGS="-k trl" picks among
# them. torch is installed first and alone, so that no other package chooses its build.
test-field: .venv-field/.installed
	.venv-field/bin/python -m pytest -rfEx tests/field $(ARGS)

.venv-field/.installed: pyproject.toml constraints.txt tests/field/requirements.txt
	$(PYTHON) -m venv .venv-field
	.venv-field/bin/python $(INSTALL) constraints.txt $(shell grep ^torch== constraints.txt)
	.venv-field/bin/python $(INSTALL) constraints.txt --requirement tests/field/requirements.txt \
		--editable ".[lightning,ignite,transformers]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) constraints.txt --editable ".[$*]"
	touch $@
