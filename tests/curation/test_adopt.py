import shutil

import pytest

from capkit.errors import InputError
from capkit.git.remote import validate_source_url
from tests.support.curation import REVIEWED, add_to_contract, create_active_capability, create_reviewed_capability
from tests.support.forging import forge_entry
from tests.support.project import Project
from tests.support.rules import OTHER, RULE, set_policy


def make_library(directory, agent, contract=REVIEWED):
    library = Project.create(directory)
    library.run_capkit("init", "--agent", agent.spec, "--no-hooks", status=0)
    set_policy(library, scopes="{organization: {signers: 1}}")
    create_reviewed_capability(library, f"{contract}scope: organization\n")
    return library


@pytest.fixture
def library(tmp_path, agent):
    return make_library(tmp_path / "the library", agent)


def run_adopt(project, library, *options, name="tests", commit="HEAD", status=0):
    commit = library.run_git("rev-parse", commit)
    return project.run_capkit("adopt", library.root, name, "--commit", commit, "--json", *options, status=status)


def test_adopt_creates_candidate_until_admitted(project, library, agent):
    library.run_capkit("retire", "tests", "--reason", "Gone later", status=0)
    assert run_adopt(project, library, status=1).rules == {"not-active"}

    provenance = run_adopt(project, library, commit="HEAD~").json["adopted_from"]

    assert provenance["commit"] == library.run_git("rev-parse", "HEAD~")
    assert provenance["roots"] == [library.snapshot().ledger.entries[0].id]
    assert (project.get_states(), agent.calls) == ({"tests": "candidate"}, 0)
    project.run_capkit("admit", "tests", status=0)
    assert agent.calls
    assert RULE in project.read("AGENTS.md")


def test_adopt_unresponsive_remote_times_out(project, monkeypatch):
    # This command replaces ssh, so no host is contacted.
    monkeypatch.setenv("GIT_SSH_COMMAND", "sh -c 'read -r line' --")
    monkeypatch.setenv("GIT_SSH_VARIANT", "simple")
    monkeypatch.setattr("capkit.git.remote.FETCH_TIMEOUT_SECONDS", 1)
    result = project.run_capkit(
        "adopt", "ssh://library.invalid/rules", "tests", "--commit", "a" * 40, "--json", status=3
    )
    assert (result.rules, project.get_states()) == ({"git-timeout"}, {})


def test_adopt_runs_no_command_and_drops_supersedes(project, library, tmp_path):
    create_active_capability(project, "port", OTHER, "8443")
    marker_file = tmp_path / "ran"
    trigger = f"invalidation_triggers:\n  - command: touch {marker_file}\n"
    add_to_contract(library, "tests", f"{trigger}supersedes: [port]")
    forge_entry(library, "amend", "tests", relies_on={"command": {f"touch {marker_file}": "0"}})

    [note] = run_adopt(project, library).json["notes"]
    project.run_capkit("check", status=0)
    project.run_capkit("route", "run the tests", status=0)

    assert note["rule"] == "runs-command"
    assert not marker_file.exists()
    assert project.snapshot().get_capability("tests").get_edges("supersedes") == ()


def test_adopt_requires_valid_organization_scope(project, library):
    create_active_capability(library, "port", OTHER, "8443")
    assert run_adopt(project, library, name="port", status=1).rules == {"scope-too-narrow"}

    add_to_contract(library, "port", "scope: organization")
    library.commit()
    assert run_adopt(project, library, name="port", status=1).rules == {"not-active"}

    forge_entry(library, "amend", "port")
    assert "too-few-counterexamples" in run_adopt(project, library, name="port", status=1).rules
    assert project.run_git("status", "--porcelain") == ""


def test_adopt_corrupt_ledger_is_refused(project, library):
    path = library.snapshot().get_deciding_entry("tests").path
    library.write(path, library.read(path).replace("Claim", "Admit"))
    library.commit()

    assert path in run_adopt(project, library, status=1).stdout
    assert project.get_states() == {}


def test_adopt_different_ledger_at_same_url_is_refused(project, library, agent):
    run_adopt(project, library)
    shutil.rmtree(library.root)
    other = make_library(library.root, agent)
    assert run_adopt(project, other, "--as", "newer", status=1).rules == {"unknown-root"}

    # A teammate's clone has only the pin that came with the capability.
    (project.repo.state_directory / "libraries.json").unlink()
    assert run_adopt(project, other, "--as", "newer", status=1).rules == {"unknown-root"}
    run_adopt(project, other, "--as", "newer", "--trust", other.snapshot().ledger.entries[0].id)


def test_adopt_unpinned_recovery_is_refused(project, library):
    run_adopt(project, library)
    library.run_capkit("keys", "new", status=0)
    library.run_capkit("ledger", "recover", "--reason", "The keys are lost", status=0)

    assert run_adopt(project, library, "--as", "newer", status=1).rules == {"unknown-root"}


