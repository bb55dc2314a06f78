PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test peers oldest

demo: .venv/installed
	$(BIN)/vitscope explain

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 2 --dist loadfile

# SAELens holds transformers back, so the peers go in an environment that lies over .venv.
peers: .venv-peers/installed
	PEERS=1 .venv-peers/bin/python -m pytest tests/features/test_exchange.py -k "saelens or sparsify"

# The tests, on the lower bound of each dependency in pyproject.toml.
oldest: .venv-oldest/installed
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest --numprocesses auto --maxprocesses 2 --dist loadfile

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
