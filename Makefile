PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --compile-bytecode
# Where it is allowed, anything that starts a cluster gets a network with nothing but loopback in it.
OFFLINE := $(shell unshare --net ip link set lo up 2>/dev/null && echo "unshare --net sh -c 'ip link set lo up && exec \"\$$@\"' sh")
OLDEST_RAY := $(shell sed -n 's/.*"ray\[default\]>=\([0-9.]*\),.*/\1/p' pyproject.toml)
RAY ?= $(OLDEST_RAY)
GANG_TESTS := tests/unit/test_boundaries.py tests/unit/test_releases.py \
	$(addprefix tests/pod/test_,gang.py drivers.py isolated.py jobs.py serving.py shared_cluster.py unemulated.py)

# Dozens of processes import the same modules.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run setup lint test test-quick test-compiler test-oldest-ray soak bench bench-finetune fit-presets constraints

run: .venv/.plain
	$(BIN)/python -m pipelines.run +slice=v4-32 $(ARGS)

setup: .venv/.dev

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

test: lint
	$(BIN)/python tests/fetch_models.py
	$(OFFLINE) $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

test-quick: setup
	$(OFFLINE) $(BIN)/pytest -m "not slow" $(ARGS)

# The import is there so that these tests can't pass by skipping.
test-compiler: .venv/.fit
	$(BIN)/python -c 'import libtpu'
	$(OFFLINE) $(BIN)/pytest -m compiler $(ARGS)

# RAY=2.55.0 tries another release.
test-oldest-ray: .venv-ray-$(RAY)/.ready
	$(OFFLINE) .venv-ray-$(RAY)/bin/pytest $(or $(ARGS),$(GANG_TESTS))

soak: setup
	$(OFFLINE) $(BIN)/python -m benchmarks.soak $(ARGS)

bench: setup
	$(OFFLINE) $(BIN)/python -m benchmarks $(ARGS)

bench-finetune: setup
	$(BIN)/python tests/fetch_models.py
	$(OFFLINE) $(BIN)/python -m benchmarks.finetune $(ARGS)

fit-presets: .venv/.fit
	$(OFFLINE) $(BIN)/python -m benchmarks.compile_presets $(ARGS)

# libtpu is left out: each framework's extra pins its own.
constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --extra dev --python-version 3.11 --no-header --no-annotate \
		--no-emit-package libtpu --output-file constraints.txt

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

.venv/.plain: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.plain

.venv/.fit: .venv/.dev
	$(INSTALL) --editable '.[dev,fit]'
	@touch $@

# Without torch_xla, which is most of the main environment. Older releases of Serve fail on protobuf 7.
.venv-ray-%/.ready: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	grep -Ev '^(ray|protobuf)==' constraints.txt > $(@D)/constraints.txt
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --constraint $(@D)/constraints.txt \
		--editable '.[serve]' ray==$* 'protobuf<7' hypothesis pytest pytest-timeout
	@touch $@
