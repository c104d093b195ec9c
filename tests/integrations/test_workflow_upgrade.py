"""The generated workflows' versions, events and secrets, and upgrading the workflows of 0.2.0."""

import difflib
import json
import re
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from capkit.integrations.github_actions import ACTIONS, find_hmac_key, list_install_commands
from capkit.library.config import Config
from tests.support.runner import CHECKOUT, read_steps

GATE, AUDIT = ".github/workflows/capkit-gate.yml", ".github/workflows/capkit-audit.yml"
RELEASED_WORKFLOWS = Path(__file__).parent / "workflows_0_2_0"
SOURCE_URL = "git+https://example.com/team/capkit.git"


def read_released_workflow(path):
    return (RELEASED_WORKFLOWS / Path(path).name).read_text()


def parse_workflow(text):
    return YAML(typ="safe").load(text)


def run_upgrade(project, *options, status=0):
    return project.run_capkit("ci", "workflows", "--upgrade", "--json", *options, status=status)


def test_gate_workflow_runs_on_base_change_with_current_versions(project):
    inputs = {name: value for step in read_steps(project.root / GATE) for name, value in step.get("with", {}).items()}

    assert (inputs["python-version"], inputs["node-version"]) == ("3.15", "26")
    assert "edited" in parse_workflow(project.read(GATE))["on"]["pull_request"]["types"]


@pytest.mark.parametrize("name", ["ANTHROPIC_AUTH_TOKEN", "CODEX_ACCESS_TOKEN", "GOOGLE_CLOUD_ACCESS_TOKEN"])
def test_adapter_key_variable_is_passed_and_seals_trials(project, name):
    assert all(f"{name}: ${{{{ secrets.{name} }}}}" in project.read(path) for path in (GATE, AUDIT))
    assert find_hmac_key({name: "value"}) == b"value"


def test_install_commands_claude_code_allows_only_its_install_script():
    [command] = list_install_commands(Config(("claude-code", "codex")))

    assert re.findall(r"--allow-scripts=(\S+)", command) == ["@anthropic-ai/claude-code"]


def test_repository_workflows_use_current_action_pins():
    paths = [CHECKOUT / "action.yml", CHECKOUT / "docs/ci.md", *CHECKOUT.glob(".github/workflows/*.yml")]
    pins = {pin for path in paths for pin in re.findall(r"uses: actions/([a-z-]+)\S*@(.*)", path.read_text())}

    assert pins == set(ACTIONS.items())


def test_upgrade_released_workflows_equal_generated_workflows(project):
    expected = {path: parse_workflow(project.read(path)) for path in (GATE, AUDIT)}
    for path in expected:
        project.write(path, read_released_workflow(path))

    assert run_upgrade(project).json["written"] == [AUDIT, GATE]

    assert {path: parse_workflow(project.read(path).replace(" --share-caps", "")) for path in expected} == expected
    assert run_upgrade(project).json["written"] == []


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_upgrade_edited_workflow_keeps_every_user_line(project, newline):
    project_python = '      - uses: actions/setup-python@v6\n        with:\n          python-version: "3.12" # ours\n\n'
    edited = (
        read_released_workflow(GATE)
        .replace("ubuntu-24.04", "[self-hosted,   linux]  # größer")
        .replace("      - name: Install the sandbox\n", f"{project_python}      - name: Install the sandbox\n")
        .replace("          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}\n", "          OPENAI_BASE_URL: ours\n")
        .replace("de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2", "v7")
    )
    path = ".github/workflows/renamed.yaml"
    project.write(path, edited.replace("\n", newline))

    assert run_upgrade(project).json["written"] == [path]

    upgraded = project.read(path)
    difference = difflib.ndiff(edited.splitlines(), upgraded.split(newline))
    removed = [line[2:].strip() for line in difference if line.startswith("- ")]
    assert [line for line in removed if not re.search("@[0-9a-f]{40}", line)] == ['python-version: "3.12"']
    assert "OPENAI_API_KEY" not in upgraded and upgraded.count("\n") == upgraded.count(newline)


@pytest.mark.parametrize(
    "options",
    [
        " # ours",
        "\n    branches: [main]",
        "\n    types: [opened, labeled]",
        "\n    types:\n      - opened\n      - labeled",
    ],
)
def test_upgrade_custom_pull_request_options_adds_edited_type(project, options):
    project.write(GATE, read_released_workflow(GATE).replace("  pull_request:\n", f"  pull_request:{options}\n"))

    run_upgrade(project)

    types = parse_workflow(project.read(GATE))["on"]["pull_request"]["types"]
    assert {"edited", "opened"} <= set(types) and ("labeled" in types) == ("labeled" in options)


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ('python-version: "3.12"', "python-version-file: .python-version", "manual-upgrade"),
        ("  pull_request:\n", "  pull_request: {branches: [main]}\n", "manual-upgrade"),
        ("permissions:", "permissions: [", "bad-workflow"),
    ],
)
def test_upgrade_unsupported_edit_is_kept_and_reported(project, old, new, rule):
    project.write(GATE, read_released_workflow(GATE).replace(old, new))

    [finding] = run_upgrade(project, status=1).json["findings"]

    assert (finding["rule"], finding["path"]) == (rule, GATE) and finding["line"] > 1
    assert new in project.read(GATE)


def test_upgrade_source_option_replaces_pinned_commit(project):
    pinned = f"vars.CAPKIT_SOURCE || '{SOURCE_URL}@{'a' * 40}' }}"
    project.write(GATE, read_released_workflow(GATE).replace("vars.CAPKIT_SOURCE }", pinned))

    run_upgrade(project, "--source", f"{SOURCE_URL}@{'b' * 40}")

    assert pinned.replace("a" * 40, "b" * 40) in project.read(GATE)


def test_gate_force_push_event_names_the_cause(project, tmp_path, monkeypatch):
    (tmp_path / "event.json").write_text(
        json.dumps({"before": "a" * 40, "after": project.run_git("rev-parse", "HEAD")})
    )
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event.json"))
    monkeypatch.setenv("GITHUB_EVENT_NAME", "push")

    assert "force-push" in project.run_capkit("gate", "--github", status=2, rule="unknown-revision").output
