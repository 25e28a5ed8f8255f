# Each target sets up what it needs in .venv. It takes a C++ compiler, and Python 3.10 or later for
# `make demo` and 3.11 or later for the rest.
PYTHON ?= python3
BIN := .venv/bin
PRODUCT := .venv/product
INSTALLED := .venv/installed
SOURCES := pyproject.toml $(wildcard kernels/*.* kernels/*/*)
GROUP_NAMES := nvrtc-oldest nvrtc-of-torch transformers-oldest triton
EXTRA_GROUPS := $(GROUP_NAMES:%=build/groups/%/installed)
ENGINES := $(patsubst %,build/engines/%/installed,vllm sglang lmdeploy)
PEER := build/peer
OUT ?= build
RESULTS ?= $(OUT)/gpu-results.txt
ON_GPU = $(if $(DEADLINE),--deadline $(DEADLINE)) "$(RESULTS)" $(STEPS)

# The guard, and test files that take a few seconds at most, start no process and run no model.
QUICK := guard formats engines/test_support.py stream/test_buffers.py \
  $(patsubst %,cli/test_%.py,signatures usage) \
  $(patsubst %,compare/test_%.py,planned repeats report_files static_scales structure) \
  $(patsubst %,output/test_%.py,edits overlap) \
  $(patsubst %,planning/test_%.py,planner rules) \
  $(patsubst %,quant/test_%.py,merge recipes schemes) \
  $(patsubst %,storage/test_%.py,header listing)
# The tests start the command hundreds of times, so its bytecode must be kept.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2

.PHONY: demo quick test engines sweep lint faults mutations facts gpu gpu-offline bench

demo: $(PRODUCT)
	$(BIN)/fp8convert convert HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac out

quick: lint
	$(PYTEST) --dist worksteal -q $(QUICK:%=tests/%)

test: $(INSTALLED)
	$(MAKE) -j 2 lint $(EXTRA_GROUPS)
	$(PYTEST) --dist worksteal

engines: $(INSTALLED)
	$(MAKE) -j 2 $(ENGINES)
	$(PYTEST) --dist loadgroup tests/serving

sweep: $(INSTALLED)
	$(MAKE) -j 2 $(ENGINES)
	OMP_NUM_THREADS=1 $(BIN)/python -m tools.sweep $(FAMILIES)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: $(INSTALLED)
	$(BIN)/python -m pytest tests/output/test_kills.py tests/output/test_resume.py \
	  tests/rounding/test_resuming.py --kills 400

mutations: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 -rP --show-capture stdout --mutations 1000 \
	  tests/mutating tests/lora/test_mutations.py

facts: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m tools.facts

gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.on_gpu $(ON_GPU)

# For a GPU machine with no network, whose own Python has what tests/quant/test_on_gpu.py lists.
gpu-offline:
	PYTHONPATH="$(CURDIR)/build/site$${PYTHONPATH:+:$$PYTHONPATH}" \
	  $(PYTHON) -m benchmarks.on_gpu --build-into build/site $(ON_GPU)

bench: $(INSTALLED) $(PEER)/installed
	$(BIN)/python -m benchmarks cpu --peer-python $(PEER)/bin/python --page docs/benchmarks.md

define install
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q "pip>=25.1"
	$(BIN)/python -m pip install -q --group $(1) --editable .
	touch $(sort $(PRODUCT) $@)
endef

$(PRODUCT): $(SOURCES)
	$(call install,torch)

$(INSTALLED): $(SOURCES)
	@$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -c 'import sys; sys.exit(sys.version_info < (3, 11) \
	  and "The tests need Python 3.11 or later. Remove .venv, and add PYTHON=python3.11 to the command.")'
	$(call install,dev)

# These hold extensions for one Python, so a new .venv gets them anew.
build/groups/%/installed: pyproject.toml .venv/pyvenv.cfg
	rm -rf $(@D) && mkdir -p $(@D)
	$(BIN)/python -m pip install -q --no-deps --no-compile --target $(@D) --group $*
	touch $@

# Without the engines' own dependencies, most of which need a GPU.
build/engines/%/installed: tests/serving/%.txt
	$(BIN)/python -m venv --clear $(@D)
	$(@D)/bin/python -m pip install -q --no-compile torch==2.13.0
	$(@D)/bin/python -m pip install -q --no-compile --no-deps -r $<
	touch $@

$(PEER)/installed:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/python -m pip install -q llmcompressor==0.15.0 torch==2.13.0
	touch $@
