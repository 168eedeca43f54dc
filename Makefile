# Each target sets up its own environment in .venv. Only Python 3.11 or later, make and a C compiler
# (for pycortex, which the tests use) are needed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO ?= demo-output
BENCHMARKS ?= whole_study interfaces ridge slow_paths motion_energy flatmap flatten report scale \
	scale_nonlinear hundred_workers budget null_sweep statistics_errors \
	statistics_speed glm_speed spiking_network \
	kernel_ridge kernel_real complex_cell volterra_neurons v4_cell v4_pool spike_detection decoding_real live \
	reconstruction prior_search stories semantic_space hierarchical cka network_features

.PHONY: demo test test-browser test-gpu test-install docs lint benchmark

demo: $(VENV)/.core
	$(BIN)/calcarine demo --out $(DEMO) --overwrite

test: lint $(VENV)/.wordnet
	$(BIN)/pytest

# Needs Chromium on PATH.
test-browser: $(VENV)/.test
	$(BIN)/pytest -m browser tests/browser

# A wheel of the last commit, with no extras, used from another folder.
test-install:
	@set -e; dir=$$(mktemp -d); trap 'rm -rf "$$dir"' EXIT; export CALCARINE_CACHE="$$dir/cache"; \
	git archive --prefix=source/ HEAD | tar -x -C "$$dir"; mkdir "$$dir/use"; cd "$$dir/use"; \
	$(PYTHON) -m venv ../venv; \
	../venv/bin/pip wheel --quiet --no-deps --wheel-dir .. ../source; \
	../venv/bin/pip install --quiet ../calcarine-*.whl; \
	../venv/bin/python ../source/tests/without_extras.py; \
	../venv/bin/calcarine demo --quick --out demo; \
	test -s demo/fit/report.html; \
	../venv/bin/python -c 'from calcarine.datasets import REGISTRY; assert REGISTRY.is_file()'

docs: $(VENV)/.test
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs

# Install CuPy first: .venv/bin/pip install '.[cuda12]', or '.[cuda13]'
test-gpu: $(VENV)/.test
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/pytest -m gpu

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.wordnet
	@failed=0; for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || failed=1; done; exit $$failed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@

# WordNet 3.0, unless it is at hand: Debian's package, unpacked into the environment without root.
APT = apt-get -qq -o Dir::State::Lists=$$PWD/lists -o Dir::Cache=$$PWD -o Debug::NoLocking=1 \
	-o APT::Sandbox::User=$$(id -un)
$(VENV)/.wordnet: | $(VENV)/.test
	$(BIN)/python -c 'from encoding.features.wordnet import open_wordnet; open_wordnet()' 2>/dev/null || ( \
		mkdir -p $(VENV)/apt/lists/partial $(VENV)/share && cd $(VENV)/apt && \
		$(APT) update && $(APT) download wordnet-base && dpkg-deb -x wordnet-base_*.deb . && \
		mv usr/share/wordnet ../share/ && cd .. && rm -r apt ) || \
		{ echo "The tests need WordNet 3.0: see docs/categories.md"; exit 1; }
	touch $@
