PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Many tests wait for a job or a server, so it takes four workers to fill two cores.
PYTEST := $(BIN)/pytest --numprocesses 4 --dist worksteal --durations 20

.PHONY: demo test test-all test-new-slurm lint pytest templates docs constraints

# Each target installs what it needs, and no more.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(VENV)/.installed
	$(BIN)/prepkit run jobs/demo.toml --test
	$(BIN)/prepkit inspect demo_output
	$(BIN)/prepkit report demo_output --to demo_output/report.html

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

pytest: $(VENV)/.installed-dev
	$(PYTEST) $(PYTEST_ARGS)

test: $(VENV)/.installed-dev
	$(MAKE) --jobs 2 lint pytest

# Also the long variants of tests, and every row of the sample data.
test-all:
	PREPKIT_TEST_ALL=1 $(MAKE) test

# As root: every Slurm test on Slurm 24.11. With PREPKIT_TEST_ALL=1, their long variants too.
test-new-slurm: $(VENV)/.installed-dev
	tests/tools/trixie tests/tools/with-cluster $(PYTEST) -m slurm $(PYTEST_ARGS)

templates: $(VENV)/.installed
	for script in slurm_templates/*.sbatch; do \
	    PREPKIT_PROFILE=/dev/null $(BIN)/prepkit sbatch --template "$$(basename $$script .sbatch)" >$$script; \
	done

docs: $(VENV)/.installed
	$(BIN)/python tests/tools/options_page.py >docs/options.md

# Pin what the environment holds now.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' >constraints.txt
