PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal
# mypy, and a Python that longzoo is not installed in, need a folder called longzoo, whatever the checkout is called.
LINK := $(VENV)/link
MAKE_LINK := mkdir -p $(LINK) && ln -sfn "$(CURDIR)" $(LINK)/longzoo
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo test test-quick test-targets test-builds lint format gpu-check

install: $(VENV)/.installed

# Without an address torchrun uses the machine's full name, which on many Macs does not resolve.
demo: $(VENV)/.installed
	$(BIN)/torchrun --local-addr 127.0.0.1 train/mamba_infinite.py

# The tests hide any GPU. With GPU=1, those that are written for one then run on it.
test: $(VENV)/.dev $(VENV)/.oldest $(VENV)/.peers
	$(PYTEST) -m 'not targets'
	$(if $(GPU),LONGZOO_TEST_GPU=real $(BIN)/pytest)

# The Triton kernels, compiled at real sizes for five GPUs that need not be there, under three releases of Triton.
test-targets: $(VENV)/.dev $(VENV)/.oldest $(VENV)/.pinned
	$(PYTEST) -m targets tests/kernels/gpu

# For work in progress: the core of each part, without Triton, the papers' scripts or whole experiments.
QUICK := $(foreach op,conv cross_entropy delta hsa norm scan ssd recurrence,kernels/test_$(op).py) \
	$(foreach topic,bptt derived_decoding generation hybrid loading mamba mamba2 public_mixers state,models/test_$(topic).py) \
	$(foreach topic,conversations formats holdout masks store,utils/data/test_$(topic).py) utils/test_tokenizer.py \
	train/config $(foreach topic,defaults experiments mixtures,train/trainer/test_$(topic).py) \
	eval/test_scoring.py formats test_notebook.py
test-quick: $(VENV)/.dev
	$(PYTEST) $(addprefix tests/,$(QUICK))

# The native kernels' checks again, built with clang, and for aarch64 under qemu-user. This needs Debian or Ubuntu on
# x86-64. It fails for a kernel that none of these tests runs, and leaves out those that are about something else.
BUILDS ?= clang arm-gcc arm-clang
NATIVE := tests/tools/test_doctor.py::test_every_op_is_checked_in_every_type tests/kernels/test_*.py \
	tests/models/test_attention.py tests/models/test_*decoding.py
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
test-builds: $(VENV)/.dev
	for program in clang++ aarch64-linux-gnu-g++ qemu-aarch64; do command -v $$program || { $(SUDO) apt-get update && \
		$(SUDO) apt-get install --yes --no-install-recommends clang g++-aarch64-linux-gnu qemu-user; } || exit; done
	for build in $(BUILDS); do $(BIN)/pytest -p other_builds --build $$build --all-kernels \
		-k 'not (triton or compile or opcheck or million)' $(NATIVE) || exit; done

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
gpu-check:
	$(MAKE_LINK)
	PYTHONPATH="$(CURDIR)/$(LINK)$${PYTHONPATH:+:$$PYTHONPATH}" python3 -P -m longzoo gpu-check --device $(DEVICE) \
		$(if $(SMOKE),--smoke) $(if $(STEPS),--steps $(foreach step,$(STEPS),'$(step)')) $(if $(OUT_DIR),--output-dir '$(OUT_DIR)')

$(VENV)/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements.txt
	touch $@

# A GPU build of torch has brought its own Triton, which PyPI's must not replace.
$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install --quiet -e ".[dev,deepspeed,wandb,tensorboard,eval]"
	$(BIN)/python -c "import triton" 2>/dev/null || $(BIN)/pip install --quiet "triton; sys_platform == 'linux'"
	touch $@

# Other releases that we support, beside the newest ones.
$(VENV)/.oldest $(VENV)/.pinned: $(VENV)/.%: tests/%.txt | $(VENV)/.installed
	rm -rf $(VENV)/$*
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(VENV)/$* -r $<
	touch $@

# The peers without their CUDA extensions, for tests/kernels/test_peers.py. pip must not cache such wheels for others.
$(VENV)/.peers: tests/peers.txt | $(VENV)/.dev
	rm -rf $(VENV)/peers
	$(foreach peer,MAMBA CAUSAL_CONV1D FLASH_ATTENTION,$(peer)_SKIP_CUDA_BUILD=TRUE $(peer)_FORCE_BUILD=TRUE) \
		$(BIN)/pip install --quiet --no-deps --no-compile --no-cache-dir --no-build-isolation --target $(VENV)/peers -r $<
	touch $@
