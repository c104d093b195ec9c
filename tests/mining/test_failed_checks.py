"""Which failed checks become drafts, and which command a draft blames."""

import pytest

from capkit.mining.commands import classify_script, is_read_only
from capkit.mining.miner import SessionAggregator, find_incidents
from capkit.transcripts.reader import TranscriptFile
from tests.support.transcripts import build_claude_session, encode_json_lines

DIAGNOSTIC = "cart.go:12:3: error is not checked (errcheck)"
TEST_FAILURE = "--- FAIL: TestTotal"


@pytest.fixture
def mine_notes(tmp_path):
    """Return a function that mines a session of an edit and `steps`, and returns the failed-check notes."""

    def mine_steps(*steps):
        path = tmp_path / "session.jsonl"
        path.write_text(encode_json_lines(build_claude_session("session", ["user: Fix the cart", "edit", *steps])))
        incidents = find_incidents(TranscriptFile(path), SessionAggregator())
        return [incident.note for _, incident in incidents if incident.kind == "failed-check"]

    return mine_steps


@pytest.mark.parametrize(
    ("step", "expected_subject"),
    [
        (f"fail: mise run fmt && mise run lint => [fmt] $ gofmt -w .\n[lint] $ vet\n{DIAGNOSTIC}", "`mise run lint`"),
        (f"fail: make fmt && make lint => {DIAGNOSTIC}", "`make lint`"),
        (f"fail: make fmt && make lint && make test => {DIAGNOSTIC}", "`make lint`"),
        ("fail: make fmt && make lint => make: *** [Makefile:2: fmt] Error 1", "`make fmt`"),
        ("fail: npm run format && npm run lint => > app format\n> app lint\nbad style", "`npm run lint`"),
        ("fail: ruff format . && ruff check . => 1 file reformatted\nFound 2 errors.", "`ruff check .`"),
        ("fail: ruff format --check . && ruff check . => Would reformat: cart.py", "`ruff format --check .`"),
        (f"pass: make lint | tail && go test ./... | tail => [lint] 0 issues.\n{TEST_FAILURE}", "`go test ./...`"),
        (f"fail: bash -c 'cd api && timeout 60 go test ./...' => {TEST_FAILURE}", "`go test ./...`"),
        ("fail: ruff check . && mypy . => bash: mypy: command not found", "`mypy .`"),
        ("fail: mkdir out && protoc api.proto => bash: protoc: command not found", "`protoc api.proto`"),
        ("fail: make lint && make test => killed", "`make lint` or `make test`"),
        ("fail: git commit -m 'Fix\n\nthe cart' => husky - pre-commit script failed", "`git commit -m …`"),
    ],
)
def test_failed_script_blames_failing_command(mine_notes, step, expected_subject):
    [note] = mine_notes(step)
    assert note.partition(" failed: ")[0] == expected_subject


@pytest.mark.parametrize(
    "steps",
    [
        [f"fail: make lint => {DIAGNOSTIC}", "edit", "pass: make lint"],
        [f"fail: make lint => {DIAGNOSTIC}", "pass: make fmt", "pass: make lint"],
        [f"fail: go test ./... => {TEST_FAILURE}", "pass: go test ./... -run TestTotal"],
        [f"pass: make test | tail => {TEST_FAILURE}", "pass: make test | grep FAIL"],
        [f"fail: go test ./... => {TEST_FAILURE}", "agent: That failure is pre-existing."],
        [f"fail: go test ./... => {TEST_FAILURE}", "pass: sed -i s/a/b/ cart.go"],
        ["fail: grep -c '<<<<' cart.go && go build ./... => 0"],
        ["fail: go build ./cmd/cart && ./cart --bad => unknown flag"],
        ["fail: git push => ! [rejected] main (fetch first)\nerror: failed to push some refs", "pass: git push"],
        ["fail: git commit -m Fix => nothing to commit, working tree clean"],
        [f"pass: echo 'make test' | cat - ci.log => {TEST_FAILURE}"],
    ],
)
def test_ordinary_failure_is_not_drafted(mine_notes, steps):
    assert mine_notes(*steps) == []


@pytest.mark.parametrize(
    ("steps", "expected_suffix"),
    [
        (["fail: pytest => ImproperlyConfigured", "pass: SETTINGS=test pytest"], "; `SETTINGS=test pytest` worked"),
        (
            ["fail: go test ./... => no main module", "pass: cd api && go test ./..."],
            "; `cd api && go test ./...` worked",
        ),
        (["fail: gradle build => gradle: command not found", "pass: ./gradlew build"], "; `./gradlew build` worked"),
        (
            ["fail: rspec => could not connect", "pass: docker compose up -d", "pass: rspec"],
            "; it passed after `docker compose up -d`",
        ),
        (["fail: git push => protected branch", "pass: git push origin HEAD:fix"], "failed: protected branch"),
        ([f"pass: go test ./... | tee test.log => {TEST_FAILURE}", "agent: Done."], f"failed: {TEST_FAILURE}"),
    ],
)
def test_reusable_failure_is_drafted(mine_notes, steps, expected_suffix):
    [note] = mine_notes(*steps)
    assert note.endswith(expected_suffix)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("cd api && grep -rn 'make test; x' . 2>/dev/null | head -5", True),
        ("find . -name '*.go' | wc -l", True),
        ("cat a.go > b.go", False),
        ("ls && make test", False),
        ('cat "$(make test)"', False),
        ("cd api", False),
    ],
)
def test_is_read_only_agrees_with_parser(script, expected):
    commands = [command for command in classify_script(script) if command.purpose != "setup"]
    assert is_read_only(script) is expected
    assert (bool(commands) and all(item.purpose == "look" and not item.writes_files for item in commands)) is expected
