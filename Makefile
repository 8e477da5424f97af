VENV ?= .venv
PYTHON ?= python3
BIN = $(VENV)/bin
# The stamp file name includes a checksum of the base interpreter, so changing Python rebuilds VENV.
STAMP := $(VENV)/installed-$(shell $(PYTHON) -c 'import os, sys, zlib; print(zlib.crc32((os.path.realpath(sys.base_prefix) + sys.version).encode()))')
# The tests run thousands of short Spark jobs, which the C2 JIT compiler slows down. With C1 only,
# the code cache defaults to 48 MB, which one long session fills. The serial collector has no
# background threads to compete with the Python workers.
TEST_ENV = JAVA_TOOL_OPTIONS="-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m -XX:+UseSerialGC"

.PHONY: help install demo test test-slow lint dist peers bench accuracy

help:  ## list these targets
	@grep -E '^[a-z0-9-]+:.*##' Makefile | sed -E 's/:.*## /\t/' | expand -t 15

install: $(STAMP)  ## create the virtual environment

$(STAMP): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("sparkrec needs Python 3.15 or later, and $(PYTHON) is %d.%d. Install it, then run: make PYTHON=python3.15" % sys.version_info[:2])'
	$(PYTHON) -m venv $(if $(wildcard $@),,$(if $(wildcard $(VENV)/pyvenv.cfg),--clear)) $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --only-binary :all: --no-binary pyspark --editable ".[dev]"
	touch $@

demo: install  ## run the workflow on a generated shop, or on RATINGS=file [TITLES=file]
	$(BIN)/python -m examples.demo $(if $(RATINGS),--ratings "$(RATINGS)") $(if $(TITLES),--titles "$(TITLES)")

test: install  ## run the tests; SPARKREC_DATA enables those on real datasets
	$(TEST_ENV) $(BIN)/pytest $(TESTS)

test-slow: install  ## run the long tests: killed jobs, installs from the wheel and from git, and more
	$(TEST_ENV) $(BIN)/pytest -m slow

lint: install  ## run ruff on all files and mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

dist: install  ## build the wheel, and the zip for --py-files
	rm -rf build dist
	$(BIN)/python -m build --wheel
	cp dist/sparkrec-*.whl dist/sparkrec.zip

peers: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[peers]"

bench: peers  ## time sparkrec against ALS, on all inputs or on INPUTS=ml-1m; needs SPARKREC_DATA
	$(BIN)/python -m benchmarks.speed $(INPUTS)

accuracy: peers  ## compare accuracy with the peers, on all tasks or on TASKS=next; needs SPARKREC_DATA
	$(BIN)/python -m benchmarks.accuracy $(TASKS)
