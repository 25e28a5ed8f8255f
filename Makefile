# Each target sets up what it needs in .venv. It takes Python 3.10 or later and a C++ compiler.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PEER := build/peer

.PHONY: demo test lint faults gpu gpu-offline bench

demo: $(INSTALLED)
	$(BIN)/fp8convert convert HuggingFaceTB/SmolLM2-135M-Instruct out

# The tests start the command hundreds of times, so its bytecode must be kept.
test: lint
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: $(INSTALLED)
	$(BIN)/python -m pytest tests/run/test_resume.py --kills 200

define on_gpu
	$(1) -m pytest -m gpu --require-gpu
	$(1) -m benchmarks gpu
endef

gpu: $(INSTALLED)
	$(call on_gpu,$(BIN)/python)

# For a GPU machine with no network, whose own Python has the dependencies and the test tools.
gpu-offline:
	$(PYTHON) -m pip install -q --no-index --no-build-isolation --no-deps -U --target build/site .
	$(call on_gpu,PYTHONPATH=$(CURDIR)/build/site $(PYTHON))

bench: $(INSTALLED) $(PEER)/installed
	$(BIN)/python -m benchmarks cpu --peer-python $(PEER)/bin/python --page docs/benchmarks.md

$(INSTALLED): pyproject.toml $(wildcard kernels/*.* kernels/*/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q "pip>=25.1"
	$(BIN)/python -m pip install -q --group dev --editable .
	touch $@

$(PEER)/installed:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/python -m pip install -q llmcompressor==0.15.0 torch==2.13.0
	touch $@
