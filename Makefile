# Each target makes its own environment in .venv, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt

# test-lowest has a second environment, with the oldest versions allowed and without torch.
LOWEST := .venv/lowest
INSTALL_LOWEST := $(LOWEST)/bin/python -m pip install --quiet --no-compile
QUICK_TESTS := \
	"tests/test_examples.py::test_a_pages_examples_run[README.md]" tests/test_install.py \
	tests/images tests/cases tests/decoding/test_volume.py tests/cache/test_cache.py \
	tests/loaders/test_stream.py tests/loaders/test_batches.py \
	tests/engines/test_geometry.py tests/release tests/training \
	--ignore tests/images/test_fuzz.py --ignore tests/images/test_tools.py

.PHONY: demo test test-lowest lint bench docs gallery setup setup-lowest

demo: .venv/.base
	$(BIN)/segloader demo

test: .venv/.full
	$(BIN)/pytest -n 2 --dist loadfile

test-lowest: $(LOWEST)/.full
	NUMBA_CACHE_DIR="$(CURDIR)/$(LOWEST)/numba" $(LOWEST)/bin/pytest $(QUICK_TESTS)

lint: .venv/.full
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.full
	$(BIN)/python profiling/benchmarks/compare_peers.py

docs: .venv/.full
	$(BIN)/mkdocs build --strict

gallery: .venv/.full
	$(BIN)/python docs/make_gallery.py

setup: .venv/.full

setup-lowest: $(LOWEST)/.libraries

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	touch $@

# nnU-Net brings torchvision, which no test needs. Beside a CPU build of torch it may not load, and
# then Lightning does not either.
.venv/.full: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e ".[torch,large,s3,onnx,nnunet,profiling,dev,bench,docs]"
	$(BIN)/python -c "import torchvision" 2>/dev/null || $(BIN)/python -m pip uninstall -qy torchvision
	touch $@ .venv/.base

# The libraries come first and alone, so that they can be installed beside `make setup`:
# two builds of segloader at once would write to the same files.
$(LOWEST)/.libraries: constraints-lowest.txt
	$(PYTHON) -m venv $(LOWEST)
	$(INSTALL_LOWEST) -r constraints-lowest.txt
	touch $@

$(LOWEST)/.full: pyproject.toml $(LOWEST)/.libraries
	$(INSTALL_LOWEST) -c constraints-lowest.txt -e ".[profiling]"
	touch $@
