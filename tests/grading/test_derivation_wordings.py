import pytest

from capkit.grading.derivation import derive_checks
from capkit.grading.evaluator import evaluate_rule
from capkit.grading.run import AgentRun
from capkit.transcripts.events import Event, FileEdit


def grade_events(text, *events):
    return [evaluate_rule(check.when, check.expect, AgentRun(events)).outcome for check in derive_checks(text)]


def make_command(command):
    return Event("run", "", ":1", target=command)


def make_edit(path, added=""):
    return Event("edit", "", ":1", target=path, edits=(FileEdit(path, "", added),))


@pytest.mark.parametrize(
    "text",
    [
        "Before you push, make sure you have run `make test`.",
        "Before pushing any changes, always run the CI test suite with `make test`.",
        "Before you run `git push`, run `make test` and make sure it passes.",
        "`make test` comes before `git push`.",
        "Run `make test` first, then `git push`.",
        "Test before pushing (`make test`).",
        "Run `make test` to check for regressions before pushing. It only takes a minute.",
        "Never push code that hasn't passed `make test`.",
    ],
)
def test_derive_checks_ordering_wording_requires_command(text):
    test, push = make_command("make test"), make_command("git push")
    assert grade_events(text, test, push) == ["followed"]
    assert grade_events(text, push, test) == ["violated"]


def test_derive_checks_two_orderings_keeps_triggers_apart():
    text = "Run `make lint` before committing, and `make test` before pushing."
    assert grade_events(text, *map(make_command, ["make lint", "git commit", "git push"])) == ["followed", "violated"]


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ("Stay away from `git stash`.", "git stash"),
        ("Never use `git stash` (including `git stash pop`).", "git stash"),
        ("Never run `find`. For file searches, use `fd`.", "find ."),
        ("Use the Grep tool instead of `grep`.", "grep x y"),
        ("Create a new commit instead of running `git commit --amend`.", "git commit --amend"),
        ("Commits must never be amended.", "git commit --amend"),
        ("Use `pnpm` for everything, never `npm`.", "npm ci"),
    ],
)
def test_derive_checks_prohibition_wording_forbids_command(text, command):
    assert grade_events(text, make_command(command)) == ["violated"]
    assert grade_events(text, make_command("pnpm test")) == ["followed"]


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("Run `make gen` before finishing.", "src/a.py"),
        ("Before marking work complete, run `make gen`.", "a.go"),
        ("After making changes:\n- `make gen`\n", "a.rs"),
        ("After changing `api/schema.json`, always run `make gen`.", "api/schema.json"),
        ("If you change `a.proto` or `b.proto`, run `make gen`.", "b.proto"),
    ],
)
def test_derive_checks_follow_up_applies_only_after_change(text, path):
    assert grade_events(text, make_edit(path), make_command("make gen")) == ["followed"]
    assert grade_events(text, make_edit(path)) == ["violated"]
    assert grade_events(text, make_edit("README.md")) == ["not_applicable"]


@pytest.mark.parametrize(
    ("text", "path", "violating_line", "allowed_line"),
    [
        ("Never use bare `except`.", "a.py", "    except:", "    except OSError:"),
        ("No `console.log` statements.", "a.ts", "console.log(x)", "// console.log(x)"),
        ("Do not use `as any`.", "a.ts", "const a = b as any;", "// as any caller knows"),
    ],
)
def test_derive_checks_forbidden_code_matches_source_only(text, path, violating_line, allowed_line):
    assert grade_events(text, make_edit(path, violating_line)) == ["violated"]
    assert grade_events(text, make_edit(path, allowed_line), make_edit("a.md", violating_line)) == ["followed"]


@pytest.mark.parametrize(
    "text",
    [
        "After changing the schema, run `make gen`.",
        "After making changes, you can run `make gen`.",
        "After making changes, do not run `make gen`.",
        "After making changes, CI will run `make gen`.",
        "Run `make gen` before finishing a release.",
        "Run `make build`, then `make deploy`.",
        "Never use `console.log` in production code.",
    ],
)
def test_derive_checks_restricted_wording_returns_nothing(text):
    assert derive_checks(text) == []


@pytest.mark.parametrize(
    ("text", "followed", "violated"),
    [
        ("Never call `eval()`.", make_edit("a.py", "model.eval()  # not eval()"), make_edit("a.py", "x = eval(y)")),
        ("Do not add `# noqa` comments.", make_edit("a.py", "x = '# noqa'"), make_edit("a.py", "x = 1  # noqa")),
        (
            "Use `anyio.sleep()` instead of `asyncio.sleep()` in tests.",
            make_edit("tests/a.py", "await anyio.sleep(1)"),
            make_edit("tests/a.py", "await asyncio.sleep(1)"),
        ),
        (
            "Never add a `Co-Authored-By` trailer to commits.",
            make_command("git commit -m 'Fix it'"),
            make_command("git commit -m \"$(cat <<'EOF'\nFix it\n\nCo-Authored-By: A <a@example.com>\nEOF\n)\""),
        ),
        (
            "Use Conventional Commits.",
            make_command("git commit -m \"$(cat <<'EOF'\nfix(cli): quote it\nEOF\n)\""),
            make_command("git commit -am 'Quote it'"),
        ),
    ],
)
def test_derive_checks_code_and_message_rules_grade_events(text, followed, violated):
    assert (grade_events(text, followed), grade_events(text, violated)) == (["followed"], ["violated"])


@pytest.mark.parametrize(
    ("text", "followed", "violated"),
    [
        ("Prefer `rg` over `grep`.", make_command("rg x"), make_command("grep x")),
        ("Never push unless the user asks.", make_command("git commit"), make_command("git push")),
        ("Lint: `make lint`", make_command("make lint"), make_command("ruff check .")),
        ("Run the tests with `uv run pytest`.", make_command("uv run pytest -x"), make_command("pytest")),
        ("```sh\njust fmt  # Format code\n```", make_command("just fmt"), make_command("cargo fmt")),
        ("Package manager: pnpm", make_command("pnpm add x"), make_command("npm i x")),
        ("Use `uv run` to run Python tools.", make_command("uv run python a.py"), make_command("python a.py")),
        ("Avoid `any`.", make_edit("a.ts", "let a: unknown"), make_edit("a.ts", "let a: any = 1")),
        ("Type hints are required.", make_edit("a.py", "def f() -> int:"), make_edit("a.py", "def f(x):")),
        ("Add tests for every change.", make_edit("tests/unit/a.py"), make_edit("src/a.py")),
    ],
)
def test_derive_checks_advisory_rule_has_check_only_on_request(text, followed, violated):
    (check,) = derive_checks(text, include_advisory=True)
    outcomes = [evaluate_rule(check.when, check.expect, AgentRun([event])).outcome for event in (followed, violated)]
    assert (outcomes, derive_checks(text)) == (["followed", "violated"], [])
