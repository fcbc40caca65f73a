PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

# Test files run side by side, so a process's idle OpenMP threads must not spin on the cores that the others need.
PYTEST := GOMP_SPINCOUNT=1000 $(BIN)/pytest --numprocesses=logical --maxprocesses=4 --dist=loadfile

.PHONY: serve test test-slow lint

# make serve ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --port 9000"
serve: $(INSTALLED)
	$(BIN)/gatedffn serve $(ARGS)

test: $(INSTALLED)-dev
	$(PYTEST) $(ARGS)

# These download gigabytes, build the package and the image, or compile the kernels for other processors.
test-slow: $(INSTALLED)-dev
	$(PYTEST) -m slow $(ARGS)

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
