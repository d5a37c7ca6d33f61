PYTHON ?= python3
GAME ?= Breakout
BIN := .venv/bin

.PHONY: cartpole breakout atari test quick lint docs resolve

cartpole: .venv/.plain
	$(BIN)/ppo-mx train cartpole $(FLAGS)

breakout: .venv/.mpi
	$(BIN)/ppo-mx train breakout $(FLAGS)

atari: .venv/.mpi
	$(BIN)/ppo-mx train atari-fast --env '$(GAME)' $(FLAGS)

test: .venv/.dev
	$(BIN)/python -m compileall -q ppo_mx atari experiments tests/support
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 $(FLAGS)

quick: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m 'not slow' $(FLAGS)

docs: .venv/.dev
	$(BIN)/mkdocs build

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

resolve: .venv/.dev
	for version in 3.10 3.11 3.12; do \
		$(BIN)/uv pip compile --quiet setup.py --extra dev --python-version $$version --python $(BIN)/python >/dev/null || exit 1; \
	done

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; (3, 10) <= sys.version_info < (3, 13) or sys.exit("ppo_mx needs Python 3.10 to 3.12, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.plain: setup.py | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.mpi .venv/.dev: .venv/.%: setup.py | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
