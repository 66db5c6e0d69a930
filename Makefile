PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
MXNET_VENV := .venv-mxnet
PEERS_VENV := .venv-peers
SANITIZED := build/sanitized
# More processes than the two cores that it is sized for, as many tests wait for time-outs.
IN_PARALLEL := --numprocesses 3 --dist loadfile --no-loadscope-reorder
# The tests that `make check` runs. They reach every layer, and none of them waits for a time-out.
QUICK_TESTS := tests/test_layout.py tests/protocol tests/job tests/compiler tests/compat/compose_hooks \
	tests/client/parity/test_parity_constructor.py tests/client/parity/test_parity_fetching.py \
	tests/client/resume/test_checkpoint_format.py tests/client/resume/test_replay_checks.py \
	tests/server/test_scheduler.py tests/server/test_simulation.py tests/serialise/test_py_modules.py \
	tests/sources/test_image_folder.py tests/sources/test_image_lists.py tests/sources/test_recordio.py \
	tests/sources/test_tar_shards.py tests/transforms/decode tests/transforms/test_against_torchvision.py \
	tests/transforms/test_kernel_table.py tests/transforms/test_steps.py tests/gpu/test_planning.py \
	tests/sources/tables/test_table_formats.py tests/sources/text/test_tokens.py \
	tests/sources/video/test_video_frames.py tests/sources/audio/test_audio_decoding.py \
	tests/samplers/test_mix.py tests/samplers/test_bucket_sampler.py \
	tests/docs/test_manual_links.py tests/docs/test_manual_reference.py
PACKAGES := cli client compat compiler gpu job protocol samplers serialise server sources state streams system transforms
# Python files are used where they lie. A change to one of these needs a new install.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find transforms -name '*.cpp' -o -name '*.h')

# Idle OpenMP threads would spin, and take the cores from the tests beside them.
check test test-main test-sanitized test-gluon: export OMP_WAIT_POLICY := passive

# MXNet's wheel for ARM needs a library that does not come with it, and NumPy 1 has none for Python 3.13.
MXNET_HAS_WHEELS = $(shell $(PYTHON) -c 'import platform, sys; \
	print(platform.machine() == "x86_64" and sys.version_info < (3, 13))')

.PHONY: demo compare check test test-main test-sanitized test-gluon gpu gpu-bundle check-deploy lint

# DATA is a folder of images, one class a subfolder. Without it, images are generated.
demo: $(VENV)/.with-torch
	$(BIN)/feedline bench $(if $(DATA),"$(DATA)")

# Races every other loader on DATA, in an environment of their own. FLAGS go to the command.
compare: $(PEERS_VENV)/.with-peers $(if $(filter True,$(MXNET_HAS_WHEELS)),$(MXNET_VENV)/.with-dev)
	$(PEERS_VENV)/bin/python benchmarks/compare.py $(if $(DATA),"$(DATA)") $(FLAGS)

check: lint
	$(BIN)/pytest --quiet $(IN_PARALLEL) $(QUICK_TESTS)

test: $(VENV)/.with-dev
	$(MAKE) --jobs 2 test-main test-sanitized test-gluon

test-main: $(VENV)/.with-dev
	scripts/system-packages.sh $(PYTHON) tests
	$(BIN)/pytest $(IN_PARALLEL)

# The tests of random draws and of the reference back end are left out: they are slow there, and not native.
ifeq ($(shell uname),Linux)
test-sanitized: $(VENV)/.with-dev $(SANITIZED)/.built
	$(BIN)/python scripts/sanitized_pytest.py $(SANITIZED) -k 'not draws and not reference-' tests/transforms tests/compiler
else
test-sanitized:
	@echo "Skipping the sanitized tests: they preload GCC's runtime, on Linux."
endif

ifeq ($(MXNET_HAS_WHEELS),True)
test-gluon: $(MXNET_VENV)/.with-dev
	$(MXNET_VENV)/bin/pytest tests/compat/gluon
else
test-gluon:
	@echo "Skipping tests/compat/gluon: MXNet 1.9.1 has wheels that work only on x86-64, with Python 3.12 or older."
endif

# Installs nothing, so it needs no network: it uses the environment that `make test` made, or BIN's.
gpu:
	$(BIN)/python -m pytest -m gpu -rs tests/gpu
	$(BIN)/python benchmarks/gpu.py $(if $(DATA),"$(DATA)")

# Makes dist/gpu-bundle, which tests this tree on a GPU node with no network. It takes along DATA's photographs.
gpu-bundle: | $(BIN)/pip
	$(BIN)/python scripts/build_gpu_bundle.py "$(or $(DATA),$(error name the photographs: make gpu-bundle DATA=FOLDER))"

# Needs root, and the programs that docs/cluster.md lists.
check-deploy: $(VENV)/.with-dev
	$(BIN)/pytest -rs deploy/checks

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
	scripts/system-packages.sh $(PYTHON)
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

$(SANITIZED)/.built: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(SANITIZED) \
	--config-settings 'build-dir=build/sanitized-{wheel_tag}' --config-settings cmake.build-type=Debug \
	--config-settings 'cmake.define.CMAKE_CXX_FLAGS_DEBUG=-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all' .
	touch $@

$(MXNET_VENV)/bin/pip:
	scripts/system-packages.sh $(PYTHON) mxnet
	$(PYTHON) -m venv $(MXNET_VENV)

$(MXNET_VENV)/.with-dev: $(BUILD_INPUTS) | $(MXNET_VENV)/bin/pip
	$(MXNET_VENV)/bin/pip install --quiet --config-settings 'build-dir=build/mxnet-{wheel_tag}' --editable '.[dev-mxnet]'
	touch $@

$(PEERS_VENV)/bin/pip:
	scripts/system-packages.sh $(PYTHON) tests
	$(PYTHON) -m venv $(PEERS_VENV)

$(PEERS_VENV)/.with-peers: $(BUILD_INPUTS) benchmarks/peers/requirements.txt | $(PEERS_VENV)/bin/pip
	$(PEERS_VENV)/bin/pip install --quiet --config-settings 'build-dir=build/peers-{wheel_tag}' \
	--editable '.[torch]' --requirement benchmarks/peers/requirements.txt
	touch $@
