PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python

.PHONY: demo test test-slow test-longest test-metaworld check docs

demo: .venv/core  ## Train and evaluate on the large maze. Options: make demo ARGS="--maze giant"
	$(BIN)/python recipes/td_aug_pointmaze.py $(ARGS)

test: .venv/dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: .venv/dev
	$(BIN)/pytest -n 2 --dist worksteal -m "slow and not longest"

test-longest: .venv/dev
	$(BIN)/pytest -n 2 --dist worksteal -m longest

test-metaworld: .venv/metaworld/ready  ## Its MuJoCo is older than MJX's, so it lives apart
	.venv/metaworld/bin/pytest tests/test_metaworld.py

check: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

docs: .venv/dev  ## Build the manual into site/
	$(BIN)/mkdocs build --strict

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/core: pyproject.toml | $(BIN)/uv
	$(INSTALL) .venv -e .
	touch $@

.venv/metaworld/ready: pyproject.toml | $(BIN)/uv
	$(PYTHON) -m venv $(@D)
	$(INSTALL) $(@D) -e '.[metaworld]' beartype pytest
	touch $@

.venv/dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) .venv -e '.[dev,lerobot,minari,mjx,ogbench,tensorboard,wandb]'
	touch $@ .venv/core
