# Each target sets up what it needs in .venv. Only Python 3.11+ and make must be there.
PYTHON ?= python3
LOWEST_PYTHON ?= $(PYTHON)
VENV ?= .venv
PEERS ?= .venv-peers
TORCH ?= torch==2.13.0
SERVE ?= --model ibm-granite/granite-4.0-350m

BIN := $(VENV)/bin
PIP := -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-heavy lint serve bench fuzz embedded engines lowest clean

demo: $(VENV)/.core
	$(BIN)/thinkroute route examples/*.jsonl
	@printf '\nTo see these token by token in a browser, run: $(BIN)/thinkroute inspect examples\n'

test: $(VENV)/.test
	$(BIN)/python -m pytest -m 'not heavy' --numprocesses auto --maxprocesses 8 --dist loadfile $(ARGS)

# One process, since the servers that these tests start keep the other cores busy.
test-heavy: $(VENV)/.test
	$(BIN)/python -m pytest -m heavy $(ARGS)

# mypy can't follow the mapping of our folders into one package, so it gets links.
lint: $(VENV)/.test embedded
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/src/thinkroute
	for name in schemas actors router; do ln -sfn ../../../$$name build/src/thinkroute/$$name; done
	ln -sf ../../../public/__init__.py build/src/thinkroute/__init__.py
	$(BIN)/mypy

serve: embedded
	$(BIN)/thinkroute serve $(SERVE)

bench: $(VENV)/.test $(PEERS)/.peers engines
	$(PEERS)/bin/python -m tests.bench.peers $(ARGS)
	$(BIN)/python -m tests.bench.parser
	$(BIN)/python -m tests.bench.router
	$(BIN)/python -m tests.bench.prompts
	$(BIN)/python -m tests.bench.steering
	$(BIN)/python -m tests.bench.server
	$(BIN)/python -m tests.bench.first_event
	$(BIN)/python -m tests.bench.plugins

fuzz: $(VENV)/.test
	$(BIN)/python $(PIP) atheris
	mkdir -p .cache/corpus
	$(BIN)/python -m tests.fuzz .cache/corpus -artifact_prefix=.cache/ -max_total_time=600 $(ARGS)

embedded: $(VENV)/.embedded

engines: .cache/engines/.done

# An environment with the lowest version of each dependency that we declare. CI gives it Python 3.11.0.
lowest: $(VENV)/.test
	$(BIN)/python $(PIP) uv
	$(BIN)/uv venv --quiet --clear --python $(LOWEST_PYTHON) .cache/lowest
	$(BIN)/uv pip install --quiet --python .cache/lowest --resolution lowest-direct --editable '.[server,redis,otel]'

clean:
	rm -rf $(VENV) $(PEERS) .cache build

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP) --editable '.[server]'
	touch $@

# The tests read trl's chat templates and never import it, so its own dependencies stay out.
$(VENV)/.test: $(VENV)/.core
	$(BIN)/python $(PIP) --editable '.[test]'
	$(BIN)/python $(PIP) --no-deps trl==1.20.0
	touch $@

$(VENV)/.embedded: $(VENV)/.core
	$(BIN)/python $(PIP) --editable '.[server,embedded]' $(TORCH)
	touch $@

$(PEERS)/.peers: tests/bench/peers-support.txt tests/bench/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python $(PIP) --editable . $(TORCH) --requirement tests/bench/peers-support.txt
	$(PEERS)/bin/python $(PIP) --no-deps --requirement tests/bench/peers.txt
	touch $@

.cache/engines/.done: tests/support/engines/setup.sh
	sh $< .cache/engines
	touch $@
