PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: serve test lint

# make serve ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --port 9000"
serve: $(INSTALLED)
	$(BIN)/gatedffn serve $(ARGS)

test: $(INSTALLED)-dev
	$(BIN)/pytest $(ARGS)

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

$(INSTALLED)-dev: $(INSTALLED)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
