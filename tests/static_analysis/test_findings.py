import pytest

from capkit.scan.rules import AgentFiles, list_rules
from capkit.scan.scanner import find_static_problems


@pytest.fixture
def find_problems(git_repository):
    """Return a function that commits `files` and returns the static findings."""

    def commit_and_analyze(files):
        for path, text in files.items():
            git_repository.write(path, text)
        git_repository.commit()
        snapshot = git_repository.snapshot()
        agent_files = AgentFiles(snapshot.tree)
        return find_static_problems(snapshot, list_rules(snapshot, agent_files)[0], agent_files)

    return commit_and_analyze


def list_locations(findings):
    return [(finding.rule, finding.path, finding.line) for finding in findings]


@pytest.mark.parametrize("mention", ["`RELEASE.md`", "RELEASE.md", "[the guide](RELEASE.md#steps)"])
@pytest.mark.parametrize("new_path", ["docs/releasing.md", "docs/RELEASE.md"])
def test_dead_reference_renamed_twice_names_current_path(git_repository, find_problems, mention, new_path):
    assert not find_problems({"RELEASE.md": "Tag it.\n", "docs/a.md": "", "AGENTS.md": f"# A\n\nFollow {mention}.\n"})
    git_repository.run_git("mv", "RELEASE.md", "RELEASING.md")
    git_repository.commit()
    git_repository.run_git("mv", "RELEASING.md", new_path)

    (finding,) = find_problems({})

    assert (finding.rule, finding.line, finding.fix) == ("dead-reference", 3, f"replace it with {new_path}")


def test_dead_reference_removed_directories_reports_rename_or_deletion(git_repository, find_problems):
    rules = "- Helpers go in `lib/util`.\n- Never edit `gen/`.\n- `gen/` was removed.\n"
    find_problems({"lib/util/a.py": "a = 1\n", "gen/b.py": "b = 2\n", "AGENTS.md": rules})
    git_repository.run_git("mv", "lib/util", "lib/helpers")
    git_repository.run_git("rm", "-r", "gen")

    assert [finding.problem.partition(" names ")[2] for finding in find_problems({})] == [
        "lib/util, which was renamed to lib/helpers/",
        "gen/, which was deleted",
    ]


def test_dead_reference_lookalikes_reports_nothing(find_problems):
    rules = """- Import from `src/utils/date`, `./date` or `src/utils/date.js`.
- See `build/report.html` and `src/cache/index.json`.
- Components are in `src/components/ComponentName.tsx` and `src/<name>/index.ts`.
- Create `src/routes/users.ts` for a route.
- Branch from `origin/main`, and run `npm run dev` or `make test-unit`.
"""
    files = {".gitignore": "cache/\n", "src/utils/date.ts": "", "Makefile": "test-%:\n\ttrue\n", "package.json": "{}"}
    assert not find_problems({**files, "web/package.json": '{"scripts": {"dev": "vite"}}', "AGENTS.md": rules})


def test_dead_reference_undefined_task_suggests_similar_task(find_problems):
    files = {"mise.toml": '[tasks."test:ci"]\nrun = "true"\n', "mise-tasks/lint/go": ""}
    (finding,) = find_problems({**files, "AGENTS.md": "- Run `mise run lint:go`.\n- Run `mise run test-ci`.\n"})
    assert (finding.line, finding.fix) == (2, "correct the command (did you mean `mise run test:ci`?)")


@pytest.mark.parametrize(
    ("first", "second", "rule_id"),
    [
        ("Use pnpm, not npm.", "Use npm instead of pnpm.", "contradiction"),
        ("Always commit generated files.", "Don't commit generated files.", "contradiction"),
        ("Use tabs for indentation.", "Indent with 4 spaces.", "contradiction"),
        ("Never run `git stash`.", "Run `git stash` before pulling.", "contradiction"),
        ("Keep lines under 80 characters.", "Keep lines under 100 characters.", "contradiction"),
        ("Run the tests with `pytest -q`.", "Always run tests with `pytest -q`.", "near-duplicate"),
    ],
)
def test_rule_pair_reported_only_if_scopes_overlap(find_problems, first, second, rule_id):
    assert not find_problems({"api/AGENTS.md": f"- {first}\n", "web/AGENTS.md": f"- {second}\n"})
    findings = find_problems({"api/AGENTS.md": "", "AGENTS.md": f"- {first}\n"})
    assert list_locations(findings) == [(rule_id, "web/AGENTS.md", 1)]


@pytest.mark.parametrize(
    "files",
    [
        {"AGENTS.md": "## Go\n\n- Use tabs for indentation.\n\n## Python\n\n- Use spaces for indentation.\n"},
        {"AGENTS.md": "- Use tabs for indentation in Makefiles.\n- Use spaces for indentation.\n"},
        {"AGENTS.md": "- Use pnpm, not npm.\n- Never use npm.\n"},
        {"AGENTS.md": "- Write a test for each fix.\n", "CLAUDE.md": "- Write a test for each fix.\n"},
    ],
)
def test_rule_pair_compatible_reports_nothing(find_problems, files):
    assert not find_problems(files)


def test_size_limit_nested_file_reports_first_truncated_line(find_problems):
    files = {"AGENTS.md": "Be brief.\n", "web/AGENTS.md": "Be exact.\n\nName the file.\n"}
    findings = find_problems({**files, ".codex/config.toml": "project_doc_max_bytes = 25\n"})
    assert list_locations(findings) == [("size-limit", "web/AGENTS.md", 3)]
