# Each target does its own set-up: see scripts/environment.py.
#
#   PYTHON=...     an interpreter to use; with PyTorch and the tools in it, no network is needed
#   TORCH=...      the PyTorch to install where there is none (default: torch==2.11.0)
#   ARGS=...       arguments for the demo, pytest or the benchmarks
#   SANITIZE=...   thread or address, for the C++ tests

PYTHON ?= python3
RUN := "$(PYTHON)" scripts/environment.py
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: build demo test test-cpp test-install bench lint clean
# Each step already uses every core.
.NOTPARALLEL:

build:
	$(RUN) python setup.py --quiet build_ext --inplace

# For the GPUs that are present, even where the environment lists more, as NVIDIA's containers do.
PRESENT = $(sort $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
  | grep -Ex '[0-9]+\.[0-9]'))
LISTED := $(TORCH_CUDA_ARCH_LIST)
demo: export TORCH_CUDA_ARCH_LIST = $(or $(PRESENT),$(LISTED),8.0)
demo: build
	$(RUN) python examples/train_llama.py $(ARGS)

test: build test-cpp
	$(RUN) --extra test python -m pytest $(ARGS)

test-cpp:
ifneq ($(or $(CUDA_HOME),$(shell command -v nvcc),$(wildcard /usr/local/cuda/bin/nvcc)),)
	@$(MAKE) --no-print-directory -f tests/cpp/Makefile -j $(or $(MAX_JOBS),$(shell nproc))
else
	@echo '!!!!!!!!!! There is no system CUDA toolkit, so the C++ tests DID NOT RUN !!!!!!!!!!' >&2
	@test "$(CI)" != true
endif

# It downloads several PyTorches and builds for each.
test-install:
	$(RUN) --extra test-install python -m pytest --noconftest -v tests/package/install_matrix.py $(ARGS)

bench: build
	$(RUN) python -m benchmarks $(ARGS)

lint:
	$(RUN) --extra dev bash scripts/lint.sh

# .venv stays, because it is gigabytes to download again.
clean:
	rm -rf build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache
	rm -f torch_ltmatmul/_C.so torch_ltmatmul/_built_for.txt
	find benchmarks build_support examples tests torch_ltmatmul -name __pycache__ -prune -exec rm -rf {} +
