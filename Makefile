PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python .venv --constraint constraints.txt
FOLDERS := cli environments sdk server training

# Each core runs whole test files, in a process whose torch keeps to one thread. JOBS=0 runs them all in one.
JOBS ?= auto
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile
QUICK := tests/release/test_goldens.py tests/release/test_turn_path.py tests/episodes/test_agents.py \
	tests/sdk/test_rollout.py tests/sdk/test_vllm_engine.py tests/sdk/test_files.py tests/parsers/test_formats.py \
	tests/tokens/test_tape.py tests/environments/test_contract.py tests/environments/test_tools.py \
	tests/apis/test_rules.py tests/server/test_gym_dialects.py tests/training/test_config.py

.PHONY: run setup test test-quick lint test-stack test-gpu gpu-wheels learn bench docs reference constraints

run: .venv/.local
	$(BIN)/python scripts/demo.py

setup: .venv/.dev

test: setup
	$(PYTEST) --maxprocesses 16 $(ARGS)

test-quick: setup
	$(PYTEST) --maxprocesses 4 $(QUICK) $(ARGS)

lint: setup build/typing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/typing && ../../$(BIN)/mypy --config-file ../../pyproject.toml
	cd build/typing && ../../$(BIN)/lint-imports --config ../../pyproject.toml

# Each process starts servers of its own, which take gigabytes.
test-stack: setup
	$(PYTEST) --maxprocesses 2 $(or $(ARGS),tests/stack)

# Without the development set, it runs on PYTHON's own torch, and on the wheels that `make gpu-wheels` fetched elsewhere.
DEVICE ?= cuda
DEVELOPING := $(wildcard .venv/.dev)
test-gpu: build/typing $(if $(DEVELOPING),,build/gpu-packages)
	DEVICE=$(DEVICE) $(if $(filter cpu,$(DEVICE)),CUDA_VISIBLE_DEVICES=) HF_HUB_OFFLINE=1 GLOO_SOCKET_IFNAME=lo \
	PYTHONPATH=build/typing:$(if $(DEVELOPING),,build/gpu-packages:). \
	$(if $(DEVELOPING),$(BIN)/python,$(PYTHON)) -P -m pytest --noconftest -o pythonpath= tests/gpu $(ARGS)

gpu-wheels: setup
	rm -rf build/gpu-wheels build/gpu-packages && mkdir -p build/gpu-wheels
	printf '%s\n' pytest aiohttp | $(BIN)/uv pip compile --quiet pyproject.toml - --extra train --extra images --excludes tests/gpu/left_out.txt \
		--constraint constraints.txt --python-version 3.12 --output-file build/gpu-wheels/list.txt
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --python-version 3.12 \
		--requirement build/gpu-wheels/list.txt --dest build/gpu-wheels

build/gpu-packages:
	@test -d build/gpu-wheels || { echo "Run make gpu-wheels where there is a network, and bring build/gpu-wheels."; false; }
	$(PYTHON) -m pip install --quiet --no-index --no-deps --target $@ build/gpu-wheels/*.whl

learn: .venv/.train
	$(BIN)/tokengym train examples/safe_tiny.yaml --out runs/safe-tiny-$$(date +%Y%m%d-%H%M%S) $(ARGS)

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

docs: .venv/.docs
	$(BIN)/mkdocs build

reference: setup
	$(BIN)/python scripts/reference.py

# Pins what is installed now. Upgrade a package in .venv, run this, and commit the result.
constraints: setup .venv/.docs
	$(BIN)/uv pip freeze --quiet --python .venv --exclude-editable --exclude pip | sed 's/+cpu$$//' > constraints.txt

# pip installs torch, because uv does not read the pip settings that point a machine at its own build.
.venv/.local: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or later is needed: make PYTHON=..." if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv torch
	$(INSTALL) --editable '.[local]'
	$(BIN)/python -m compileall -q tokengym $(FOLDERS)
	touch $@

.venv/.dev: .venv/.local
	$(INSTALL) --editable '.[dev,data,images,math,mcp,openenv,train,wandb,trl,redis,ray]'
	touch $@

.venv/.train: .venv/.local
	$(INSTALL) --editable '.[train]'
	touch $@

.venv/.docs: .venv/.local
	$(INSTALL) --editable '.[docs]'
	touch $@

# Static tools cannot follow setuptools' folder mapping, so they read the package through links.
build/typing: $(wildcard tokengym/*.py)
	mkdir -p $@/tokengym
	for path in $(FOLDERS) tokengym/*.py tokengym/serving tokengym/py.typed; do ln -sf ../../../$$path $@/tokengym/; done
	touch $@
