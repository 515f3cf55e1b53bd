# EXTRAS adds optional parts: any of datasets, llama-cpp, s3, sweep and tasks, separated by commas, or all.
EXTRAS ?=
PYTHON ?= $(firstword $(foreach name,python3.11 python3.12 python3.13 python3.14,$(shell $(name) -c '' 2>/dev/null && echo $(name))) python3)
PYTEST_ARGS ?= -n 2 --dist loadgroup

comma := ,
BIN := .venv/bin
export DVC_NO_ANALYTICS := 1
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Leaves out the parts of llama.cpp that are never loaded, which are most of its compile time.
LEAN := CMAKE_ARGS='-DCMAKE_PROJECT_INCLUDE="$(CURDIR)/pipeline/engines/llama_cpp/lean.cmake" $(CMAKE_ARGS)'
RUNTIME := .venv/.installed-$(or $(EXTRAS),base)
DEVELOPMENT := .venv/.installed-dev$(if $(EXTRAS),$(comma)$(EXTRAS))

.PHONY: run install test lint

run: $(RUNTIME) .git
	@$(BIN)/dvc repro

install: $(RUNTIME)

test: $(DEVELOPMENT)
	$(BIN)/pytest $(PYTEST_ARGS)

lint: $(DEVELOPMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv || { rm -f $@; exit 1; }

.venv/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes"
	@$(LEAN) $(BIN)/python -m pip install -c constraints.txt -e '.$(if $(filter base,$*),,[$*])' > .venv/install.log 2>&1 \
		|| { tail -n 30 .venv/install.log; echo "The install failed; see .venv/install.log"; exit 1; }
	@touch $@

# A zip download has no Git repository, and DVC needs one.
.git:
	git init --quiet

# TensorRT-LLM has its own environment; see docs/tensorrt-llm.md. It has wheels for Python 3.10 and 3.12.
TENSORRT_LLM_PYTHON ?= python3.12
.PHONY: tensorrt-llm check-tensorrt-llm-pins test-tensorrt-llm

tensorrt-llm: $(RUNTIME)
	$(BIN)/python -m pipeline tensorrt-llm install --python $(TENSORRT_LLM_PYTHON)

# Needs no GPU, but downloads about 4 GB. PINS_ENVIRONMENT names a folder that keeps the install for the next run.
check-tensorrt-llm-pins: $(RUNTIME)
	$(BIN)/python -m pipeline tensorrt-llm check-pins --python $(TENSORRT_LLM_PYTHON) $(PINS_ENVIRONMENT:%=--environment %)

# The contract suite on the real install. Its attention kernels need wider heads than the tiny models have.
test-tensorrt-llm: $(DEVELOPMENT)
	TEST_TENSORRT_LLM=real TINY_WIDTH=4 $(BIN)/pytest tests/contract/test_contract.py -k 'tensorrt_llm$(if $(ONLY), and ($(ONLY)))' -rs

# The transformers of TensorRT-LLM 1.2, for the test that our checkpoints load there.
test: .venv/transformers4
.venv/transformers4: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ transformers==4.57.3 tokenizers==0.22.2 huggingface_hub==0.36.2

# For the GPU kernels' tests on a CPU. It is kept apart, since torch and ModelOpt act otherwise where they find it.
test: $(if $(filter Linux,$(shell uname)),.venv/triton)
.venv/triton: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==3.7.1
