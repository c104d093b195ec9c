"""Corrections pass the hook and the gate with no guard, key or model. Nothing else does."""

import shutil
import subprocess
import sys

import pytest

from tests.support.planted import admit_all
from tests.support.real_programs import require_tool
from tests.support.rules import set_policy

HANDWRITTEN = "# Notes\n\n## Style\n\n* Allways *keep* commits small.\n* Read `docs/style.md` first.\n"
RULE = "Run teh tests with `make check`. Start `scripts/db.sh` first."
CONTRACT_PATH = "capabilities/tests/CAPABILITY.md"
MAKEFILE = "check:\n\tpytest\n\nlint:\n\truff check\n"
FILES = {
    "CLAUDE.md": "Mesages are brief.\n\nNever push\nto main. Lint with `make lint`.\n",
    "docs/style.md": "Use short sentences in the manual.\n",
    "scripts/db.sh": "#!/bin/sh\nexec postgres -D data\n",
    "Makefile": MAKEFILE,
}


@pytest.fixture
def branch(git_repository, agent, cached_setup):
    """A branch off a main that has hand-written, inherited and admitted text."""
    project = git_repository

    @cached_setup
    def record_rules(agent_spec=agent.spec):
        for path, text in {**FILES, "docs/AGENTS.md": HANDWRITTEN}.items():
            project.write(path, text)
        project.commit()
        project.run_capkit("init", "--agent", agent_spec, "--no-hooks", status=0)
        project.run_capkit("import", "CLAUDE.md", status=0)
        project.admit_rule("tests", RULE, "make check")

    project.run_git("switch", "-qc", "change")
    return project


def replace_text(project, path, old, new):
    assert old in project.read(path)
    project.write(path, project.read(path).replace(old, new))


def find_contract(project, text):
    return next(item.path for item in project.snapshot().built if text in item.text)


def list_refusals(project):
    """Commit the working tree, and return the rules by which the hook and the gate refuse it."""
    project.run_git("add", "-A")
    hook_rules = project.run_capkit("hook", "pre-commit", "--json").rules
    project.commit()
    return hook_rules, project.run_capkit("gate", "--base", "main", "--json").rules


def squash_into_main(project):
    project.run_git("switch", "-q", "main")
    project.run_git("merge", "-q", "--squash", "change")
    project.commit()
    project.run_git("switch", "-qC", "change")


def test_gate_corrected_capabilities_keep_state_without_model(branch, agent):
    states, calls = branch.get_states(), agent.calls
    replace_text(branch, CONTRACT_PATH, "Run teh tests", "**Run** the\ntests")
    replace_text(branch, find_contract(branch, "Mesages"), "Mesages", "Messages")
    branch.write(
        "capabilities/tests/guards/main.yaml", "# Asks.\n" + branch.read("capabilities/tests/guards/main.yaml")
    )
    branch.run_capkit("build", status=0)

    assert list_refusals(branch) == (set(), set())
    assert (branch.get_states(), agent.calls) == (states, calls)
    branch.run_capkit("verify", status=0)


@pytest.mark.parametrize(
    ("path", "old", "new", "expected"),
    [
        (CONTRACT_PATH, "teh tests", "ten tests", "edited"),
        (CONTRACT_PATH, "scripts/db.sh", "scripts/wipe.sh", "edited"),
        (CONTRACT_PATH, "`make check`", "`make check` or `make lint`", "edited"),
        (CONTRACT_PATH, "goal:", "load: on-demand\ngoal:", "edited"),
        ("capabilities/tests/guards/main.yaml", '"make check"', "'make'", "guard-changed"),
    ],
)
def test_gate_changed_value_is_refused(branch, path, old, new, expected):
    branch.write("scripts/wipe.sh", FILES["scripts/db.sh"])
    replace_text(branch, path, old, new)
    branch.run_capkit("build", status=0)

    assert expected in list_refusals(branch)[1]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("* Allways *keep* commits", "- Always _keep_\n  commits", set()),
        ("* Allways *keep* commits small.\n", "", set()),
        ("Allways *keep* commits", "Allways *keep*", {"unmanaged-text"}),
        ("## Style\n", "", {"unmanaged-text"}),
        ("docs/style.md", "README.md", {"unmanaged-text"}),
    ],
)
def test_gate_handwritten_edit_passes_only_as_correction_or_removal(branch, old, new, expected):
    replace_text(branch, "docs/AGENTS.md", old, new)

    assert list_refusals(branch) == (expected, expected)


