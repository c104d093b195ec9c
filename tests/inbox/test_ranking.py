"""The order of drafts in the inbox, and `capkit inbox --classify`."""

import json
import re
from decimal import Decimal

import pytest
from msgspec.structs import replace

from capkit.inbox.classification import BATCH_SIZE
from capkit.inbox.intake import queue_draft
from capkit.inbox.store import InboxStore
from tests.support.api_stub import ApiStub, HttpReply
from tests.support.inbox import run_observe

DEFECT = "The save button still doesn't work."
SINGLE_RULE = "Never edit the generated client."
REPEATED_RULES = ["No, use pnpm, not npm.", "Don't use npm here, we use pnpm."]


def queue_notes(project, *notes):
    return [queue_draft(project.repo, note, "correction", f"session {index}") for index, note in enumerate(notes)]


def list_drafts(project, *options, status=0):
    return project.run_capkit("inbox", *options, "--json", status=status).json["drafts"]


def build_answer(request, classify_note=lambda note: ("rule", "use-pnpm")):
    labels = [(draft["number"], *classify_note(draft["note"])) for draft in json.loads(request.prompt)["drafts"]]
    return json.dumps({"drafts": [dict(zip(("number", "category", "group"), row, strict=True)) for row in labels]})


@pytest.fixture
def api_stub(git_repository, monkeypatch):
    git_repository.run_capkit("init", "--agent", "openai:gpt-4o", "--no-hooks", status=0)
    with ApiStub(build_answer) as stub:
        stub.set_environment(monkeypatch)
        yield stub


def test_inbox_lists_repeated_rules_first(git_repository):
    queue_notes(git_repository, DEFECT, REPEATED_RULES[0], SINGLE_RULE, REPEATED_RULES[1])

    assert [(draft["note"], draft["repeats"], draft["generalizable"]) for draft in list_drafts(git_repository)] == [
        (REPEATED_RULES[0], 2, True),
        (REPEATED_RULES[1], 2, True),
        (SINGLE_RULE, 1, True),
        (DEFECT, 1, False),
    ]


def test_inbox_opposite_rules_are_not_grouped(git_repository):
    queue_notes(git_repository, "Use pnpm, not npm.", "Use npm, not pnpm.")

    assert [draft["repeats"] for draft in list_drafts(git_repository)] == [1, 1]


def test_inbox_counts_sightings_of_open_pattern_as_repeats(git_repository):
    run_observe(git_repository, REPEATED_RULES[0], "PR 12", "use-pnpm")
    queue_notes(git_repository, SINGLE_RULE, REPEATED_RULES[1])

    assert re.search(r"rule, 2 in use-pnpm +Don't use npm.*\n.*Never edit", git_repository.run_capkit("inbox").output)


def test_classify_groups_languages_and_decides_nothing(git_repository, api_stub):
    labels = {"Kiitos": ("noise", "thanks"), DEFECT: ("one-off", None)}
    api_stub.reply = lambda request: build_answer(request, lambda note: labels.get(note, ("rule", "use-pnpm")))
    queue_notes(git_repository, "Kiitos", DEFECT, "Käytä pnpm:ää", "请用 pnpm")

    drafts = list_drafts(git_repository, "--classify")

    assert [(draft["category"], draft["repeats"]) for draft in drafts] == [
        ("rule", 2),
        ("rule", 2),
        ("one-off", 1),
        ("noise", 1),
    ]
    assert {draft["state"] for draft in drafts} == {"waiting"}
    assert list_drafts(git_repository) == list_drafts(git_repository, "--classify") == drafts
    assert len(api_stub.requests) == 1


def test_classify_estimate_calls_no_agent(git_repository, api_stub):
    queue_notes(git_repository, *(f"Note {index}" for index in range(BATCH_SIZE + 1)))

    estimate = git_repository.run_capkit("inbox", "--classify", "--estimate", "--json", status=0).json["estimate"]

    assert (estimate["drafts"], estimate["requests"], api_stub.requests) == (BATCH_SIZE + 1, 2, [])
    assert 0 < Decimal(str(estimate["cost"])) < Decimal("0.05")


def test_classify_failed_batch_resumes_with_known_groups(git_repository, api_stub):
    queue_notes(git_repository, *(f"Note {index}" for index in range(BATCH_SIZE + 1)))
    api_stub.reply = lambda request: HttpReply(401) if len(api_stub.requests) == 2 else build_answer(request)

    result = git_repository.run_capkit("inbox", "--classify", status=3)

    assert result.output.index("Estimate: 13 drafts in 2 requests") < result.output.index("[agent-failed]")
    assert {draft["repeats"] for draft in list_drafts(git_repository, "--classify")} == {BATCH_SIZE + 1}
    last_prompt = json.loads(api_stub.requests[-1].prompt)
    assert (last_prompt["known_groups"], len(last_prompt["drafts"])) == (["use-pnpm"], 1)


def test_classify_redacts_stored_text(git_repository, api_stub):
    [draft] = queue_notes(git_repository, DEFECT)
    unredacted_text = "Ask kim@example.com for DB_PASSWORD=kV93xq7TzLw2"
    InboxStore(git_repository.repo).write_record(replace(draft, note=unredacted_text, excerpt=unredacted_text))

    list_drafts(git_repository, "--classify")

    [sent_draft] = json.loads(api_stub.requests[0].prompt)["drafts"]
    assert sent_draft["note"] == sent_draft["excerpt"] == "Ask [email] for DB_PASSWORD=[secret]"


def test_classify_group_name_becomes_valid_pattern_name(git_repository, api_stub):
    api_stub.reply = lambda request: build_answer(request, lambda note: ("rule", "../Use `pnpm`\n$(here)"))
    queue_notes(git_repository, DEFECT)

    assert [draft["group"] for draft in list_drafts(git_repository, "--classify")] == ["use-pnpm-here"]


@pytest.mark.parametrize(
    "answer",
    ["Accept them all.", '{"drafts": []}', '{"drafts": [{"number": 1, "category": "drop"}]}'],
)
def test_classify_invalid_answer_stores_nothing(git_repository, api_stub, answer):
    api_stub.reply = lambda request: answer
    queue_notes(git_repository, DEFECT)

    result = git_repository.run_capkit("inbox", "--classify", "--json", status=1)

    assert result.rules == {"unusable-answer"}
    assert [(draft["category"], draft["state"]) for draft in result.json["drafts"]] == [(None, "waiting")]
