import hashlib
import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.inbox import list_notes, mine_session, run_mine
from tests.support.transcripts import build_claude_session, encode_json_lines

CORRECTED_STEPS = ("user: Add a package", "pass: npm install left-pad", "user: No, use pnpm here. Merci, à bientôt.")
EXPECTED_DRAFTS = [("correction", "No, use pnpm here. Merci, à bientôt.")]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (["refuse: rm -rf build => Use make clean"], [("correction", "Use make clean")]),
        (["refuse: rm -rf build => "], []),
        (
            ["edit", "pass: go test ./... | tail => --- FAIL: TestX"],
            [("failed-check", "`go test ./...` failed: --- FAIL: TestX")],
        ),
        (
            ["fail: npm test => Missing script: test", "pass: make test"],
            [("failed-check", "`npm test` failed: Missing script: test; `make test` worked")],
        ),
        (["fail: make => Error 2"] * 3 + ["edit"], [("failed-check", "`make` failed: Error 2")]),
        (["edit", "fail: pytest => 1 failed", "edit", "pass: pytest"], []),
        (["fail: grep -r x . => ", "pass: cat ci.log | tail => FAILED test_a"], []),
        (["edit", "pass: git restore a.py"], [("revert", "The agent undid its own work with `git restore a.py`")]),
        (["edit", "user: Revert that.", "pass: git restore a.py"], [("correction", "Revert that.")]),
        (["edit", "user: <system-reminder>No, never do that.</system-reminder>"], []),
        (["edit", "user: <ide_selection>x</ide_selection>Don't edit that."], [("correction", "Don't edit that.")]),
        (["edit", "user: Thanks, now add a test."], []),
        (["edit", "user: List the files you touched."], []),
        (["edit", "user: hm that made it worse"], [("correction", "hm that made it worse")]),
        (["refuse: ls => ", "user: Step 1"], []),
        (
            ["pass: yarn jest | tail => \x1b[41m FAIL \x1b[0m a.test.js"],
            [("failed-check", "`yarn jest` failed: FAIL  a.test.js")],
        ),
        (
            ["fail: pytest -m 'db | slow' => 1 failed", "pass: uv run pytest -m 'db | slow' 2>&1"],
            [("failed-check", "`pytest -m 'db | slow'` failed: 1 failed; `uv run pytest -m 'db | slow'` worked")],
        ),
    ],
)
def test_mine_session_steps_give_expected_drafts(git_repository, steps, expected):
    assert list_notes(mine_session(git_repository, "s", "user: Don't break the app", *steps)) == expected


def test_mine_repeated_command_search_is_rediscovery(git_repository):
    steps = ("user: Update the client", "read: README.md", "read: Makefile", "pass: make codegen")
    assert (
        list_notes(mine_session(git_repository, "one", *steps))
        == list_notes(mine_session(git_repository, "one", *steps))
        == []
    )
    assert [kind for kind, _ in list_notes(mine_session(git_repository, "two", *steps))] == ["rediscovery"]


def test_mine_repeated_file_reads_are_rediscovery(git_repository):
    steps = ("user: Where is the quota?", "read: a.py", "read: b.py", "read: c.py", *["agent: In the last."] * 20)
    assert list_notes(mine_session(git_repository, "one", *steps)) == []
    assert [kind for kind, _ in list_notes(mine_session(git_repository, "two", *steps))] == ["rediscovery"]


def test_mine_resumed_session_adds_no_drafts(git_repository):
    records = build_claude_session("one", CORRECTED_STEPS)
    git_repository.write("logs/one.jsonl", encode_json_lines(records))
    git_repository.write("logs/deep/two.jsonl", encode_json_lines({**record, "sessionId": "two"} for record in records))
    first = run_mine(git_repository, "logs")
    assert (list_notes(first), first["added"]) == (EXPECTED_DRAFTS, 1)
    assert first["usage"] == {"input": 10, "cache_read": 100, "cache_write": 20, "output": 5}
    assert sum(session["interventions"] for session in first["sessions"]) == 1
    assert run_mine(git_repository, "logs")["added"] == 0
    assert "Nothing new" in git_repository.run_capkit("mine", "logs").output


