PYTHON ?= python3
NEWEST_PYTHON ?= $(firstword $(foreach minor,14 13 12,$(shell \
	python3.$(minor) -c '' 2>/dev/null && echo python3.$(minor))))
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test lint format bench bench-extras conformance fuzz matrix matrix-newest matrix-oldest

demo: $(READY)
	$(BIN)/python examples/embed_sentences.py

test: $(READY)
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
bench-extras: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt onnx onnxruntime diffusers
	$(BIN)/python -m pip install --quiet --no-deps openvino

conformance: $(READY)
	$(BIN)/python -m tests.conformance $(ARGS)

fuzz: $(READY)
	$(BIN)/python -m tests.fuzz $(ARGS)

# All three sets run, even if one fails.
matrix:
	$(MAKE) --keep-going --jobs=1 test matrix-newest matrix-oldest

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
