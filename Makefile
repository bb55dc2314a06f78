PYTHON ?= python3
BIN := .venv/bin
# Two workers of one thread each. For a processor without bfloat16, try: make test PYTEST_ARGS=--no-bfloat16
PARALLEL := --numprocesses auto --maxprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: demo test test-weights test-devices coverage docs peers oldest

demo: .venv/installed
	$(BIN)/vitscope explain

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL) -m "not real_weights" $(PYTEST_ARGS)

# These download pretrained models.
test-weights: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL) -m real_weights $(PYTEST_ARGS)

# These run on a stand-in for a GPU. With a real one, `make test` runs them there.
test-devices: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/devices --simulate-gpu $(PYTEST_ARGS)

coverage: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL) -m "not real_weights" --cov --cov-report term-missing:skip-covered $(PYTEST_ARGS)

# Builds the site into site/, and fails on a broken link.
docs: .venv/installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# SAELens holds transformers back, so the peers go in an environment that lies over .venv.
peers: .venv-peers/installed
	PEERS=1 .venv-peers/bin/python -m pytest tests/features/test_exchange.py -k "saelens or sparsify"

# The tests, on the lower bound of each dependency in pyproject.toml.
oldest: .venv-oldest/installed
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest $(PARALLEL) $(PYTEST_ARGS)

.venv-oldest/installed: pyproject.toml tests/lower_bounds.py
	$(PYTHON) -m venv .venv-oldest
	$(PYTHON) tests/lower_bounds.py > .venv-oldest/bounds.txt
	.venv-oldest/bin/python -m pip install --constraint .venv-oldest/bounds.txt --editable ".[dev]"
	touch $@

.venv-peers/installed: .venv/installed
	$(PYTHON) -m venv .venv-peers
	$(BIN)/python -c "import site; print(*site.getsitepackages(), '$(CURDIR)/src', sep='\n')" \
		> "$$(.venv-peers/bin/python -c 'import site; print(site.getsitepackages()[0])')/vitscope.pth"
	.venv-peers/bin/python -m pip install --no-warn-conflicts "eai-sparsify==1.3.3" "sae-lens==6.57.2"
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@
