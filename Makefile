PYTHON ?= python3
BIN := .venv/bin
FOLDERS := cli environments sdk server training

.PHONY: setup test lint

setup:

test: setup
	$(BIN)/pytest

# Static tools cannot follow setuptools' folder mapping, so they read the package through links.
build/typing:
	mkdir -p $@/tokengym
	for path in $(FOLDERS) tokengym/*.py tokengym/py.typed; do ln -sf ../../../$$path $@/tokengym/; done

lint: setup build/typing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/typing && ../../$(BIN)/mypy --config-file ../../pyproject.toml
	cd build/typing && ../../$(BIN)/lint-imports --config ../../pyproject.toml
