# Each target makes its own environment in .venv, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt

.PHONY: demo test lint bench docs setup

demo: .venv/.base
	$(BIN)/segloader demo

test: .venv/.full
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.full
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.full
	$(BIN)/python profiling/compare_peers.py

docs: .venv/.full
	$(BIN)/python docs/make_reference.py
	$(BIN)/python docs/make_gallery.py

setup: .venv/.full

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	touch $@

.venv/.full: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e ".[torch,profiling,dev,bench]"
	touch $@ .venv/.base