@pytest.mark.parametrize(("commit", "status"), [("main", 2), ("abc1234", 2), ("0" * 39 + "1", 3)])
def test_adopt_requires_full_existing_commit(project, library, commit, status):
    project.run_capkit("adopt", library.root, "tests", "--commit", commit, status=status)
    assert project.get_states() == {}


@pytest.mark.parametrize(
    "source",
    [
        "",
        "--upload-pack=x",
        "ext::x",
        "fd::7",
        "http://example.com/library",
        "git://example.com/library",
        "ssh://-oProxyCommand=x/library",
        "https://user:word@example.com/library",
        "https://example.com/library\n",
        "no/such/folder",
    ],
)
def test_validate_source_url_rejects_unsafe_source(source):
    with pytest.raises(InputError):
        validate_source_url(source)


@pytest.mark.parametrize(
    "source", ["https://example.com/a/b.git", "git@example.com:a/b.git", "ssh://git@example.com:22/a", "file:///a b"]
)
def test_validate_source_url_accepts_common_forms(source):
    assert validate_source_url(source) == source


NEW_SENTENCE = "Then run `make docs`."


@pytest.fixture
def adopter(project, library):
    run_adopt(project, library)
    project.run_capkit("admit", "tests", status=0)
    return project


def update_library(library, text=f"{RULE} {NEW_SENTENCE}", check='contains: "make docs"'):
    path = "capabilities/tests/CAPABILITY.md"
    library.write(path, library.read(path).replace(RULE, text))
    library.write("capabilities/tests/guards/second.yaml", f"prompt: What comes next?\nexpect:\n  - {check}\n")
    forge_entry(library, "amend", "tests")


def list_statuses(project):
    return [change["status"] for change in project.run_capkit("adopt", "--list", "--json", status=0).json["changes"]]


def test_adopt_update_is_replayed_and_keeps_local_guard(adopter, library, agent):
    assert list_statuses(adopter) == ["current"]
    adopter.write_guard("tests", "local", "check")
    adopter.run_capkit("amend", "tests", "--reason", "One more guard", status=0)
    update_library(library)
    call_count = agent.calls
    adopter.run_capkit("adopt", "--list", status=0, message=f"+ {RULE} {NEW_SENTENCE}")
    assert agent.calls == call_count

    adopter.run_capkit("adopt", "--update", "tests", status=0)

    assert agent.calls > call_count and NEW_SENTENCE not in adopter.read("AGENTS.md")
    assert {guard.name for guard in adopter.snapshot().get_capability("tests").guards} >= {"local", "second"}
    adopter.run_capkit("admit", "tests", status=0)
    assert NEW_SENTENCE in adopter.read("AGENTS.md") and list_statuses(adopter) == ["current"]
    older_commit = library.run_git("rev-parse", "HEAD~")
    adopter.run_capkit("adopt", "--update", "tests", "--commit", older_commit, status=1, rule="not-offered")


def test_adopt_update_that_fails_replay_or_conflicts_writes_nothing(adopter, library):
    update_library(library, check='contains: "never said"')
    assert adopter.run_capkit("adopt", "--update", "tests", "--json", status=1).json["results"]
    assert adopter.run_git("status", "--porcelain") == ""

    path = "capabilities/tests/CAPABILITY.md"
    adopter.write(path, edited := adopter.read(path) + "Our own sentence.\n")
    adopter.run_capkit("adopt", "--update", "tests", status=1, rule="local-edits")
    assert adopter.read(path) == edited


def test_adopt_update_with_new_command_needs_commit(adopter, library, agent):
    update_library(library, check="run: make docs")
    call_count = agent.calls

    adopter.run_capkit("adopt", "--update", "tests", status=1, rule="runs-command", message="--commit")

    assert agent.calls == call_count


def test_adopt_retirement_is_taken_only_without_local_effect(adopter, library):
    library.run_capkit("retire", "tests", "--reason", "Models do it anyway", status=0)
    assert list_statuses(adopter) == ["retired"]
    adopter.run_capkit("adopt", "--update", "tests", status=1, rule="still-helps")
    assert adopter.get_states() == {"tests": "active"}

    adopter.write("AGENTS.md", adopter.read("AGENTS.md") + "\nThe tests run with make check.\n")
    adopter.commit()
    adopter.run_capkit("adopt", "--update", "tests", status=0)

    assert "Models do it anyway" in adopter.snapshot().get_deciding_entry("tests").body["reason"]
    assert adopter.snapshot().states == {"tests": "retired"}


def test_adopt_list_replaced_library_is_refused(adopter, library, agent):
    shutil.rmtree(library.root)
    make_library(library.root, agent)

    adopter.run_capkit("adopt", "--list", status=1, rule="unknown-root")
