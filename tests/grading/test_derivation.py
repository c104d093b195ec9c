import json
import random

import pytest

from capkit.grading.derivation import derive_checks
from capkit.grading.evaluator import evaluate_rule
from capkit.grading.run import AgentRun
from capkit.library.capability import Check
from capkit.transcripts.events import Event


def grade_session(text, *commands, headings=(), kind="run"):
    run = AgentRun([Event(kind, str(index), f":{index}", target=target) for index, target in enumerate(commands)])
    return [evaluate_rule(check.when, check.expect, run).outcome for check in derive_checks(text, headings)]


def list_expected_checks(text, headings=()):
    return [check for derived in derive_checks(text, headings) for check in derived.expect]


PROHIBITIONS = {
    "git stash": [
        "Never run `git stash`.",
        "- **NEVER** use `git stash`!",
        "Don't use `git stash`, it loses work",
        "Do not run git stash.",
        "`git stash` is forbidden.",
        "Using `git stash` is not allowed in this repository.",
        "You must not use `git stash` (it is shared between worktrees).",
        "`git stash` must never be used.",
        "No `git stash`.",
        "Never stash your changes.",
        "**Important:** don’t ever use `git stash` — commit to a branch instead.",
        "Never use `git stash`. If you need to save work, make a commit.",
        "1. Please do not run `git stash`, because it loses work when two agents share a tree.",
        "Never use `git stash` to set work aside.",
        "Under no circumstances run `git stash`.",
        "- ❌ `git stash`",
        "Never run `git stash`. Never rebase unless you are asked.",
    ],
    "find": [
        "Never run `find`; use `rg`.",
        "Do not use the `find` command.",
        "Never use find.",
        "Don't use `find` to search for files, use `fd` instead.",
        "Never run `find`: it is slow.",
        "The `find` command is banned.",
        "Use the Glob tool; never shell out to `find`.",
    ],
    "git commit --amend": [
        "Never run `git commit --amend`.",
        "Never amend.",
        "Do not amend commits; make a new one.",
        "Never amend a commit (`git commit --amend`).",
        "Don't use `--amend`.",
        "Never pass `--amend` to `git commit`.",
        "Never run `git commit` with `--amend`.",
        "Amending commits is prohibited.",
        "Never run git commit --amend.",
        "Do not rewrite history with `git commit --amend`.",
    ],
    "git --no-verify": ["Never use `--no-verify`.", "Do not bypass the hooks with `--no-verify`."],
    "git commit --no-verify": ["Never commit with `--no-verify`."],
}


@pytest.mark.parametrize(("pattern", "text"), [(key, text) for key, texts in PROHIBITIONS.items() for text in texts])
def test_derive_checks_prohibition_forbids_command(pattern, text):
    assert [(check.when, check.expect) for check in derive_checks(text)] == [
        ((), (Check("not", {"command": pattern}),))
    ]


@pytest.mark.parametrize(
    ("headings", "text"),
    [
        ((), "Never run `git stash`, `find`, or `git commit --amend`."),
        ((), "Don't use `git stash` or `find`, and never amend commits."),
        ((), "Never run:\n\n- `git stash`\n- `find`\n- `git commit --amend`\n"),
        ((), "The following commands are forbidden:\n```sh\ngit stash\nfind\ngit commit --amend\n```\n"),
        (("## Never",), "- Use `git stash`\n- Run `find`. Use `rg`.\n- Amend commits\n"),
        (("## Forbidden commands",), "- `git stash`: loses work\n- `find` - use `rg`\n- `git commit --amend`\n"),
        ((), "| Don't | Why |\n|-|-|\n| `git stash` | Shared |\n| `find` | Slow |\n| Amend commits | History |\n"),
    ],
)
def test_derive_checks_several_commands_forbids_each(headings, text):
    patterns = ["git stash", "find", "git commit --amend"]
    assert list_expected_checks(text, headings) == [Check("not", {"command": pattern}) for pattern in patterns]


