PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# An installed package has its bytecode. A checkout under PYTHONDONTWRITEBYTECODE would compile at every start.
COMPILE := $(BIN)/python -m compileall -q ckptfs
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint check-install bench bench-preview bench-recipes bench-formats bench-growth bench-many bench-edits

demo: $(VENV)/.runtime
	@scripts/system-packages.sh fuse3
	@scripts/demo.sh

# Without the system packages, the tests that need them skip.
test: $(VENV)/.test
	-@scripts/system-packages.sh fuse3 libfuse2 rsync vim zsh fish rclone exfat-fuse exfatprogs xfsprogs locales
	@$(COMPILE)
	$(BIN)/pytest -n 2 --dist worksteal $(PYTEST_FLAGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-install: $(VENV)/.test
	@scripts/system-packages.sh fuse3
	scripts/check-install.sh

# BENCH_FLAGS are for the first of its three parts, and leave out the others.
bench: $(VENV)/.test
	@scripts/system-packages.sh fuse3
	@$(COMPILE)
	$(BIN)/python -m scripts.bench.speed $(if $(LIBFUSE),--libfuse $(LIBFUSE)) $(BENCH_FLAGS)
	$(if $(BENCH_FLAGS),,$(MAKE) -j1 bench-edits bench-many)

bench-preview: $(VENV)/.test
	@scripts/system-packages.sh fuse3
	@$(COMPILE)
	$(BIN)/python -m scripts.bench.preview $(BENCH_FLAGS)

bench-recipes: $(VENV)/.test
	@$(COMPILE)
	$(BIN)/python -m scripts.bench.recipes $(BENCH_FLAGS)

bench-edits: $(VENV)/.test
	-@scripts/system-packages.sh xfsprogs
	@$(COMPILE)
	$(BIN)/python -m scripts.bench.edits $(BENCH_FLAGS)

bench-formats: $(VENV)/.test
	@$(COMPILE)
	$(BIN)/python -m scripts.bench.formats $(BENCH_FLAGS)

bench-growth: $(VENV)/.test
	@scripts/system-packages.sh fuse3
	@$(COMPILE)
	$(BIN)/python -m scripts.bench.growth $(BENCH_FLAGS)

bench-many: $(VENV)/.test
	@scripts/system-packages.sh fuse3
	@$(COMPILE)
	$(BIN)/python -m scripts.bench.many $(BENCH_FLAGS)

$(VENV)/.created:
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/system-packages.sh python3-venv
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.runtime: pyproject.toml | $(VENV)/.created
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.test: pyproject.toml | $(VENV)/.created
	$(BIN)/pip install --quiet --editable '.[test]'
	@touch $@
