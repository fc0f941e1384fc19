PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# The deepspeed launcher and torch.compile look for their helpers on the PATH.
export PATH := $(BIN):$(PATH)

QUICKSTART := runs/quickstart
PLACEMENTS := pre_rmsnorm post_ln sandwich peri_ln

.PHONY: run test lint docs setup

run: .venv/.installed
	@for name in $(PLACEMENTS); do \
	    $(BIN)/deepspeed --quiet --num_gpus 1 train.py --config configs/$$name.yaml out_dir=$(QUICKSTART)/$$name \
	        || [ $$? -eq 3 ] || exit 1; \
	done
	@$(BIN)/normlab compare $(addprefix $(QUICKSTART)/,$(PLACEMENTS)) --out $(QUICKSTART)
	@$(BIN)/normlab export $(QUICKSTART)/peri_ln --out $(QUICKSTART)/export
	@$(BIN)/normlab generate $(QUICKSTART)/export --prompt "def " --max-new-tokens 60
	@echo; echo "Next: .venv/bin/tensorboard --logdir $(QUICKSTART)"

test: lint
	$(BIN)/pytest -n 2 -q

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/python -m normlab.configs.reference docs/config.md

setup: .venv/.installed-dev

.venv/.installed: pyproject.toml constraints.txt
	@test -L normlab/model || { echo "normlab/ needs its symbolic links: git clone -c core.symlinks=true"; exit 2; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
