PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraints constraints.txt
TORCH := $(shell grep '^torch==' constraints.txt)

# The tests start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-services lint docs keywords wheel-check programs clean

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

docs: .venv/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . site
	@echo "The manual is at site/docs/index.html."

keywords: .venv/.core
	$(BIN)/python deploy/write_keywords.py > shardmill/keywords.py

wheel-check: .venv/.core
	deploy/check-wheel.sh $(BIN)/uv

programs:
	@deploy/install-test-programs.sh

clean:
	rm -rf .venv demo dist site

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --reinstall-package shardmill --editable .
	touch $@

# On Linux, torch's default build brings gigabytes of CUDA. So take the CPU build from where pip is set up to look,
# or else from torch's makers, and the default only if neither has it.
.venv/.test: .venv/.core
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps '$(TORCH)+cpu' 2>/dev/null \
		|| $(INSTALL) --no-deps --torch-backend cpu torch \
		|| echo "Found no CPU build of torch, so the default build will be installed."
	$(INSTALL) --editable '.[all]' --group test --group lint
	touch $@

# The reference imports what it describes, torch and pytest included.
.venv/.docs: .venv/.test
	$(INSTALL) --group docs
	touch $@

.venv/.services: .venv/.test
	$(INSTALL) --editable '.[bigquery,databricks,snowflake]' --group services
	touch $@
