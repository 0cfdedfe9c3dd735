PYTHON ?= python3
# The newest jax needs Python 3.12. pyenv's shims run only the versions that are selected.
NEWEST_PYTHON ?= $(shell for python in python3.12 python3.13 python3.14 \
	$$(pyenv root 2>/dev/null)/versions/3.1[2-4]*/bin/python; \
	do $$python -c '' 2>/dev/null && echo $$python && break; done)
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-all lint format bench bench-extras conformance fuzz check-cuda
.PHONY: matrix matrix-newest matrix-oldest

demo: $(READY)
	$(BIN)/python examples/embed_sentences.py

# One thread for each worker. A test of threads sets their number, and test-all uses every core.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

test-all: $(READY)
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/codespell
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

# For `make bench ARGS=--peers` and its group `unet`. OpenVINO comes without its telemetry package.
# llama.cpp is compiled for this CPU, which takes a C++ compiler and some minutes.
bench-extras: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt onnx onnxruntime diffusers gguf
	$(BIN)/python -m pip install --quiet --no-deps openvino
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(BIN)/python -m pip install --quiet \
		--constraint constraints.txt --no-binary llama-cpp-python llama-cpp-python

conformance: $(READY)
	$(BIN)/python -m tests.conformance $(ARGS)

fuzz: $(READY)
	$(BIN)/python -m tests.fuzz $(ARGS)

# The plugin is 400 MB, so it gets a folder of its own. XLA also needs ptxas and libdevice.
CUDA_PLUGIN := $(abspath .venv-cuda-plugin)
WITH_PLUGIN := PYTHONPATH=$(CUDA_PLUGIN) JAX_PLATFORMS=cpu

check-cuda: $(CUDA_PLUGIN)/.ready
	$(WITH_PLUGIN) $(BIN)/python -m pytest tests/devices/test_h100.py tests/devices/test_preview.py
	$(WITH_PLUGIN) $(BIN)/python -m tests.h100 $(ARGS)

$(CUDA_PLUGIN)/.ready: $(READY)
	rm -rf $(CUDA_PLUGIN)
	version=$$($(BIN)/python -c "import jaxlib; print(jaxlib.__version__)") && \
		$(BIN)/python -m pip install --quiet --no-deps --target $(CUDA_PLUGIN) \
		jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version \
		"nvidia-cuda-nvcc==13.0.*" "nvidia-nvvm==13.0.*"
	touch $@

# Every test on the pinned, newest and oldest versions. All three sets run, even if one fails.
matrix:
	$(MAKE) --keep-going --jobs=1 test-all matrix-newest matrix-oldest

matrix-newest:
	test -x .venv-newest/bin/python || { test -n "$(NEWEST_PYTHON)" \
		|| { echo "Set NEWEST_PYTHON to a Python 3.12 or newer." >&2; exit 1; }; \
		$(NEWEST_PYTHON) -m venv .venv-newest; }
	.venv-newest/bin/python -m pip install --quiet --upgrade torch jax jaxlib transformers \
		--editable ".[test,ecosystem]"
	.venv-newest/bin/python -m pytest -n 2 $(ARGS)

matrix-oldest:
	test -x .venv-oldest/bin/python || $(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --constraint constraints-oldest.txt \
		--editable ".[test]"
	.venv-oldest/bin/python -m pytest -n 2 $(ARGS)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[test,lint]"
	touch $@
