PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The tests start hundreds of processes, and each would compile the source without cached bytecode.
TEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --dist loadgroup --durations 10
# Many long tests wait for Slurm or a timeout, so a third process keeps two cores busy. The tests
# start in the order that tests/conftest.py sets.
LONG_TEST := $(TEST) --numprocesses 3 --no-loadscope-reorder
# The tests with these markers have targets of their own.
SEPARATE := soak or fuzz or hardware

# RAPIDS gets its own virtual environment. To use an existing installation instead, set
# RAPIDS_PYTHON to its interpreter.
CUDA ?= 12
RAPIDS_VENV ?= .venv-cu$(CUDA)
ifndef RAPIDS_PYTHON
RAPIDS_PYTHON := $(RAPIDS_VENV)/bin/python
RAPIDS := $(RAPIDS_VENV)/.ready
endif

# gpu-check and bench-gpu install nothing, because a GPU machine may have no network. They use
# PYTHON from the command line, or else RAPIDS_PYTHON if you set it, or else the first of our
# virtual environments that has CuPy, or else python3.
has_cupy = $(shell $(1) -c 'from importlib.util import find_spec; find_spec("cupy") and print("$(1)")' 2>/dev/null)
ifeq ($(origin PYTHON),command line)
GPU_PYTHON = $(PYTHON)
else ifndef RAPIDS
GPU_PYTHON = $(RAPIDS_PYTHON)
else
GPU_PYTHON = $(or $(call has_cupy,$(BIN)/python),$(call has_cupy,$(RAPIDS_PYTHON)),$(PYTHON))
endif
FROM_CHECKOUT = PYTHONPATH="$(CURDIR)/etl$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON)

.PHONY: demo test test-slow test-all test-containers test-rapids test-gpu gpu-check
.PHONY: soak fuzz lint reference bench bench-serve bench-scale bench-loader bench-gpu clean

demo: $(VENV)/.core
	$(BIN)/clickmill demo

# This does not install torch. The quick training and serving tests run only if their extras are
# already installed.
test: $(VENV)/.dev
	$(TEST) --numprocesses 2 $(ARGS)

test-slow: $(VENV)/.dev $(VENV)/.extras
	$(LONG_TEST) -m 'slow and not (extended or containers or $(SEPARATE))' $(ARGS)

test-all: $(VENV)/.dev $(VENV)/.extras
	$(LONG_TEST) -m 'not ($(SEPARATE))' $(ARGS)

test-containers: $(VENV)/.dev
	$(BIN)/python -m pytest --no-skips -m containers $(ARGS)

test-rapids: $(RAPIDS)
	$(RAPIDS_PYTHON) -m pytest --no-skips tests/backends/rapids $(ARGS)

test-gpu: $(RAPIDS)
	$(RAPIDS_PYTHON) -m clickmill doctor --backend gpu
	$(RAPIDS_PYTHON) -m pytest --gpu -m '' tests/backends/gpu $(ARGS)
	$(RAPIDS_PYTHON) -m pytest -m hardware tests/training/test_gpu_training.py

gpu-check:
	$(FROM_CHECKOUT) -m benchmarks.gpu_check $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m pytest -m soak $(ARGS)

fuzz: $(VENV)/.dev
	NUMBA_BOUNDSCHECK=1 $(BIN)/python -m pytest -m fuzz $(ARGS)

lint: $(VENV)/.dev $(VENV)/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# This writes the options into the signatures of api.py, and then docs/reference/.
reference: $(VENV)/.dev
	$(BIN)/python -m tools.sync_api
	$(BIN)/python -m tools.write_reference

bench: $(VENV)/.extras $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-serve: $(VENV)/.extras $(VENV)/.bench
	$(BIN)/python -m benchmarks.serving $(ARGS)

bench-scale: $(VENV)/.bench
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-loader: $(VENV)/.extras
	$(BIN)/python -m benchmarks.loader $(ARGS)

bench-gpu:
	$(FROM_CHECKOUT) -m benchmarks.gpu $(ARGS)

clean:
	rm -rf $(VENV) .venv-cu* bench-data clickmill-demo dist

$(VENV)/.core: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "clickmill needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.core
	$(INSTALL) --editable '.[$*]'
	touch $@

# TorchRec would pull in a CUDA build of FBGEMM, so its dependencies are listed here instead.
$(VENV)/.extras: $(VENV)/.core
	$(INSTALL) --editable '.[train,serve]' 'tritonclient[http]' \
		fbgemm-gpu-cpu iopath pyre-extensions tensordict torchmetrics tqdm
	$(INSTALL) --no-deps torchrec
	touch $@

# This does not use constraints.txt. RAPIDS pins its own dependencies, and the installation proves
# that clickmill's requirements allow those versions.
$(RAPIDS_VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(RAPIDS_VENV)
	$(RAPIDS_PYTHON) -m pip install --quiet --editable '.[gpu-cu$(CUDA)]' mypy pytest
	touch $@
