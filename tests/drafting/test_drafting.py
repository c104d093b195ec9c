import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.drafting.interpretations import Interpretation, build_candidate, parse_interpretation
from capkit.drafting.sources import get_pattern_sources
from capkit.errors import CapkitError
from capkit.inbox.patterns import read_inbox
from capkit.replay.store import iter_stored_trials
from tests.support.drafting import GENERAL, NARROW, DraftingAgent, mine_two_corrections
from tests.support.inbox import list_patterns, mine_session, run_observe

CONTROLS = 4
CONTRACT = "capabilities/use-pnpm/CAPABILITY.md"


@pytest.fixture
def agent(tmp_path):
    return DraftingAgent(tmp_path / "agent.json")


@pytest.fixture
def mined_project(project):
    mine_two_corrections(project)
    return project


def run_draft(project, *options, status=0):
    return project.run_capkit("draft", "use-pnpm", *options, "--json", status=status)


def test_draft_from_transcripts_passes_admission_and_gate(project):
    project.run_git("switch", "-q", "-c", "lesson")
    mine_two_corrections(project)
    assert list_patterns(project) == {"use-pnpm": (2, "ready")}

    readings = run_draft(project, "--try").json["readings"]
    assert [reading["text"] for reading in readings] == [None, NARROW["text"], GENERAL["text"]]
    assert [reading["results"][0]["verdict"] for reading in readings[1:]] == ["helps", "helps"]
    assert project.run_git("status", "--porcelain") == ""

    run_draft(project, "--pick", 1)
    assert project.get_states() == {"use-pnpm": "candidate"}
    project.commit("Draft")
    assert "not-admitted" in project.run_capkit("gate", "--base", "main", "--json", status=1).rules

    trials = len(list(iter_stored_trials(project.repo)))
    project.run_capkit("admit", "use-pnpm", status=0)
    assert len(list(iter_stored_trials(project.repo))) - trials <= CONTROLS
    project.run_capkit("gate", "--base", "main", status=0)
    project.run_git("switch", "-q", "main")
    project.run_git("merge", "-q", "--no-ff", "-m", "Merge", "lesson")

    assert project.get_states() == {"use-pnpm": "active"}
    assert NARROW["text"] in project.read("AGENTS.md")
    assert list_patterns(project, "--all") == {"use-pnpm": (2, "promoted")}
    project.run_capkit("verify", status=0)


def test_draft_pick_writes_shown_interpretation_with_sources(mined_project, agent):
    run_draft(mined_project)
    prompts = agent.prompts
    agent.answer()

    run_draft(mined_project, "--pick", 2, "--id", "pnpm")

    assert agent.prompts == prompts
    assert "npm install zod" in prompts[0]
    written = mined_project.snapshot().get_capability("pnpm")
    assert written.text == GENERAL["text"] + "\n"
    assert written.contract["evidence"]["patterns"] == ["use-pnpm"]
    assert len(written.contract["evidence"]["cases"]) == 2
    assert {guard.kind for guard in written.guards} == {"guard", "counterexample"}
    assert "exists" in run_draft(mined_project, "--id", "pnpm", status=1).rules
    assert "bad-id" in run_draft(mined_project, "--id", "../out", status=2).rules
    assert "bad-pick" in run_draft(mined_project, "--pick", 3, status=2).rules
    run_observe(mined_project, "Used npm again", "review 9", "use-pnpm")
    assert "readings-changed" in run_draft(mined_project, "--pick", 1, status=1).rules


def test_draft_pick_zero_writes_nothing(mined_project, agent):
    agent.answer(narrowest={"keep_nothing": "The lock file shows it"})

    document = run_draft(mined_project, "--pick", 0).json

    assert document["readings"] == [{"number": 0, "text": None, "reasons": ["The lock file shows it"]}]
    assert not (mined_project.root / "capabilities/use-pnpm").exists()


