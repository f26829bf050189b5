PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# mypy, and a Python that longzoo is not installed in, need a folder called longzoo, whatever the checkout is called.
LINK := $(VENV)/link
MAKE_LINK := mkdir -p $(LINK) && ln -sfn "$(CURDIR)" $(LINK)/longzoo
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo test lint format gpu-check

install: $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/torchrun train/mamba_infinite.py

test: $(VENV)/.dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE_LINK)
	cd $(LINK) && ../bin/mypy --config-file longzoo/pyproject.toml -m longzoo -m longzoo.__main__ -m longzoo.files \
		$(foreach part,kernels models utils eval train tools,-p longzoo.$(part))

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Installs nothing: it runs in the checkout's environment if there is one, else in the machine's.
DEVICE ?= cuda
gpu-check: LONGZOO := PYTHONPATH="$(CURDIR)/$(LINK)$${PYTHONPATH:+:$$PYTHONPATH}" python3 -P -m longzoo
gpu-check:
	$(MAKE_LINK)
	rm -rf runs/gpu-check/demos
	$(LONGZOO) doctor --device $(DEVICE) --strict --dtypes bfloat16 float32
	$(LONGZOO) bench-kernels --device $(DEVICE) --quick --output-dir runs/gpu-check/kernels
	$(LONGZOO) bench-train --device $(DEVICE) --quick --output-dir runs/gpu-check/train
	for script in mamba-infinite ramba-passkey amber d3pm megabyte; do \
		$(LONGZOO) train $$script --device $(DEVICE) --max-steps 60 --output-dir runs/gpu-check/demos/$$script || exit; \
	done

$(VENV)/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements.txt
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install --quiet -e ".[dev,deepspeed,wandb,eval]"
	touch $@
