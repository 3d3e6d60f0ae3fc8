# Every target sets up what it needs in a virtual environment. `make help` lists them.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: help install demo test coverage lint smoke batch figures benchmarks configs sample-data

help:
	@sed -n 's/^## //p' Makefile

## make install      set up .venv with the dtmrecon command, for every file format
install: $(VENV)/.installed

## make demo         reconstruct the sample part from its noisy scan, into out/
demo: install
	@mkdir -p out
	$(BIN)/dtmrecon reconstruct sample_data/part_outliers.ply -o out/part.mesh.ply --preview out/part.png
	$(BIN)/dtmrecon compare out/part.mesh.ply sample_data/part.ply

## make test         run the tests
test: $(VENV)/.with-test
	$(BIN)/python -m pytest $(PYTEST_ARGS)

## make coverage     run the tests, and report line coverage in the terminal and in out/coverage/
coverage: $(VENV)/.with-test
	$(BIN)/python -m pytest --cov --cov-report=term --cov-report=html:out/coverage $(PYTEST_ARGS)

## make lint         check style, types and the import layers
lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

## make smoke        run the commands on the sample meshes and check the results
smoke: install
	$(BIN)/python scripts/smoke.py

# Make cannot hold a file name with a space, so the command tracks the files, and is given -j.
# A bare -j asks for as many jobs as there are cores, and the command takes no more than that.
JOBS = $(foreach flag,$(filter -j%,$(MFLAGS)),--jobs $(or $(flag:-j%=%),9999))
## make batch IN=directory OUT=directory [CONFIG=file] [FORMAT=ply] [PREVIEWS=1] [-j N]
##                   reconstruct every cloud that is new or has changed
batch: install
	@$(BIN)/dtmrecon batch --output="$$OUT" $${CONFIG:+"--config=$$CONFIG"} $(JOBS) \
		--format="$${FORMAT:-ply}" $(if $(filter-out 0 no false off,$(PREVIEWS)),--previews) -- "$$IN"

## make figures      redraw the paper's figures and the other images in docs/images/
figures: $(VENV)/.with-test
	$(BIN)/python scripts/figures.py

## make benchmarks   time dtmrecon beside its peers; it takes about 90 minutes and 16 GB
benchmarks: $(VENV)/.with-bench
	for name in field poisson commands accuracy ablation scans surveys tiles analysis outliers confidence files mesh_distances simplify terrain everything large; do \
		$(BIN)/python benchmarks/$$name.py || exit; \
	done

## make configs      rewrite the stage files in configs/ from the defaults in the code
configs: install
	for stage in load outliers field surface export; do \
		$(BIN)/dtmrecon config $$stage > configs/$$stage.yaml || exit; \
	done

## make sample-data  generate sample_data/ again
sample-data: install
	$(BIN)/python sample_data/generate.py

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) --editable ".[e57,geotiff]"
	@touch $@

# One after the other, so that `make -j` never runs two installers at once.
$(VENV)/.with-test: $(VENV)/.installed
$(VENV)/.with-lint: $(VENV)/.with-test
$(VENV)/.with-bench: $(VENV)/.with-test
$(VENV)/.with-test $(VENV)/.with-lint $(VENV)/.with-bench: $(VENV)/.with-%:
	$(PIP) --editable ".[$*]"
	@touch $@