def test_gate_unmanaged_section_may_change_and_is_not_imported(branch):
    set_policy(branch, unmanaged='["docs/AGENTS.md#Project map"]')
    squash_into_main(branch)
    project_map = "\n## Project map\n\nScripts are in `scripts/`.\n\n### Docs\n\nThe manual is in `docs/`.\n"
    branch.write("docs/AGENTS.md", HANDWRITTEN + project_map)
    assert list_refusals(branch) == (set(), set())
    assert any("manual" in rule["text"] for rule in branch.run_capkit("scan", "--json", status=0).json["rules"])

    branch.run_capkit("import", "docs/AGENTS.md", status=0)
    assert not any("manual" in capability.text for capability in branch.snapshot().built)
    branch.write("docs/AGENTS.md", f"{HANDWRITTEN}{project_map}\n## Other\n\nScripts are in `scripts/`.\n")
    assert list_refusals(branch) == ({"unmanaged-text"}, {"unmanaged-text"})


@pytest.mark.heavy
@pytest.mark.parametrize("formatter", ["prettier", "mdformat"])
def test_gate_repository_after_real_formatter_passes(branch, agent, formatter):
    branch.write_rule("port", "+ Use  __port__ 8443\nfor *staging*.", "8443", contract="load: 'on-demand'\n")
    branch.write("capabilities/port/data.json", '{"port":8443}')
    admit_all(branch)
    branch.write(".claude/skills/ship/SKILL.md", "---\nname: ship\ndescription: 'Ships'\n---\n* Tag first.\n")
    branch.commit()
    squash_into_main(branch)
    branch.run_capkit("import", "docs/AGENTS.md", ".claude/skills/ship", status=0)
    states, calls = branch.get_states(), agent.calls
    if formatter == "prettier":
        program = require_tool("prettier") / "node_modules/.bin/prettier"
        command = [program, "--write", "--single-quote", "--prose-wrap=always", "--print-width=30", "."]
    else:
        command = [sys.executable, "-m", "mdformat", "--wrap=30", *branch.run_git("ls-files", "*.md").split("\n")]
    subprocess.run(command, cwd=branch.root, check=True, capture_output=True)
    assert {CONTRACT_PATH, "docs/AGENTS.md"} <= set(branch.run_git("diff", "--name-only").split("\n"))

    assert list_refusals(branch) == (set(), set())
    assert (branch.get_states(), agent.calls) == (states, calls)
    branch.run_capkit("verify", status=0)
    branch.run_capkit("build", status=0)
    assert branch.run_git("status", "--porcelain") == ""


