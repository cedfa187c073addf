PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo demo-incident test test-slow lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/pplflow run --model distilbert/distilgpt2 --model EleutherAI/pythia-70m \
		--corpus examples/sample.jsonl --store build/demo-store
	$(BIN)/pplflow sql --store build/demo-store \
		"SELECT checkpoint, language, ppl, bpb FROM ppl_by_language ORDER BY ALL"

demo-incident: $(INSTALLED)
	$(BIN)/python examples/planted_incident/demo.py

test: $(INSTALLED)
	$(BIN)/pytest -m 'not slow'

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow

# The folders install as pplflow.<folder>, and mypy needs a directory of that name to see it so.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typecheck && ln -sfn ../.. build/typecheck/pplflow
	$(BIN)/mypy
