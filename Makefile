# Every target does its own set-up, in .venv, with the versions in constraints.txt.
PYTHON = python3
MODEL = demo
PROMPT = a red circle on blue

# These reach the commands through the environment, so that neither make nor the shell reads them as code.
override MODEL := $(value MODEL)
override PROMPT := $(value PROMPT)
export MODEL PROMPT

BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt
# For a CPU build of torch. A CUDA build brings the one Triton that it works with.
TRITON = triton==3.6.0

.PHONY: run test test-all lint
.NOTPARALLEL:

run: .venv/.run
	@bundle=$$($(BIN)/ait-diffusion compile --model="$$MODEL") && \
	$(BIN)/ait-diffusion generate --bundle="$$bundle" -- "$$PROMPT"

test: .venv/.test
	$(BIN)/python -m pytest

test-all: .venv/.test-all
	$(BIN)/python -m pytest -m ""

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
	$(INSTALL) --editable '.[serve,dev,test-servers]'
	@touch $@
