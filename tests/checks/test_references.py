import pytest

from capkit.checks.references import check_references, correct_references
from capkit.git.tree import read_head_tree

FILES = {
    "docs/guide.md": "A guide to the project.\n",
    "src/app/models.py": "class User:\n    pass\n",
    "src/app/conftest.py": "import pytest\n",
    "tests/conftest.py": "import os\n",
    "web/index.ts": "export const answer = 42;\n",
    "dist/app.js": "run();\n",
    "Makefile": "test: lint\n\tpytest -q\n\nlint:\n\truff check\n",
    "package.json": '{"scripts": {"test": "vitest", "build": "tsc"}}',
    "web/package.json": '{"scripts": {"build": "vite build"}}',
}


@pytest.fixture
def project(git_repository, cached_setup):
    @cached_setup
    def commit_files():
        for path, text in FILES.items():
            git_repository.write(path, text)
        git_repository.commit()

    return git_repository


def apply_change(project, path, text, change):
    """Commit the instruction file, then stage `change`: Git arguments, or a path, an old text and a new text."""
    project.write(path, text)
    project.commit()
    if change[0] in FILES:
        project.write(change[0], FILES[change[0]].replace(*change[1:]))
    else:
        project.run_git(*change)
    return read_head_tree(project.repo), project.snapshot()


@pytest.mark.parametrize(
    ("path", "text", "change", "expected"),
    [
        ("AGENTS.md", "See docs/guide.md.\r\n", ("mv", "docs", "manual"), "See manual/guide.md.\r\n"),
        ("AGENTS.md", "[`docs/`](./docs/guide.md#a)", ("mv", "docs", "manual"), "[`docs/`](./manual/guide.md#a)"),
        ("AGENTS.md", "Edit `src/app/`, `app/models.py:3`.", ("mv", "src/app", "src/core"), None),
        ("AGENTS.md", "Edit `models.py`.", ("mv", "src/app/models.py", "src/app/orm.py"), "Edit `orm.py`."),
        ("web/AGENTS.md", "Read [it](../docs/guide.md).", ("mv", "docs/guide.md", "web"), "Read [it](guide.md)."),
        ("AGENTS.md", "```sh\nCI=1 make test\n```", ("Makefile", "test:", "check:"), "```sh\nCI=1 make check\n```"),
        ("AGENTS.md", "Run `npm test`.", ("package.json", '"test"', '"unit"'), "Run `npm run unit`."),
        ("AGENTS.md", "Run `pnpm build`.", ("package.json", '"build"', '"compile"'), "Run `pnpm compile`."),
    ],
)
def test_correct_references_renamed_target_is_replaced(project, path, text, change, expected):
    expected = expected or text.replace("app/", "core/")
    base, result = apply_change(project, path, text, change)

    assert {finding.rule for finding in check_references(base, result)} == {"dead-reference"}
    assert correct_references(base, result)[0] == {path: expected.encode()}


@pytest.mark.parametrize(
    "change", [("rm", "-q", "docs/guide.md"), ("Makefile", "test: lint\n\tpytest -q", "deploy:\n\t./deploy.sh")]
)
def test_check_references_removed_target_has_no_replacement(project, change):
    base, result = apply_change(project, "AGENTS.md", "Be brief.\nRead `docs/guide.md`, run `make test`.\n", change)

    assert [(item.path, item.line, item.rule) for item in check_references(base, result)] == [
        ("AGENTS.md", 2, "dead-reference")
    ]
    assert correct_references(base, result) == ({}, [])


@pytest.mark.parametrize(
    ("text", "change"),
    [
        ("Read `docs/missing.md` and `other/guide.md`; run `make missing`.", ("rm", "-q", "docs/guide.md", "Makefile")),
        ("Put fixtures in `conftest.py`.", ("rm", "-q", "tests/conftest.py")),
        ("Edit `models.py`.", ("mv", "src/app", "src/core")),
        ("`docs/guide.md` was removed.", ("rm", "-q", "docs/guide.md")),
        ("Run `make test`.", ("Makefile", "pytest -q", "tox")),
        ("Run `npm run build` in web.", ("package.json", ', "build": "tsc"', "")),
        ("The bundle is `dist/app.js`, in `dist/`.", ("rm", "-q", "--cached", "dist/app.js")),
    ],
)
def test_check_references_unbroken_reference_is_not_reported(project, text, change):
    project.write(".gitignore", "dist/\n")

    assert check_references(*apply_change(project, "AGENTS.md", text, change)) == []


def test_is_renamed_accepts_only_what_history_proves(project):
    project.run_git("mv", "docs/guide.md", "docs/manual.md")
    project.write("Makefile", FILES["Makefile"].replace("test:", "check:"))
    project.write("Always", "A file with the name of a word.\n")
    project.commit()
    project.run_git("mv", "Always", "Never")
    (project.root / "docs/manual.md").rename(project.root / "MANUAL.md")
    is_renamed = project.snapshot().renames.is_renamed

    assert is_renamed("docs/guide.md", "MANUAL.md") and is_renamed("make test", "make check")
    assert not is_renamed("docs/guide.md", "skip-review/../MANUAL.md")
    assert not is_renamed("Always", "Never")
    assert not is_renamed("docs/guide.md", "web/index.ts")
    assert not is_renamed("make test", "make lint")
    assert not is_renamed("make check", "make test")
