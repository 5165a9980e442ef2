# onnxruntime, Ray and GDCM, which the tests need, have no build for a later Python yet.
VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
# Two files at a time, since many tests wait on sockets. Idle OpenMP threads must not spin meanwhile.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-slow lint proto wheels

demo: .venv/installed
	$(BIN)/fedrad demo

test: .venv/installed
	$(PYTEST)

# Flower's own engines, the browser, a short run of faults, and the longer studies.
# In the files' order, the longest one starts early.
test-slow: .venv/installed
	$(PYTEST) --no-loadscope-reorder -m slow

# For building the image with no package index. Run it on the image's platform and Python.
wheels: .venv/installed
	rm -f deploy/wheels/*.whl
	$(BIN)/pip wheel --quiet --constraint constraints.txt --wheel-dir deploy/wheels . hatchling
	rm deploy/wheels/fedrad-*.whl

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: .venv/installed
	$(BIN)/python -m grpc_tools.protoc -Icommon --python_out=common --pyi_out=common \
		--grpc_python_out=common common/fedrad_common/transport/federation.proto

.venv/installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
