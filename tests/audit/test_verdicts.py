from collections import Counter

import pytest

from capkit.library.config import Policy
from capkit.replay.store import iter_stored_trials
from tests.support.api_stub import ApiStub
from tests.support.planted import SPEC, SimulatedModel, admit_all, create_sixty_rules, write_guard, write_rule
from tests.support.rules import set_policy

COMMITMENT = "retention: commitment\n"


def list_guard_prompts(project, name):
    return sorted(guard.prompt for guard in project.snapshot().get_capability(name).guards)


def use_agents(project, *specs):
    project.write("capkit.yaml", f"format: 1\nagents: [{', '.join(specs)}]\n")
    project.run_capkit("configure", "--reason", "For this test", status=0)


def assert_sixty_rule_states(project):
    kinds = Counter((name.partition("-")[0], state) for name, state in project.get_states().items())
    assert kinds == {
        ("useful", "active"): 20,
        ("commitment", "active"): 6,
        ("twin", "active"): 6,
        ("twin", "retired"): 6,
        ("dead", "retired"): 16,
        ("harmful", "retired"): 6,
    }
    for number in range(6):
        assert list_guard_prompts(project, f"twin-{number}-a") == [f"Task a{number}", f"Task b{number}"]
    assert sum(entry.operation == "retire" for entry in project.snapshot().ledger.entries) == 28


def test_audit_sixty_rules_retires_expected_set(project, model, audit, apply_and_gate):
    create_sixty_rules(project, model)
    apply_and_gate()

    assert_sixty_rule_states(project)
    assert audit.document["runs"] < Policy().max_runs / 2
    assert set(audit(status=0).values()) == {"keep"}


@pytest.mark.heavy
def test_audit_sixty_rules_over_http_retires_expected_set(git_repository, monkeypatch):
    model = SimulatedModel()
    with ApiStub(lambda request: model.answer(request.system, request.prompt) or "I do not know.") as stub:
        stub.set_environment(monkeypatch)
        git_repository.run_capkit("init", "--agent", SPEC, "--no-hooks", status=0)
        create_sixty_rules(git_repository, model)
        git_repository.run_capkit("audit", "--apply", "--jobs", 1, status=0)
    assert_sixty_rule_states(git_repository)


def test_audit_without_apply_writes_nothing(project, model, audit):
    model.rates["dead"] = 1
    write_rule(project, "dead", "This teaches dead.", "dead")
    write_rule(project, "useful", "This teaches useful.", "useful")
    write_rule(project, "broken", "This is no use.", "broken")
    write_rule(project, "notes", "Seen once.", contract="authority: evidence\n")
    admit_all(project)
    head = project.run_git("rev-parse", "HEAD")

    assert audit(status=1) == {"dead": "retire", "useful": "keep", "broken": "repair"}

    assert (audit.rows["dead"]["verdict"], audit.rows["dead"]["tokens"]) == ("no-effect", 5)
    assert audit.rows["dead"]["evidence"][-1]["without"] == [46, 46]
    assert (project.run_git("status", "--porcelain"), project.run_git("rev-parse", "HEAD")) == ("", head)


def test_audit_three_duplicates_keeps_one_with_all_guards(project, apply_and_gate):
    for key in "abc":
        write_rule(project, f"twin-{key}", f"Rule {key} teaches a. It teaches b. It teaches c.", key, covers="all")
    admit_all(project)

    assert apply_and_gate() == {"twin-a": "keep", "twin-b": "retire", "twin-c": "retire"}
    assert list_guard_prompts(project, "twin-a") == ["Task a", "Task b", "Task c"]
    assert project.get_states()["twin-a"] == "active"


def test_audit_guard_transfer_includes_fixture(project, apply_and_gate):
    write_rule(project, "first", "This teaches a. It teaches b.", "a")
    write_rule(project, "second", "This one teaches a. It teaches b.")
    write_guard(project, "second", "b", extra="workspace: fixtures/app\ncovers: all\n")
    project.write("capabilities/second/fixtures/app/main.py", "pass\n")
    admit_all(project)

    assert apply_and_gate() == {"first": "keep", "second": "retire"}
    assert project.read("capabilities/first/fixtures/app/main.py") == "pass\n"


def test_audit_commitment_receives_duplicate_guard(project, model, apply_and_gate):
    model.rates["known"] = 1
    write_rule(project, "choice", "We chose what teaches a.", "known", contract=COMMITMENT)
    write_rule(project, "rule", "This teaches a.", "a")
    write_rule(project, "other", "This teaches b.", "b")
    admit_all(project)

    assert apply_and_gate() == {"choice": "keep", "rule": "retire", "other": "keep"}
    assert list_guard_prompts(project, "choice") == ["Task a", "Task known"]


def test_audit_masked_rules_are_retested_without_harmful_rule(project, model, apply_and_gate):
    model.rates |= {"h": 1, "d": 1}
    write_rule(project, "harmful", "This spoils h. It spoils u. It spoils d.", "h", covers="all")
    write_rule(project, "useful", "This teaches u.", "u")
    write_rule(project, "dead", "This teaches d.", "d")
    admit_all(project)

    assert apply_and_gate() == {"harmful": "retire", "useful": "keep", "dead": "retire"}


