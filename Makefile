PYTHON ?= python3
BIN := .venv/bin
# The tests start capkit hundreds of times, and each start would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench demo docs test tools lint

demo: .venv/local
	$(BIN)/capkit demo

test: .venv/dev tools
	$(BIN)/pytest -q -rfEs -n auto --dist worksteal $(PYTEST_OPTIONS)

docs: .venv/dev
	$(BIN)/python -m tests.support.command_reference

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/capkit check

# CORPUS is a folder of real skills and transcripts. docs/speed.md says what it holds.
bench: .venv/dev
	$(BIN)/python -m benchmarks "$(or $(CORPUS),$(error name the corpus: make bench CORPUS=FOLDER))"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/local: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[local]'
	touch $@

# With `make -j demo test`, the two installs take turns.
.venv/dev: pyproject.toml | $(BIN)/pip $(if $(filter demo,$(MAKECMDGOALS)),.venv/local)
	$(BIN)/pip install --quiet --editable '.[local,mcp,dask,dev]'
	touch $@ .venv/local

# Real programs for the tests. Where one cannot be installed, make goes on and its tests are skipped.
# .ci/run clears this recipe prefix, so that a failed install stops it.
IGNORE_TOOL_ERRORS := -
AGENTS := @anthropic-ai/claude-code@2.1.361 @openai/codex@0.182.0 @google/gemini-cli@0.72.0 husky@9.1.7 lefthook@2.3.3
LLAMA := llama.cpp=9222=cpu*

tools: .tools/actionlint/installed .tools/agents/installed .tools/prettier/installed .tools/llama/installed

.tools/agents/installed: Makefile
	$(IGNORE_TOOL_ERRORS)npm install --silent --ignore-scripts --no-audit --no-fund --prefix $(@D) $(AGENTS) \
		&& node $(@D)/node_modules/@anthropic-ai/claude-code/install.cjs && touch $@

.tools/prettier/installed: Makefile
	$(IGNORE_TOOL_ERRORS)npm install --silent --ignore-scripts --no-audit --no-fund --prefix $(@D) prettier@3.10.3 && touch $@

.tools/llama/installed: Makefile
	$(IGNORE_TOOL_ERRORS)micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge '$(LLAMA)' && touch $@

.tools/actionlint/installed: Makefile
	$(IGNORE_TOOL_ERRORS)micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge actionlint=1.7.12 shellcheck && touch $@
