import pytest

from capkit.text.polarity import find_common_phrase, find_forbidden_texts


@pytest.mark.parametrize(
    ("text", "forbidden"),
    [
        ("Use `pnpm`, not `npm`.", ["npm"]),
        ("Never run `git push -f`. Use `rg` instead of `grep`.", ["git push -f", "grep"]),
        ("Never skip `make check`.", []),
        ("Do not run `make deploy` without asking.", []),
    ],
)
def test_find_forbidden_texts_returns_only_unconditional_prohibitions(text, forbidden):
    assert find_forbidden_texts(text) == forbidden


@pytest.mark.parametrize(
    ("note", "other", "phrase"),
    [
        ("Don't run pytest directly, use make check", "Run the tests with make check", "make check"),
        ("Use pnpm add here, not npm install.", "Don't use npm install, we use pnpm add.", "pnpm add"),
        ("Don't use npm install, we use pnpm add.", "Use pnpm add here, not npm install.", "pnpm add"),
        ("Wrong port, staging is on 8443", "The staging server listens on port 8443", "8443"),
        ("Migrations belong in db/changes", "Put them in `db/changes`, not in db/schema.sql", "db/changes"),
        ("The metrics server listens on port 9464, not 9090", "The metrics server is on port 9464", "port 9464"),
        ("Database migrations belong in db/changes", "Put database migrations into db/changes", "db/changes"),
        ("Integration tests need `make check`", "For integration tests it is make check", "make check"),
        ("Write shorter messages", "Keep messages brief", None),
    ],
)
def test_find_common_phrase_two_corrections_returns_recommended_phrase(note, other, phrase):
    assert find_common_phrase(note, other) == phrase
