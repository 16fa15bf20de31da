PYTHON ?= python3
# `make test TORCH=2.11.0 VENV=.venv-old` tests that version of torch.
TORCH ?=
# `make demo TORCH_BACKEND=cpu` installs that build of torch, here the one without CUDA.
TORCH_BACKEND ?=
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
FOLDERS := $(filter-out bench,$(patsubst %/__init__.py,%,$(wildcard */__init__.py)))
SCRIPTS := $(filter-out slmkit.py cli.py,$(wildcard *.py))

# The oldest and the newest supported version.
TORCH_RANGE := 2.11.0 2.14.1

.PHONY: demo test test-all test-presets lint docs

demo: $(VENV)/requirements.txt
	$(BIN)/python train.py config/tiny.py
	@echo; echo "A story from the model that was just trained:"
	$(BIN)/python sample.py --start="Once upon a time" --temperature=0.5 --max_new_tokens=150
	@echo; echo "And some Python:"
	$(BIN)/python sample.py --start="def " --temperature=0.5 --num_samples=3 --max_new_tokens=100
	@echo; echo "Its report, with curves and samples, is $$(ls -t out/tiny-*/report.html | head -n 1)."
	@echo "Next, train on your own text, or read docs/walkthrough.ipynb:"
	@echo "  source $(BIN)/activate"
	@echo "  python train.py config/laptop.py --data=YOUR_FILES --max_minutes=5"

test: $(VENV)/requirements-dev.txt
	$(BIN)/python -m pytest -q -n auto --maxprocesses=4 --dist=worksteal -m "not slow"

test-all: $(VENV)/requirements-dev.txt
	$(BIN)/python -m pytest -q -n auto --maxprocesses=4 --dist=worksteal

# Traces every preset's GPU step, without a GPU. Each torch is installed beside the environment.
test-presets: $(TORCH_RANGE:%=test-presets-%)

test-presets-%: $(VENV)/requirements-dev.txt
	$(BIN)/python -m uv pip install --quiet --target $(VENV)-torch-$* torch==$*
	PYTHONPATH="$(abspath $(VENV))-torch-$*" $(BIN)/python -m pytest -q tests/training/test_gpu_branch.py -k preset

lint: $(VENV)/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf .lint && mkdir -p .lint/slmkit .lint/docs
	cp -R $(FOLDERS) cli.py .lint/slmkit && cp slmkit.py .lint/slmkit/__init__.py
	cp -R $(SCRIPTS) bench pyproject.toml .lint && cp docs/*.py .lint/docs
	cd .lint && "$(abspath $(BIN))/mypy" && "$(abspath $(BIN))/lint-imports" --no-cache

docs: $(VENV)/requirements.txt
	$(BIN)/python -m docs.reference > docs/settings.md

# A copy of each requirements file marks it as installed.
$(VENV)/%.txt: %.txt requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "slmkit needs Python 3.11 or later: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
ifeq ($(TORCH_BACKEND),)
	$(PIP) -r $< $(TORCH:%=torch==%)
else
	$(PIP) uv
	$(BIN)/python -m uv pip install --quiet --torch-backend=$(TORCH_BACKEND) -r $< $(TORCH:%=torch==%)
endif
	cp $< $@
