"""Parameter parsing that every command shares."""

import click
import pytest

from capkit.cli.options import CAPABILITY_ID
from capkit.library.layout import parse_capability_id
from tests.support.command_list import iter_commands
from tests.support.rules import RULE


@pytest.mark.parametrize(
    "reference",
    [
        "tests",
        "tests/",
        "capabilities/tests",
        "./capabilities/tests/",
        "../capabilities/tests/CAPABILITY.md",
        "/srv/capabilities/app/capabilities/tests",
        "capabilities\\tests\\",
    ],
)
def test_parse_capability_id_path_returns_id(reference):
    assert parse_capability_id(reference) == "tests"


@pytest.mark.parametrize("reference", ["", "../tests", "docs/tests", "capabilities/shard.json", "capabilities/a/b"])
def test_parse_capability_id_other_value_is_unchanged(reference):
    assert parse_capability_id(reference) == reference


def test_id_parameters_all_use_shared_type():
    id_parameters = {
        (" ".join(path), parameter.name): parameter.type
        for path, command in iter_commands()
        for parameter in command.params
        if "ID" in (parameter.metavar or "")
    }

    assert len(id_parameters) > 25
    assert [name for name, parameter_type in id_parameters.items() if parameter_type is not CAPABILITY_ID] == []


def test_commands_directory_path_resolves_to_capability(project):
    project.run_capkit("new", "capabilities/tests/", "--text", RULE, "--prompt", "Test it", "--contains", "x", status=0)

    assert (project.root / "capabilities/tests/CAPABILITY.md").is_file()
    for command in ("show", "graph", "log"):
        expected = project.run_capkit(command, "tests", "--json").output
        assert project.run_capkit(command, "./capabilities/tests/CAPABILITY.md", "--json").output == expected


def test_single_valued_options_repeated_exit_with_usage_error(project):
    options = [
        (path, option.opts[0])
        for path, command in iter_commands()
        for option in command.params
        if isinstance(option, click.Option) and not (option.is_flag or option.multiple)
    ]

    assert len(options) > 50
    for path, name in options:
        result = project.run_capkit(*path, name, "1", f"{name}=2", status=2)
        assert f"Option '{name}' takes one value, but was given 2 times" in result.output


def test_init_repeated_agent_configures_each_agent_once(git_repository):
    result = git_repository.run_capkit(
        "init", "--agent", "claude-code", "--agent", "gemini", "--agent", "gemini", "--json", status=0
    )

    assert result.json["agents"] == ["claude-code", "gemini"]
    assert "- claude-code" in git_repository.read("capkit.yaml").partition("targets:")[2]
    rerun = git_repository.run_capkit("init", "--agent", "codex", "--agent", "gemini", "--json", status=2)
    assert rerun.rules == {"already-configured"}


@pytest.mark.parametrize(
    "arguments",
    [
        "route --hook --budgt 5",
        "route --budget many --hook",
        "route --hook one two",
        "route --hook=yes",
        "route --hook --budget 1 --budget 2",
        "rout --hook",
        "--json route --hook",
    ],
)
def test_route_hook_usage_error_exits_1(project, arguments):
    result = project.run_capkit(*arguments.split(), status=1)

    assert "Error: " in result.output


@pytest.mark.parametrize("arguments", ["route task --budgt 5", "init --hook"])
def test_usage_error_outside_prompt_hook_exits_2(project, arguments):
    assert "No such option" in project.run_capkit(*arguments.split(), status=2).output
