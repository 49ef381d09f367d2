PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Cluster tests mostly wait, so more of them run at once than there are cores.
JOBS ?= 6
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint bench chaos

demo: $(VENV)/.demo
	$(BIN)/xp grid mygrid --backend local --check

test: $(VENV)/.test lint
	$(BIN)/pytest -n $(JOBS) --maxschedchunk 1 -rs $(ARGS)

quick: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python tests/bench $(ARGS)

chaos: $(VENV)/.dev
	$(BIN)/python tests/chaos.py $(ARGS)

$(VENV)/.demo: pyproject.toml tests/constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c tests/constraints.txt -e . numpy
	touch $@

# The tests import few of these packages' modules, so pip need not compile them all.
$(VENV)/.dev: $(VENV)/.demo tests/requirements.txt
	$(BIN)/pip install -q --no-compile -c tests/constraints.txt -e '.[all]' -r tests/requirements.txt
	touch $@

$(VENV)/.test: $(VENV)/.dev tests/requirements-recipes.txt tests/requirements-nodeps.txt
	$(BIN)/pip install -q --no-compile -c tests/constraints.txt -r tests/requirements-recipes.txt
	$(BIN)/pip install -q --no-deps -r tests/requirements-nodeps.txt
	touch $@
