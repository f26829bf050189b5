PYTHON ?= python3
VENV := .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint format install

install: $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/torchrun train/mamba_infinite.py

test: $(VENV)/.dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# mypy needs a folder called longzoo, whatever the checkout is called.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/typing && ln -sfn "$(CURDIR)" $(VENV)/typing/longzoo
	cd $(VENV)/typing && $(BIN)/mypy --config-file longzoo/pyproject.toml -m longzoo -m longzoo.__main__ \
		$(foreach part,kernels models utils eval train tools,-p longzoo.$(part))

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(VENV)/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements.txt
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install --quiet -e ".[dev,deepspeed,wandb,eval]"
	touch $@