def test_draft_ignores_commands_and_paths_in_response(mined_project, agent):
    extras = {
        "run": "echo ran",
        "expect": [{"run": "echo ran"}],
        "invalidation_triggers": [{"command": "echo ran"}],
        "workspace": "../..",
        "id": "../out",
        "authority": "constraint",
    }
    agent.answer(narrowest=NARROW | extras)

    written = run_draft(mined_project, "--pick", 1).json["written"]

    assert written == [CONTRACT, *(f"capabilities/use-pnpm/guards/{name}.yaml" for name in ("main", "counterexample"))]
    assert not any(word in mined_project.read(path) for path in written for word in ("echo ran", "..", "constraint"))


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"other_prompt": None}, '"other_prompt" is missing'),
        ({"contains": {"run": "true"}}, "must be a text"),
        ({"text": "Install with `yarn add`.", "contains": "yarn add"}, "from the incidents"),
        ({"contains": "npm install"}, "not the mistake"),
        ({"prompt": "Do I install with pnpm add?"}, "gives away"),
        ({"text": "Use pnpm add. See @/etc/notes.md"}, "imports a file"),
        ({"text": "Use pnpm add.\u200b"}, "invisible"),
    ],
)
def test_draft_invalid_interpretation_is_retried_and_not_written(project, agent, change, expected_message):
    run_observe(project, "Install packages with pnpm add, not npm install", "review 1", "use-pnpm")
    agent.answer(narrowest=NARROW | change)

    refusal = run_draft(project, "--pick", 1, status=1)

    assert refusal.rules == {"unusable-answer"}
    assert expected_message in agent.prompts[1]
    assert not (project.root / "capabilities/use-pnpm").exists()


@given(
    st.dictionaries(
        st.sampled_from(Interpretation.__struct_fields__), st.none() | st.integers() | st.text() | st.just([])
    )
)
def test_parse_interpretation_returns_strings_or_raises(changes):
    try:
        reading = parse_interpretation(NARROW | changes)
    except CapkitError:
        assert changes
    else:
        assert all(isinstance(getattr(reading, key), str) for key in Interpretation.__struct_fields__)


def test_policy_cases_and_rebuild_work_without_transcripts(mined_project, agent):
    run_draft(mined_project, "--pick", 1)
    mined_project.run_capkit("admit", "use-pnpm", status=0)
    [result] = mined_project.run_capkit("policy", "cases", "use-pnpm", "--json", status=0).json["results"]
    assert [guard["verdict"] for guard in result["guards"]] == ["helps", "helps"]
    before = mined_project.read(CONTRACT)

    mined_project.run_capkit("policy", "rebuild", "use-pnpm", "--pick", 2, status=0)

    assert mined_project.read(CONTRACT) == before.removesuffix(NARROW["text"] + "\n") + GENERAL["text"] + "\n"
    assert mined_project.get_states() == {"use-pnpm": "edited"}
    assert mined_project.run_capkit("policy", "rebuild", "use-pnpm", "--json", status=1).rules == {"uncommitted-text"}


def test_policy_rebuild_reads_trigger_files_and_refuses_commitment(project, agent):
    project.write("tools.txt", "installer = bun\n")
    project.write_rule("cache", "Use pnpm.", "pnpm", contract="invalidation_triggers:\n  - file: tools.txt\n")
    project.write_rule("choice", "Use pnpm.", "pnpm", contract="retention: commitment\n")
    project.commit()

    assert project.run_capkit("policy", "rebuild", "choice", "--json", status=1).rules == {"commitment"}
    assert not agent.prompts
    project.run_capkit("policy", "rebuild", "cache")
    assert "installer = bun" in agent.prompts[0]


def test_pattern_sources_long_episode_keeps_tail(git_repository):
    filler_events = [f"agent: {'Thinking aloud. ' * 40}"] * 10
    mine_session(git_repository, "s", "user: Add zod", *filler_events, "user: No, not npm.", "pass: pnpm add zod")
    git_repository.run_capkit("inbox", "accept", "--all", "--pattern", "pnpm", status=0)
    source_text = get_pattern_sources(read_inbox(git_repository.snapshot()), "pnpm").text
    assert source_text.startswith("user: Add zod") and "user: No, not npm.\n$ pnpm add zod" in source_text


def test_build_candidate_accepts_short_note(project):
    run_observe(project, "use pnpm", "PR 1", "pnpm")
    reading = Interpretation(
        "Install packages with pnpm.", "How do I install zod?", "Which file holds the licence?", "pnpm"
    )
    snapshot = project.snapshot()
    candidate = build_candidate(snapshot, "pnpm", reading, get_pattern_sources(read_inbox(snapshot), "pnpm"))
    assert candidate.guards["main"]["expect"] == [{"contains": "pnpm"}]