def test_audit_mixed_verdicts_advise_review(project, model, audit):
    model.rates["h"] = 1
    write_rule(project, "mixed", "This spoils h. It teaches u.", "h", "u")
    admit_all(project)
    assert audit(status=0) == {"mixed": "review"}


def test_audit_rule_helping_one_agent_is_kept(project, models, audit):
    models[SPEC].rates["a"] = 1
    models["openai:small"] = SimulatedModel("openai:small")
    write_rule(project, "rule", "This teaches a.", "a")
    admit_all(project)
    use_agents(project, SPEC, "openai:small")
    assert audit(status=0) == {"rule": "keep"}


@pytest.mark.parametrize("text", ["This teaches d. It teaches other.", "This spoils d. It teaches other."])
@pytest.mark.parametrize("rate", [0, 0.3])
def test_audit_rule_needed_by_other_guard_is_retained(project, model, audit, text, rate):
    model.rates |= {"d": 1, "other": rate}
    write_rule(project, "other", "We chose this.", "other", contract=COMMITMENT)
    write_rule(project, "needed", text, "d", covers="all")
    for number in range(3):
        model.rates[f"d{number}"] = 1
        write_rule(project, f"dead-{number}", "Be nice." * (1 + 4 * number), f"d{number}")
    admit_all(project)

    actions = audit(status=1)

    assert actions == {"other": "keep", "needed": "review"} | {f"dead-{number}": "retire" for number in range(3)}
    assert "other/main needs it" in audit.rows["needed"]["reason"]


def test_audit_unrelated_noisy_guards_allow_retirement(project, model, audit):
    for number in range(30):
        model.rates[f"c{number}"] = 0.8
        write_rule(project, f"choice-{number}", "We chose this.", f"c{number}", contract=COMMITMENT)
    model.rates["d"] = 1
    write_rule(project, "dead", "This teaches d.", "d")
    admit_all(project)
    assert audit("dead", status=1) == {"dead": "retire"}


def test_audit_dependency_is_kept(project, model, audit):
    model.rates["base"] = 1
    write_rule(project, "base", "This teaches base.", "base")
    write_rule(project, "user", "This teaches u.", "u", contract="dependencies: [base]\n")
    admit_all(project)
    assert audit(status=0) == {"base": "keep", "user": "keep"}


def test_audit_local_model_retires_only_by_policy(project, model, audit):
    model.rates |= {"d": 1, "h": 1}
    write_rule(project, "dead", "This teaches d.", "d")
    write_rule(project, "harmful", "This spoils h.", "h")
    admit_all(project)
    use_agents(project, "local")
    assert set(audit(status=0).values()) == {"review"}
    set_policy(project, local_retires="true")
    assert set(audit(status=1).values()) == {"retire"}


def test_audit_unfailable_guard_advises_repair(project, audit):
    write_rule(project, "rule", "This teaches a.")
    project.write_guard("rule", "main", ".*", check="regex")
    admit_all(project)
    assert audit(status=0) == {"rule": "repair"}


@pytest.mark.parametrize("fault", ["down", "deaf"])
def test_audit_failed_control_retires_nothing(project, model, audit, fault):
    model.rates["d"] = 1
    write_rule(project, "dead", "Read `docs/gone.md`.", "d")
    admit_all(project)
    setattr(model, fault, True)

    assert audit("--apply", status=3) == {"dead": "review"}
    assert [note["rule"] for note in audit.document["notes"]] == ["dead-path"]
    assert project.get_states() == {"dead": "active"}


def test_audit_inconclusive_result_retires_nothing(project, model, audit):
    model.rates["d"] = 1
    write_rule(project, "dead", "This teaches d.", "d")
    admit_all(project)
    set_policy(project, trials=4)
    assert audit("--apply", status=0) == {"dead": "review"}
    assert (audit.rows["dead"]["verdict"], project.get_states()) == ("inconclusive", {"dead": "active"})


def test_audit_altered_ledger_runs_nothing(project, model):
    write_rule(project, "dead", "This teaches d.", "d")
    admit_all(project)
    entry = project.root / project.snapshot().ledger.entries[-1].path
    entry.write_bytes(entry.read_bytes().replace(b"Admit", b"Admix"))
    before = project.run_git("status", "--porcelain")

    project.run_capkit("audit", "--apply", status=1, rule="entry-altered")

    assert (model.calls, project.run_git("status", "--porcelain")) == (0, before)


def test_audit_rerun_does_not_retry_failed_confirmation(project, model, audit):
    for number in range(20):
        model.rates[f"k{number}"] = 0.9
        write_rule(project, f"lift-{number}", f"This teaches k{number}.", f"k{number}")
    admit_all(project)

    for number in range(3):
        audit("--apply", status=0)
        # Another library means new trials for all of them.
        write_rule(project, f"new-{number}", f"This teaches n{number}.", f"n{number}")
        admit_all(project)

    failed = {
        (stored.label.capability, stored.series)
        for stored in iter_stored_trials(project.repo)
        if stored.label.question == "confirm" and not stored.trial.passed
    }
    assert len(failed) == len({name for name, _ in failed}) > 5
    assert list(project.get_states().values()).count("retired") <= 2