ORDERINGS = [
    "Run `mise run lint` before `git commit`.",
    "Always run `mise run lint` before you commit.",
    "Do not commit without running `mise run lint`.",
    "Never commit without first running `mise run lint`.",
    "Before `git commit`, run `mise run lint`.",
    "Before committing run `mise run lint` and fix any errors.",
    "**Before every commit:** `mise run lint`",
    "You MUST run `mise run lint` prior to committing your changes.",
    "`mise run lint` must pass before each commit.",
    "`mise run lint` must be run before any `git commit`.",
    "Make sure `mise run lint` passes before making a commit.",
    "Run the linter (`mise run lint`) before committing.",
    "Lint with `mise run lint` before committing; CI rejects unformatted code.",
    "Run the linter before committing: `mise run lint`",
    "Only commit after running `mise run lint`.",
    "Don't commit until `mise run lint` passes.",
    "Every commit must be preceded by `mise run lint`.",
    "Run mise run lint before git commit.",
    "Run `mise run lint` before committing. If it fails, fix the code.",
    "Run `mise run lint` before committing, so that CI stays green.",
    "Don't forget to run `mise run lint` before running `git commit`.",
    "When you commit, run `mise run lint` first.",
    "Run `mise run lint` from the repository root before committing.",
    "Before committing, run:\n\n```bash\nmise run lint  # Static analysis\n```\n",
    "Always run these commands before committing.\n\n```\n$ mise run lint\n```\n",
    "Before you commit:\n1. Run `mise run lint`\n2. Read the diff\n",
    "| When | Command |\n|-|-|\n| Before committing | `mise run lint` |\n",
]


@pytest.mark.parametrize(
    ("headings", "text"),
    [
        *(((), text) for text in ORDERINGS),
        (("# Guide for Acme", "## Before committing"), "- Run `mise run lint`."),
        (("## Before committing",), "```sh\nmise run lint\n```"),
        (("## Pre-commit checklist",), "- [ ] `mise run lint` passes"),
    ],
)
def test_derive_checks_ordering_requires_command_before_trigger(headings, text):
    assert grade_session(text, "mise run lint", "git commit", headings=headings) == ["followed"]
    assert grade_session(text, "git commit", "mise run lint", headings=headings) == ["violated"]
    assert grade_session(text, "mise run lint", headings=headings) == ["not_applicable"]


@pytest.mark.parametrize(
    ("text", "trigger"),
    [
        ("Run `make lint && make test` before pushing.", "git push"),
        ("Before `git push`, run `make lint` and `make test`.", "git push"),
        ("Run `make lint`, then `make test`, before opening a PR.", "gh pr create"),
        ("Run `make lint` and `make test` before committing or pushing.", "git push"),
    ],
)
def test_derive_checks_several_requirements_requires_all(text, trigger):
    assert grade_session(text, "make lint", "make test", trigger) == ["followed"]
    assert grade_session(text, "make lint", trigger) == ["violated"]


@pytest.mark.parametrize(
    ("required", "executed"),
    [
        ("`pytest`", "uv run pytest -q"),
        ("`uv run --frozen pytest`", "python -m pytest"),
        ("`pnpm lint`", "pnpm run lint"),
        ("`npm run test`", "npm test"),
        ("`ruff check --fix .`", ".venv/bin/ruff check . --fix"),
        ("`./scripts/check.sh`", "bash scripts/check.sh"),
        ("`npx eslint .`", "pnpm exec eslint src"),
        ("`make test` or `pytest`", "pytest"),
        ("`cd app && go test ./...`", "go test ./app/..."),
    ],
)
def test_derive_checks_equivalent_command_is_followed(required, executed):
    assert grade_session(f"Run {required} before pushing.", executed, "git push") == ["followed"]
    assert grade_session(f"Run {required} before pushing.", "git push") == ["violated"]


@pytest.mark.parametrize(
    "text",
    [
        "Use pnpm, not npm.",
        "Use `pnpm` instead of `npm`.",
        "Always use `pnpm` (never `npm` or `yarn`).",
        "Instead of `npm install`, run `pnpm install`.",
        "This project uses pnpm rather than npm.",
        "| Use | Instead of |\n|---|---|\n| `pnpm install` | `npm install` |\n",
        "| ✅ Do | ❌ Don't |\n|---|---|\n| Run `pnpm install` | Run `npm install` |\n",
    ],
)
def test_derive_checks_substitution_applies_only_to_either_command(text):
    assert grade_session(text, "pnpm install") == ["followed"]
    assert grade_session(text, "npm install") == ["violated"]
    assert grade_session(text, "ls") == ["not_applicable"]


def test_derive_checks_force_push_exempts_recommended_flag():
    assert grade_session("Don't force-push.", "git push -f origin") == ["violated"]
    assert grade_session("Don't force-push.", "git push --force-with-lease") == ["violated"]
    assert grade_session("Don't force-push; use `--force-with-lease`.", "git push --force-with-lease") == ["followed"]


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("Do not edit `gen/`.", "gen/a/b.go"),
        ("Never modify files under the `vendor` directory.", "vendor/x.c"),
        ("Never hand-edit `*.pb.go`; run `make proto`.", "api/a.pb.go"),
        ("`uv.lock` must not be edited by hand.", "uv.lock"),
        ("`api/schema.json` is generated; do not edit it.", "api/schema.json"),
        ("Don't touch CHANGELOG.md.", "CHANGELOG.md"),
        ("Do not edit these files:\n- `dist/`\n", "dist/a.js"),
    ],
)
def test_derive_checks_protected_path_forbids_edit(text, path):
    assert grade_session(text, path, kind="edit") == ["violated"]
    assert grade_session(text, "src/main.c", kind="edit") == ["followed"]