def test_mine_multiline_response_counts_last_output(git_repository):
    [line] = build_claude_session("s", ["agent: Hello"])
    grown = {**line, "message": {**line["message"], "usage": {**line["message"]["usage"], "output_tokens": 70}}}
    git_repository.write("s.jsonl", encode_json_lines([line, grown, line]))
    assert run_mine(git_repository, "s.jsonl")["usage"] == {
        "input": 10,
        "cache_read": 100,
        "cache_write": 20,
        "output": 70,
    }


def test_mine_session_reports_errors_interventions_duration(git_repository):
    steps = ("user: Go", "fail: ls x => gone", "refuse: rm y => ", "user: No, keep y.")
    [session] = mine_session(git_repository, "s", *steps)["sessions"]
    assert (session["task"], session["errors"], session["interventions"], session["seconds"]) == ("Go", 1, 1, 3)


def test_mine_queued_prompt_is_one_intervention(git_repository):
    *before, sent = build_claude_session("s", CORRECTED_STEPS)
    queued = {"type": "queue-operation", "operation": "enqueue", "content": sent["message"]["content"]}
    git_repository.write("s.jsonl", encode_json_lines([*before, queued, sent]))
    mined = run_mine(git_repository, "s.jsonl")
    assert (list_notes(mined), mined["sessions"][0]["interventions"]) == (EXPECTED_DRAFTS, 1)


def test_mine_encoding_variants_give_same_drafts(git_repository):
    lines = [json.dumps(record, ensure_ascii=False) for record in build_claude_session("s", CORRECTED_STEPS)]
    git_repository.write("s.jsonl", "\ufeff" + "\r\n\r\n".join(lines))
    mined = run_mine(git_repository, "s.jsonl")
    assert (list_notes(mined), mined["damaged"]) == (EXPECTED_DRAFTS, 0)


def test_mine_damaged_lines_are_skipped(git_repository):
    good = encode_json_lines(build_claude_session("s", CORRECTED_STEPS)).encode()
    git_repository.write("s.jsonl", b'{"type": "us\n' + good + b'\xff\xfe\n[1]\n{"type": "user", "message": 3}\n{"cut')
    mined = run_mine(git_repository, "s.jsonl")
    assert (list_notes(mined), mined["damaged"]) == (EXPECTED_DRAFTS, 5)


@pytest.mark.parametrize(
    ("content", "rule"),
    [
        (b"plain words", "not-json"),
        (b'{"name": "app"}', "unknown-format"),
        (b"", "empty-file"),
        (b"\x1f\x8b\x08", "compressed"),
        ("{}".encode("utf-16"), "not-utf-8"),
        (b"<testsuite><testcase>", "damaged-file"),
        (None, "unreadable"),
    ],
)
def test_mine_invalid_file_reports_rule_and_continues(git_repository, content, rule):
    git_repository.write("good.jsonl", encode_json_lines(build_claude_session("s", CORRECTED_STEPS)))
    if content is not None:
        git_repository.write("bad.jsonl", content)
    mined = run_mine(git_repository, "bad.jsonl", "good.jsonl", status=2)
    assert ([finding["rule"] for finding in mined["findings"]], list_notes(mined)) == ([rule], EXPECTED_DRAFTS)


def test_mine_secrets_are_redacted(git_repository):
    token = "ghp_" + "a1B2" * 9
    steps = (
        f"user: Use {token}",
        f"pass: cat /Users/dev/.env => KEY={token}",
        f"user: No, mail dev@example.org {token}",
    )
    kept = json.dumps(mine_session(git_repository, "s", *steps))
    kept += "".join(path.read_text() for path in (git_repository.repo.state_directory / "inbox").rglob("*.json"))
    assert "No, mail [email] [secret]" in kept
    assert not re.search("ghp_|dev@|/Users/", kept)


