PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PACKAGES := cli client job protocol server sources transforms
# Python files are used where they lie. A change to one of these needs a new install.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find transforms -name '*.cpp' -o -name '*.h')

.PHONY: demo test lint

# DATA is a folder of images, one class a subfolder. Without it, images are generated.
demo: $(VENV)/.with-torch
	$(BIN)/feedline bench $(if $(DATA),"$(DATA)")

test: $(VENV)/.with-dev
	$(BIN)/pytest

# mypy needs the folders arranged as they are in the wheel.
lint: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@tree=$$(mktemp -d) && trap 'rm -rf "$$tree"' EXIT && mkdir "$$tree/feedline" \
	&& ln -s $(abspath $(wildcard api/feedline/*) $(PACKAGES)) "$$tree/feedline" && cd "$$tree" \
	&& $(abspath $(BIN))/mypy --strict --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache -p feedline

$(BIN)/pip:
	scripts/system-packages.sh $(PYTHON)
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
