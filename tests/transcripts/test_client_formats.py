"""Records that current clients write: advisor usage, replayed history, pending tool calls and review exports."""

import itertools
import json
from pathlib import Path

import pytest

from capkit.mining.miner import SessionAggregator, find_incidents
from capkit.transcripts.reader import TranscriptFile
from tests.support.inbox import list_notes, run_mine
from tests.support.transcripts import encode_json_lines

CASES = Path(__file__).parent / "cases"
GEMINI_HEADER = {"sessionId": "session", "projectHash": "hash", "startTime": "2026-12-01T10:00:00Z"}


@pytest.fixture
def read_files(tmp_path):
    """Return a function that mines one file per text, and returns the incident kinds and the input token count."""

    def read_texts(*texts):
        tally, kinds = SessionAggregator(), []
        for index, text in enumerate(texts):
            path = tmp_path / f"{index}.jsonl"
            path.write_text(text)
            reading = TranscriptFile(path)
            kinds += [incident.kind for _, incident in find_incidents(reading, tally)]
            assert reading.damaged == 0
        return kinds, sum(session.usage.input for session in tally.collect_sessions())

    return read_texts


def build_rollout(thread, input_counts, parent=None, *, response_records=False):
    source = {"subagent": {"thread_spawn": {"parent_thread_id": parent}}} if parent else "cli"
    records, total = [{"type": "session_meta", "payload": {"id": thread, "source": source}}], 0
    for input_count in input_counts:
        total += input_count
        last = {"input_tokens": input_count, "output_tokens": 1}
        if response_records:
            records.append({"type": "token_usage_record", "payload": {"response_id": str(total), "usage": last}})
        info = {"total_token_usage": {"input_tokens": total}, "last_token_usage": last}
        records.append({"type": "event_msg", "payload": {"type": "token_count", "info": info}})
    return encode_json_lines(records)


def build_review(login, **author):
    return {"state": "CHANGES_REQUESTED", "body": f"Use make, {login}.", "author": {"login": login, **author}}


@pytest.mark.parametrize(
    ("name", "expected"), [("claude-advisor.jsonl", (30_010, 2050)), ("codex-subagent", (3500, 350))]
)
def test_mine_nested_agent_counts_each_response_once(git_repository, name, expected):
    usage = run_mine(git_repository, str(CASES / name))["usage"]
    assert (usage["input"], usage["output"]) == expected


def test_claude_iterations_written_after_the_first_record_count_once(read_files):
    iterations = [{"type": "compaction", "input_tokens": 700}, {"type": "message", "input_tokens": 10}]
    usages = [{"input_tokens": 10}, *[{"input_tokens": 10, "iterations": iterations}] * 2]
    records = [{"type": "assistant", "message": {"id": "msg_1", "usage": usage}} for usage in usages]
    assert read_files(encode_json_lines(records)) == ([], 710)


@pytest.mark.parametrize(
    ("rollouts", "expected"),
    [
        ([("child", [100, 200, 5], "root"), ("root", [100, 200, 40])], 345),
        ([("root", [100]), ("child", [100, 5], "root"), ("sibling", [100, 5], "root")], 110),
        ([("child", [100, 5], "root"), ("sibling", [100, 7], "root")], 112),
        ([("root", [100]), ("child", [100, 20], "root"), ("grandchild", [100, 20, 3], "child")], 123),
        ([("root", [100]), ("child", [30], "root"), ("unrelated", [100])], 230),
    ],
    ids=["child-first", "equal-siblings", "missing-parent", "nested", "no-replay"],
)
def test_codex_subagent_replayed_history_counts_once(read_files, rollouts, expected):
    for ordering in itertools.permutations(rollouts):
        assert read_files(*(build_rollout(*rollout) for rollout in ordering)) == ([], expected)


def test_codex_subagent_of_parent_with_response_records_counts_once(read_files):
    parent = build_rollout("root", [100, 200], response_records=True)
    assert read_files(parent, build_rollout("child", [100, 200, 5], "root")) == ([], 305)


@pytest.mark.parametrize("pending_status", ["scheduled", "validating", "awaiting_approval", "executing"])
def test_gemini_pending_tool_call_keeps_later_result(read_files, pending_status):
    call = {"id": "call", "name": "run_shell_command", "args": {"command": "make lint"}}
    result = [{"functionResponse": {"response": {"output": "a.py:1: error: unused import\nExit Code: 2"}}}]
    calls = [call | {"status": pending_status}, call | {"status": "success", "result": result}]
    replies = [{"id": "reply", "type": "gemini", "content": "", "toolCalls": [saved]} for saved in calls]
    prompt = {"id": "prompt", "type": "user", "content": "Add a page."}
    assert read_files(encode_json_lines([GEMINI_HEADER, prompt, *replies]))[0] == ["failed-check"]


@pytest.mark.parametrize(("target", "expected"), [("second", []), ("first", ["revert"])])
def test_gemini_rewind_is_revert_only_if_it_removes_a_reply(read_files, target, expected):
    messages = [
        {"id": "first", "type": "user", "content": "Add a page."},
        {"id": "reply", "type": "gemini", "content": "Done."},
        {"id": "second", "type": "user", "content": "Add its tests."},
        {"id": "error", "type": "error", "content": "[API Error: 500]"},
    ]
    assert read_files(encode_json_lines([GEMINI_HEADER, *messages, {"$rewindTo": target}]))[0] == expected


def test_mine_reviews_by_bots_are_not_drafted(git_repository):
    bots = [build_review(login) for login in ("coderabbitai", "Copilot", "gemini-code-assist", "team-bot")]
    people = [build_review("talbot"), build_review("claude", type="User")]
    git_repository.write("reviews.json", json.dumps({"reviews": [*bots, build_review("linter", is_bot=True), *people]}))
    assert [note for _, note in list_notes(run_mine(git_repository, "reviews.json"))] == [
        "Use make, talbot.",
        "Use make, claude.",
    ]


@pytest.mark.parametrize(
    ("pages", "review_count"), [([], 0), ([[]], 0), ([[build_review("ann")], [], [build_review("bob")]], 2)]
)
@pytest.mark.parametrize("indent", [None, 2])
def test_reviews_nested_or_empty_pages_are_read(read_files, pages, review_count, indent):
    assert read_files(json.dumps(pages, indent=indent))[0] == ["rejected-review"] * review_count