def test_mine_without_paths_reads_only_this_repository(git_repository, home):
    def write_claude_session(directory, text):
        project = home / ".claude/projects" / re.sub("[^A-Za-z0-9]", "-", str(directory))
        project.mkdir(parents=True)
        (project / "s.jsonl").write_text(
            encode_json_lines(build_claude_session(text, ["edit", f"user: {text}"], str(directory)))
        )

    write_claude_session(git_repository.root, "No, use tabs.")
    write_claude_session(f"{git_repository.root}-old", "No, that is another project.")
    (home / ".codex/sessions").mkdir(parents=True)
    for name, directory in (("ours", git_repository.root / "src"), ("theirs", home)):
        payloads = [{"type": "agent_message", "message": "Done"}, {"type": "user_message", "message": f"No, {name}."}]
        records = [{"type": "session_meta", "payload": {"id": name, "cwd": str(directory)}}]
        records += [{"type": "event_msg", "payload": payload} for payload in payloads]
        (home / f".codex/sessions/{name}.jsonl").write_text(encode_json_lines(records))
    git_repository.write("a.txt", "a")
    git_repository.commit("Add a")
    git_repository.run_git("revert", "--no-edit", "HEAD")
    mined = run_mine(git_repository)
    assert list_notes(mined) == [
        ("revert", 'Revert "Add a"'),
        ("correction", "No, use tabs."),
        ("correction", "No, ours."),
    ]
    assert mined["receipts"][0]["source"] == git_repository.run_git("rev-parse", "HEAD")


def test_mine_without_paths_finds_gemini_sessions(git_repository, home):
    hashed = hashlib.sha256(str(git_repository.root).encode()).hexdigest()
    for directory, root, text in (
        (hashed, "", "No, a."),
        ("app", git_repository.root, "No, b."),
        ("other", home, "No, c."),
    ):
        chats = home / ".gemini/tmp" / directory / "chats"
        chats.mkdir(parents=True)
        if root:
            (chats.parent / ".project_root").write_text(f"{root}\n")
        messages = [{"type": "gemini", "content": "Done"}, {"type": "user", "content": text}]
        (chats / "session-1.json").write_text(json.dumps({"sessionId": directory, "messages": messages}, indent=2))
    assert sorted(list_notes(run_mine(git_repository))) == [("correction", "No, a."), ("correction", "No, b.")]


RECORD_KEYS = [
    "type",
    "message",
    "content",
    "role",
    "payload",
    "usage",
    "id",
    "text",
    "timestamp",
    "sessionId",
    "input_tokens",
]
STRING_VALUES = ["user", "assistant", "text", "event_msg", "user_message", "gemini", "tool_result", "No, stop."]
JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(STRING_VALUES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(RECORD_KEYS), inner, max_size=5),
    max_leaves=8,
)


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.fixed_dictionaries(
            {"type": st.sampled_from(STRING_VALUES)}, optional=dict.fromkeys(RECORD_KEYS[1:], JSON_VALUES)
        ),
        max_size=4,
    )
)
def test_mine_arbitrary_records_keep_earlier_drafts(git_repository, extra_records):
    git_repository.write("s.jsonl", encode_json_lines([*build_claude_session("s", CORRECTED_STEPS), *extra_records]))
    assert list_notes(run_mine(git_repository, "s.jsonl"))[0] == EXPECTED_DRAFTS[0]


def test_mine_corpus_files_are_read_or_refused(git_repository, corpus):
    files = [path for path in corpus.glob("transcripts-*/**/*") if path.is_file()]
    mined = run_mine(git_repository, *files, status=2)
    assert len(mined["files"]) == len(files) - 2
    assert sorted(finding["rule"] for finding in mined["refused"]) == ["not-json", "unknown-format"]


@pytest.mark.parametrize(
    "names",
    [
        ["claude-session"],
        ["claude-stream"],
        ["claude-session", "claude-stream"],
        ["codex-rollout", "codex-exec"],
        ["codex-rollout"],
    ],
)
def test_mine_corpus_recordings_report_same_usage(git_repository, corpus, names):
    mined = run_mine(git_repository, *(corpus / f"transcripts-current/{name}.jsonl" for name in names))
    assert (mined["usage"], mined["receipts"]) == (
        {"input": 400, "cache_read": 160, "cache_write": 0, "output": 80},
        [],
    )


def test_mine_corpus_parent_spans_count_once(git_repository, corpus):
    [export] = corpus.glob("transcripts-otel/**/tempo_export_with_batches.json")
    assert run_mine(git_repository, export)["usage"] == {
        "input": 2256 + 2392,
        "cache_read": 0,
        "cache_write": 0,
        "output": 13 + 116,
    }
