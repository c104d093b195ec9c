import pytest

from capkit.ledger.signer import generate_signer, set_default_signer
from tests.support.curation import add_to_contract
from tests.support.forging import forge_entry
from tests.support.rules import OTHER, RULE, no_effect, set_policy
from tests.support.team import add_remote, clone_remote, try_git


def push_to_origin(project, *arguments):
    return try_git(project, "push", "origin", *arguments)


def assert_refused(result, rule):
    assert result.status == 1 and f"[{rule}]" in result.output, result.output


def test_pre_push_candidate_is_refused_only_on_main(remote, project_with_hooks):
    project_with_hooks.write_rule("tests", RULE, "make check")
    project_with_hooks.commit()
    project_with_hooks.write("capabilities/tests/CAPABILITY.md", "The working tree plays no part.")

    result = push_to_origin(project_with_hooks, "main:change")

    assert result.status == 0 and "tests: helps" in result.output
    assert_refused(push_to_origin(project_with_hooks, "main"), "not-admitted")


def test_pre_push_local_receipts_pass_with_note(remote, project_with_hooks):
    project_with_hooks.write_rule("tests", RULE, "make check", receipts=0)
    project_with_hooks.commit()
    assert_refused(push_to_origin(project_with_hooks, "main:change"), "too-few-receipts")
    for source in ("CI run 41", "review 7"):
        project_with_hooks.run_capkit(
            "observe", "Ran pytest", "--kind", "revert", "--source", source, "--pattern", "tests", status=0
        )

    result = push_to_origin(project_with_hooks, "main:change")

    assert result.status == 0 and "tests: helps" in result.output and "[receipts-unpublished]" in result.output


def test_pre_push_unpublished_authority_receipt_is_noted(remote, project_with_hooks):
    set_policy(project_with_hooks, authority="{advice: {receipts: 3}}")
    project_with_hooks.run_git("push", "-q", "--no-verify")
    project_with_hooks.write_rule("tests", RULE, "make check", contract="authority: advice\n")
    project_with_hooks.commit()
    project_with_hooks.run_capkit(
        "observe", "Ran pytest", "--kind", "revert", "--source", "review 7", "--pattern", "tests", status=0
    )

    result = push_to_origin(project_with_hooks, "main:change")

    assert result.status == 0 and "[receipts-unpublished]" in result.output


def test_pre_push_branch_allows_pending_admin_review(remote, project_with_hooks):
    set_policy(project_with_hooks, scopes="{organization: {signers: 1, counterexamples: 0, failure_modes: 0}}")
    reviewer = generate_signer(project_with_hooks.repo)
    project_with_hooks.run_capkit(
        "keys", "add", reviewer.public.line, "--name", "reviewer@example.com", "--role", "admit", status=0
    )
    project_with_hooks.run_git("push", "-q", "--no-verify")
    set_default_signer(project_with_hooks.repo, reviewer)
    project_with_hooks.write_rule("tests", RULE, "make check", contract="scope: organization\npermissions: [network]\n")
    project_with_hooks.commit()
    assert_refused(push_to_origin(project_with_hooks, "main:change"), "permission-review")

    add_to_contract(project_with_hooks, "tests", "side_effects: []")
    project_with_hooks.commit()
    project_with_hooks.run_capkit("approve", "tests", status=0)
    result = push_to_origin(project_with_hooks, "main:change")

    assert result.status == 0 and "an admin must review" in result.output


def test_pre_push_unsigned_config_is_refused_only_on_main(git_repository):
    git_repository.write("ask.sh", "cat AGENTS.md\n")
    git_repository.commit()
    git_repository.run_capkit("init", "--agent", "command:sh ask.sh", status=0)
    add_remote(git_repository)
    git_repository.run_git("push", "-q", "origin", "main")
    for path, line in (("ask.sh", "echo Done\n"), ("capkit.yaml", "policy:\n  trials: 30\n")):
        git_repository.write(path, git_repository.read(path) + line)
        git_repository.commit()
        assert push_to_origin(git_repository, "main:change").status == 0
        assert "[unsigned-" in push_to_origin(git_repository, "main").output


def test_pre_push_replays_every_ref(remote, project_with_hooks, agent):
    project_with_hooks.run_git("branch", "a-fine")
    project_with_hooks.run_git("switch", "-qc", "b-useless")
    no_effect(project_with_hooks, agent)
    project_with_hooks.commit()

    assert_refused(push_to_origin(project_with_hooks, "a-fine", "b-useless"), "no-effect")
    assert remote.run_git("branch", "--format=%(refname:short)") == "main"


def test_pre_push_outage_blocks_only_main(remote, project_with_hooks, agent):
    project_with_hooks.admit_rule("tests", RULE, "make check")
    agent.behave(fails=True)
    assert push_to_origin(project_with_hooks, "main:change").status == 0
    assert_refused(push_to_origin(project_with_hooks, "main"), "invalid")
    agent.behave()
    assert push_to_origin(project_with_hooks, "main").status == 0