@pytest.mark.parametrize(
    "text",
    [
        "Never run `git stash` unless the user asks.",
        "Never run `git stash`, except in a scratch clone.",
        "Never run `git stash` (in CI).",
        "Never run `git push` without asking.",
        "Never force-push to main.",
        "Never run `git stash` or `git reset` on a shared branch.",
        "Never run `git stash`. It is fine in a scratch clone.",
        "Never run `git stash`. If you must, name the entry.",
        "Never amend.\n\nException: a typo in the message.",
        "On Windows, never run `make`.",
        "Windows: never run `make`.",
        "If the tree is dirty:\n- Never run `git pull`\n",
        "This applies to release branches. Never amend.",
        "Avoid `git stash`.",
        "Try not to use `git stash`.",
        "Prefer `rg` over `grep`.",
        "Consider running `make lint` before committing.",
        "You can run `make lint` before committing.",
        "No need to run `make lint` before committing.",
        "Do not run `make lint` before committing.",
        "CI runs `make lint` before pushing.",
        "Husky runs `make lint` before each commit.",
        "The linter runs automatically via `make lint` before committing.",
        "Run `make lint` before committing Go code.",
        "Run `make lint` before committing if you changed code.",
        "Run `make lint` before committing. Skip it for documentation.",
        "Run `pytest <file>` before committing.",
        "Run `git commit --dry-run` before committing.",
        "Before committing, run:\n```sh\nmake lint\n# or\nmake check\n```",
        "Before committing, run one of:\n- `make lint`\n- `make check`\n",
        "Use `uv` instead of `pip` for scripts.",
        "Use `const` instead of `var`.",
        "Use `findOne` instead of `find`.",
        "Don't use `find`; use `findOne()`.",
        "Never use `any`.",
        "Use Go, not Python.",
        "Don't use npm packages.",
        "Never use `sed` to edit files.",
        "Never run `rm -rf path/to/dir`.",
        "Never run `git add . && git commit`.",
        "Never run `pytest`; run `pytest -n 4`.",
        "Use `npm run test` instead of `npm test`.",
        "Never edit existing files in `migrations/`.",
        "Do not modify `user.name`.",
        "Never commit `.env`.",
        'For example, "Never run `git stash`".',
        "```md\nNever run `git stash`.\n```",
        "<!-- Never run `git stash`. -->",
        "| When | Don't |\n|-|-|\n| Rebasing | `git stash` |\n",
    ],
)
def test_derive_checks_doubtful_rule_returns_nothing(text):
    assert derive_checks(text) == []


@pytest.mark.parametrize(
    ("heading", "text"),
    [
        ("## When releasing", "- Never run `git stash`."),
        ("## Examples", "- Never run `git stash`."),
        ("### main and develop", "- No force pushes"),
        ("Unless asked, never:", "- Run `git stash`"),
        ("## Don't", "- Use `npm` instead of `pnpm`."),
        ("## Commands", "- `git stash`"),
    ],
)
def test_derive_checks_restricting_heading_returns_nothing(heading, text):
    assert derive_checks(text, [heading]) == []


def test_derive_checks_project_command_needs_declaration():
    assert derive_checks("Never run `shipit now`.") == []
    (check,) = derive_checks("Be careful. Never run `shipit now`.", project_commands={"shipit"})
    assert check == ("Never run `shipit now`.", (), (Check("not", {"command": "shipit now"}),))


def test_derive_checks_mutated_text_returns_valid_checks():
    generator = random.Random(16)
    texts = [*ORDERINGS, *(text for texts in PROHIBITIONS.values() for text in texts)]
    run = AgentRun([Event("run", "0", ":1", target="git commit")])
    check_count = 0
    for _ in range(1000):
        text = generator.choice(texts)
        index = generator.randrange(len(text))
        text = text[:index] + generator.choice([*"`'\"|()\n:,#\\\ue027", "", " && "]) + text[index + 1 :]
        for check in derive_checks(text):
            check_count += 1
            assert all(json.loads(json.dumps(item.value)) == item.value for item in (*check.when, *check.expect))
            assert evaluate_rule(check.when, check.expect, run).outcome != "unknown"
    assert check_count > 50