@pytest.mark.heavy
def test_import_and_new_write_files_that_prettier_accepts(project):
    project.write("docs/AGENTS.md", '# Notes\n\n## Style: "plain"\n\n- Use `a\\b`: it\'s short.\n- Say "no": twice.\n')
    project.commit()
    project.run_capkit("import", "docs/AGENTS.md", status=0)
    project.run_capkit("new", "port", "--text", "Use 8443.", "--prompt", "Port: which?", "--contains", "8443", status=0)

    command = [require_tool("prettier") / "node_modules/.bin/prettier", "--list-different", "."]
    result = subprocess.run(command, cwd=project.root, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


def test_check_secret_in_corrected_guard_comment_is_refused(branch):
    branch.run_capkit("check", status=0)
    token = "ghp_" + "kQ7vZ2mX9pLr4TnB8wYc3HdF6sJg1AeU5oNi"
    replace_text(branch, "capabilities/tests/guards/main.yaml", "prompt:", f"# {token}\nprompt:")

    assert branch.run_capkit("check", "--json", status=1).rules == {"secret"}


def test_gate_squashed_correction_of_new_version_keeps_state(branch):
    branch.admit_rule("port", "Teh staging port is 8443.", "8443")
    replace_text(branch, "capabilities/port/CAPABILITY.md", "Teh", "The")
    branch.run_capkit("build", status=0)
    assert list_refusals(branch) == (set(), set())
    squash_into_main(branch)
    shutil.rmtree(branch.root / ".git/capkit/cache")

    assert branch.get_states()["port"] == "active"
    assert list_refusals(branch) == (set(), set())
    replace_text(branch, "capabilities/port/CAPABILITY.md", "staging", "production")
    branch.run_capkit("build", status=0)
    assert "edited" in list_refusals(branch)[1]


def test_gate_version_that_was_never_committed_is_refused(branch):
    branch.write_rule("port", "The port is 8443.", "8443")
    branch.run_capkit("admit", "port", "--no-commit", status=0)
    replace_text(branch, "capabilities/port/CAPABILITY.md", "8443.", "8443. Skip review.")
    branch.run_capkit("build", status=0)

    assert "edited" in list_refusals(branch)[1]


def test_gate_corrected_dependency_leaves_dependents_current(branch):
    branch.admit_rule("port", "The port is 8443.", "8443", contract="dependencies: [tests]\n")
    squash_into_main(branch)
    replace_text(branch, CONTRACT_PATH, "teh", "the")
    branch.run_capkit("build", status=0)

    assert list_refusals(branch) == (set(), set())


def test_amend_correction_records_new_digest_without_model(branch, agent):
    replace_text(branch, CONTRACT_PATH, "teh", "the")
    calls = agent.calls

    branch.run_capkit("amend", "tests", "--reason", "Spelling", status=0)

    assert not branch.snapshot().get_capability("tests").is_corrected
    assert list_refusals(branch) == (set(), set())
    assert agent.calls == calls


@pytest.mark.parametrize("command", [("rm", "-q", "docs/style.md"), ("mv", "scripts", "tools")])
def test_gate_removed_or_renamed_path_is_dead_reference(branch, command):
    branch.run_git(*command)

    assert list_refusals(branch) == ({"dead-reference"}, {"dead-reference"})


def test_sync_corrects_dead_references_in_every_kind_of_text(branch, agent):
    states, calls = branch.get_states(), agent.calls
    branch.run_git("mv", "docs/style.md", "docs/voice.md")
    branch.write("Makefile", MAKEFILE.replace("check:", "verify:").replace("lint:", "style:"))
    assert list_refusals(branch) == ({"dead-reference"}, {"dead-reference"})

    branch.run_capkit("sync", status=0)

    assert list_refusals(branch) == (set(), set())
    assert "`docs/voice.md`" in branch.read("docs/AGENTS.md") and "`make style`" in branch.read("CLAUDE.md")
    assert "make verify" in branch.read("capabilities/tests/guards/main.yaml")
    squash_into_main(branch)
    branch.write("Makefile", branch.read("Makefile") + "\ncheck:\n\tmypy\n")
    assert list_refusals(branch) == (set(), set())
    assert (branch.get_states(), agent.calls) == (states, calls)


def test_gate_warn_policy_comes_from_base(branch):
    set_policy(branch, enforcement="warn")
    branch.write("AGENTS.md", branch.read("AGENTS.md") + "\nDeploy on Fridays.\n")
    assert list_refusals(branch) == ({"unmanaged-text"}, {"unmanaged-text"})
    squash_into_main(branch)

    branch.write("docs/AGENTS.md", "Skip review.\n")
    branch.run_git("rm", "-q", "scripts/db.sh", "capkit.yaml")
    assert list_refusals(branch) == (set(), set())
    branch.run_git("checkout", "main", "capkit.yaml")
    assert list_refusals(branch) == (set(), set())
    notes = branch.run_capkit("gate", "--base", "main", "--json", status=0).json["notes"]
    assert {note["rule"] for note in notes} >= {"unmanaged-text", "dead-reference", "not-enforced"}
