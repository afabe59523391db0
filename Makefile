# Every target does its own set-up: all but test-torch in .venv, with the versions in constraints.txt.
PYTHON = python3
MODEL = demo
ifeq ($(origin MODEL),file)
NOTE = @echo 'note: the model is demo, a toy that draws only shapes such as "a red circle on blue".' \
	'For real pictures: make $@ MODEL=sd-v1-5' >&2
endif
PROMPT = a red circle on blue

# These reach the commands through the environment, so that neither make nor the shell reads them as code.
override MODEL := $(value MODEL)
override PROMPT := $(value PROMPT)
export MODEL PROMPT

BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The one that the torch in constraints.txt pins. A CUDA build of torch brings it, and a CPU build does not.
TRITON = triton==3.7.1
# For test-torch: the release, and the tests that depend most on the versions of the libraries.
TORCH := $(shell sed -n 's/^torch==//p' $(dir $(MAKEFILE_LIST))requirements-newest.txt)
TORCH_ENV = build/torch-$(TORCH)
TORCH_TESTS = tests/compile/backends/inductor tests/compile/kernels tests/compile/autotune \
	tests/compile/checkpoint/test_hub.py tests/compile/graph/test_rewrites.py tests/runtime/test_pipeline.py \
	tests/runtime/sampling/test_schedulers.py tests/runtime/adapters/test_weight_files.py

.PHONY: run serve test test-slow test-all test-torch lint
.NOTPARALLEL:

run: .venv/.run
	@bundle=$$($(BIN)/ait-diffusion compile --model="$$MODEL") && \
	$(BIN)/ait-diffusion generate --bundle="$$bundle" -- "$$PROMPT"
	$(NOTE)

serve: .venv/.run
	$(NOTE)
	@bundle=$$($(BIN)/ait-diffusion compile --model="$$MODEL") && \
	exec $(BIN)/ait-diffusion serve --server=http --bundle="$$bundle"

test: .venv/.test
	$(BIN)/python -m pytest

test-slow: .venv/.test-all
	$(BIN)/python -m pytest -m "slow and not stand_in"

test-all: .venv/.test-all
	$(BIN)/python -m pytest -m "not stand_in"

# Without constraints.txt, so the other packages are the newest. === rules out a +cpu build.
test-torch:
	$(PYTHON) -m venv $(TORCH_ENV)
	$(TORCH_ENV)/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager \
		'torch===$(TORCH)' pytest scipy torchsde --editable .
	$(TORCH_ENV)/bin/python -m pytest -m "stand_in or not slow" $(TORCH_TESTS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p ait_diffusion
	$(BIN)/mypy --explicit-package-bases scripts

.venv/.run: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[serve]'
	@touch $@

.venv/.test: .venv/.run
	$(BIN)/python -c 'import triton' 2>/dev/null || $(INSTALL) $(TRITON)
	$(INSTALL) --editable '.[serve,dev]'
	@touch $@

.venv/.test-all: .venv/.test
	$(INSTALL) --editable '.[serve,dev,test-servers,openvino]'
	@touch $@
