VENV ?= .venv
BIN = $(VENV)/bin
PARALLEL_PYTEST = $(BIN)/pytest -q -n auto --dist worksteal

# Without the bytecode cache, every subprocess of a test recompiles shim.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := help
.PHONY: help demo test test-unit test-slow coverage compat samples live lint format bench

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: $(VENV)/installed ## Run the demo against a scripted backend, without an API key
	$(BIN)/shim demo

test: $(VENV)/installed ## Run the test suite, except the tests marked `slow`
	$(PARALLEL_PYTEST)

test-unit: $(VENV)/installed ## Run only the tests marked `unit`
	$(BIN)/pytest -q -m unit

test-slow: $(VENV)/installed ## Run only the tests marked `slow`
	$(PARALLEL_PYTEST) -m slow

coverage: $(VENV)/installed ## Run the tests of `make test` and print line and branch coverage
	$(PARALLEL_PYTEST) --cov --cov-report=term

compat: $(VENV)/installed ## Test third-party frameworks, Node.js clients and the console in Chromium
	$(PARALLEL_PYTEST) compat

samples: $(VENV)/installed ## Run the samples of azure-ai-agents
	$(BIN)/python -m compat.foundry_samples

# Ignores environment variables, so that LIVE_BACKEND_KEY is never sent to an unrelated exported URL.
get_command_line_variable = $(if $(filter command line,$(origin $1)),$($1))

live: export LIVE_BACKEND_URL := $(or $(call get_command_line_variable,URL),$(LIVE_BACKEND_URL))
live: export LIVE_MODEL := $(or $(call get_command_line_variable,MODEL),$(LIVE_MODEL))
live: $(VENV)/installed ## Run the conformance suite against a server: make live URL=... MODEL=...
	$(BIN)/pytest -q --tb=no -rN live

lint: $(VENV)/installed ## Check style, formatting, types and import contracts
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/typing
	$(BIN)/lint-imports --no-cache

format: $(VENV)/installed ## Apply ruff's automatic fixes and format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/installed ## Run the benchmarks
	benchmarks/run $(BIN)/uv

$(VENV)/installed: pyproject.toml .python-version
	python=$$(.ci/python) && "$$python" -m venv --clear $(VENV)
	$(BIN)/pip install -q uv
	$(BIN)/uv pip install -q --compile-bytecode --python $(BIN)/python -e . \
		--group test --group compat --group lint azure-ai-agents==1.2.0b6
	touch $@
