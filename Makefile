PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: lint

# mypy needs the folders arranged as they are in the wheel.
lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@tree=$$(mktemp -d) && trap 'rm -rf "$$tree"' EXIT && mkdir "$$tree/feedline" \
	&& ln -s $(abspath $(wildcard api/feedline/*) cli client job protocol server sources transforms) "$$tree/feedline" \
	&& cd "$$tree" && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache -p feedline
