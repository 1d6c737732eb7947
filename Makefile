PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraints constraints.txt

# The tests start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-services lint keywords wheel-check programs clean

demo: .venv/.core
	$(BIN)/python examples/make_samples.py demo/samples
	$(BIN)/shardmill convert demo/samples -o demo/out --mode overwrite
	$(BIN)/shardmill show demo/out

test: .venv/.test programs
	$(BIN)/pytest -m "not services" --numprocesses auto --dist worksteal $(ARGS)

# In one process, so that each server starts once.
test-services: .venv/.services programs
	@deploy/install-services.sh
	$(BIN)/pytest -m services $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

keywords: .venv/.core
	$(BIN)/python deploy/write_keywords.py > shardmill/keywords.py

wheel-check: .venv/.core
	deploy/check-wheel.sh $(BIN)/uv

programs:
	@deploy/install-test-programs.sh

clean:
	rm -rf .venv demo dist

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --reinstall-package shardmill --editable .
	touch $@

# torch comes first and through pip, whose settings may choose a CPU build.
.venv/.test: .venv/.core
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt torch
	$(INSTALL) --editable '.[all]' --group test --group lint
	touch $@

.venv/.services: .venv/.test
	$(INSTALL) --editable '.[bigquery,databricks,snowflake]' --group services
	touch $@
