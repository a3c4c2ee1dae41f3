# Each target sets up what it needs in .venv. For another torch: make test TORCH=torch==2.11.0
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV := .venv
EXTRA := dev
INSTALLED := $(VENV)/.installed

# The tests start many processes, and each would compile torch's source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all recipes lint

demo: $(INSTALLED)
	$(VENV)/bin/python examples/demo.py

test: $(INSTALLED)
	$(VENV)/bin/python -m pytest -n auto --dist worksteal --sample

test-all: $(INSTALLED)
	$(VENV)/bin/python -m pytest -n auto --dist worksteal

# Their libraries would slow every other test down, so they get an environment of their own.
recipes:
	$(MAKE) VENV=$(VENV)/recipes EXTRA=recipes $(VENV)/recipes/.installed
	$(VENV)/recipes/bin/python -m pytest tests/compat/test_recipes.py

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --no-compile "$(TORCH)" --editable ".[$(EXTRA)]"
	touch $@
