import pytest

from capkit.audit.diagnosis import find_duplicates
from tests.support.capabilities import make_capability
from tests.support.planted import admit_all, write_rule

TEXT = """Read `docs/gone.md`, `src/app.py`, `app/main.py`, [this](missing.md) and `dist/out.js`.
Branch from `origin/main`, send `application/json` to `example.com/api/`, and see [a page](https://example.com/a.md).
Run `make check`, `make lint` and `npm run build`.
```sh
npm run dev
./scripts/release.sh
```
```python
import "other/module.py"
```"""


def test_audit_offline_reports_dead_references(project, model, audit):
    for path, text in {
        "src/app.py": "",
        "web/app/main.py": "",
        ".gitignore": "dist/\n",
        "Makefile": ".PHONY: check\ncheck:\n\tpytest\n",
        "package.json": '{"scripts": {"build": "tsc"}}',
    }.items():
        project.write(path, text)
    project.commit()
    write_rule(project, "long", TEXT, "a")
    write_rule(project, "a-skill", "Keep each function short. " * 40, "a", contract="load: on-demand\n")
    admit_all(project)

    assert list(audit("--offline", status=0)) == ["long", "a-skill"]

    named = [(note["line"], note["problem"].split(" names ")[1].split(",")[0]) for note in audit.document["notes"]]
    first = project.snapshot().get_capability("long").get_line()
    assert {(line - first, name) for line, name in named} == {
        (0, "docs/gone.md"),
        (0, "missing.md"),
        (2, "`make lint`"),
        (4, "`npm run dev`"),
        (5, "scripts/release.sh"),
    }
    assert model.calls == 0


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("Run the tests with `make check`.", "- Always run tests with `make check`", True),
        ("Never commit secrets or keys.", "Do not commit secrets or keys, ever.", True),
        ("Use pnpm, not npm.", "Use npm, not pnpm.", False),
        ("Commit generated files.", "Don't commit generated files.", False),
        ("Indent Python source files with tabs.", "Indent Python source files with spaces.", False),
        ("Prefer composition over inheritance.", "Prefer inheritance over composition.", False),
        ("Run lint before tests.", "Run lint after tests.", False),
        ("The server listens on port 80.", "The server listens on port 8443.", False),
    ],
)
def test_find_duplicates_excludes_contradictions(first, second, same):
    library = [make_capability("first", text=first), make_capability("second", text=second)]
    assert len(list(find_duplicates(library, library))) == same