def test_pre_push_branch_without_api_key_passes(git_repository):
    git_repository.run_capkit("init", "--agent", "openai:some-model", status=0)
    add_remote(git_repository)
    assert push_to_origin(git_repository, "main").status == 0
    git_repository.write_rule("tests", RULE, "make check")
    git_repository.commit()

    result = push_to_origin(git_repository, "main:change")

    assert result.status == 0 and "invalid" not in result.output
    [line] = [line for line in result.output.splitlines() if "API key" in line]
    assert "will run in CI" in line and "[replay-pending]" in line


@pytest.mark.parametrize("branch", ["main", "trunk"])
def test_pre_push_first_push_requires_admissions(project_with_hooks, agent, branch):
    project_with_hooks.run_git("branch", "-M", branch)
    add_remote(project_with_hooks)
    project_with_hooks.write_rule("tests", RULE, "make check")
    project_with_hooks.commit()
    assert_refused(push_to_origin(project_with_hooks, branch), "not-admitted")

    project_with_hooks.run_capkit("admit", "tests", status=0)
    calls = agent.calls

    assert push_to_origin(project_with_hooks, branch).status == 0
    assert agent.calls == calls


def test_pre_push_tags_and_unrelated_branches_pass(remote, project_with_hooks, agent):
    project_with_hooks.run_git("tag", "-am", "A release", "v1")
    project_with_hooks.run_git("switch", "-q", "--orphan", "pages")
    project_with_hooks.commit()
    assert push_to_origin(project_with_hooks, "pages", "v1", "main@{0 seconds ago}:refs/heads/copy").status == 0
    assert push_to_origin(project_with_hooks, ":pages").status == 0
    assert_refused(push_to_origin(project_with_hooks, ":main"), "ledger-deleted")
    assert agent.calls == 0


def test_pre_push_conflicting_branch_is_evaluated(remote, project_with_hooks):
    project_with_hooks.run_git("branch", "change")
    project_with_hooks.write("README.md", "One.\n")
    project_with_hooks.commit()
    project_with_hooks.run_git("push", "-q")
    project_with_hooks.run_git("switch", "-q", "change")
    project_with_hooks.write("README.md", "Another.\n")
    project_with_hooks.write_rule("tests", RULE, "make check")
    project_with_hooks.commit()

    result = push_to_origin(project_with_hooks, "change")

    assert result.status == 0 and "[merge-conflict]" in result.output and "tests: helps" in result.output


def test_pre_push_force_dropping_entries_is_refused(project, remote):
    teammate = clone_remote(remote, "teammate")
    teammate.run_capkit("init", status=0)
    project.admit_rule("tests", RULE, "make check")
    project.run_git("push", "-q")

    assert_refused(push_to_origin(teammate, "--force", "main"), "fetch-first")
    teammate.run_git("fetch", "-q")
    assert_refused(push_to_origin(teammate, "--force", "main"), "entry-removed")


def test_pre_push_fork_sync_needs_no_model(project, remote, agent):
    contributor = clone_remote(remote, "contributor")
    contributor.run_git("remote", "rename", "origin", "upstream")
    fork = type(remote)(remote.root.with_name("fork.git"))
    remote.run_git("clone", "-q", "--bare", ".", fork.root)
    contributor.run_git("remote", "add", "-f", "origin", fork.root)
    contributor.run_capkit("init", status=0)
    project.admit_rule("tests", RULE, "make check")
    project.run_git("push", "-q")
    contributor.run_git("pull", "-q", "upstream", "main")
    agent.behave(fails=True)

    assert push_to_origin(contributor, "main").status == 0


@pytest.fixture
def server(remote):
    remote.run_capkit("hook", "install", status=0)
    return remote


def test_pre_receive_checks_main_without_running_commands(project, server, agent, tmp_path):
    marker = tmp_path / "ran"
    contract = f"invalidation_triggers:\n  - command: touch {marker}\n"
    project.write_rule("tests", RULE, contract=contract)
    project.write_guard("tests", "main", f"touch {marker}", check="run")
    project.commit()
    assert_refused(push_to_origin(project, "main"), "not-admitted")
    assert push_to_origin(project, "main:change").status == 0

    forge_entry(project, "admit", "tests")

    result = push_to_origin(project, "main")
    assert result.status == 0, result.output
    assert agent.calls == 0 and not marker.exists()
    server.run_git("fsck", "--no-dangling")


def test_pre_receive_removed_entry_is_refused(project, server):
    project.admit_rule("port", OTHER, "8443")
    assert push_to_origin(project, "main").status == 0
    accepted = server.run_git("rev-parse", "main")

    assert_refused(push_to_origin(project, "--force", "main~:main"), "entry-removed")
    assert_refused(push_to_origin(project, "--force", "main~2:main"), "entry-removed")
    project.run_git("revert", "--no-edit", "HEAD")
    assert_refused(push_to_origin(project, "main"), "entry-removed")
    assert server.run_git("rev-parse", "main") == accepted


def test_pre_receive_first_push_is_checked(project):
    add_remote(project).run_capkit("hook", "install", status=0)
    project.write_rule("tests", RULE)
    project.commit()
    assert_refused(push_to_origin(project, "main"), "no-guard")
    assert push_to_origin(project, "main~:refs/heads/main").status == 0
