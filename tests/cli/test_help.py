import re
import shlex

import click
import pytest

from capkit.cli import HELP_SECTIONS, cli
from tests.support.command_list import iter_commands
from tests.support.command_reference import PAGE, get_help_text, render_reference

COMMANDS = {" ".join(path): command for path, command in iter_commands()}


def list_example_arguments(name):
    """Return the arguments after `capkit` in each example of the help of command `name`."""
    text = get_help_text(name.split(), COMMANDS[name]).replace("\\\n", " ")
    block = re.search(r"Examples?:(.*?)(\n\n|\Z)", text, re.DOTALL)
    assert block, f"`capkit {name} --help` has no example"
    plain = re.sub(r'"\$\(git .*?\)"', "COMMIT", block[1])
    return [shlex.split(example) for example in re.findall(r'\bcapkit (?!--)((?:"[^"\n]*"|[^\n,<>|)"])+)', plain)]


def parse_arguments(arguments):
    """Parse `arguments` with the options of the command that they name, without running it."""
    command, context = cli, click.Context(cli, **cli.context_settings)
    while isinstance(command, click.Group) and arguments and (subcommand := command.get_command(context, arguments[0])):
        command, arguments = subcommand, arguments[1:]
    command.make_parser(click.Context(command, context)).parse_args(arguments)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_short_summary_and_valid_example(name):
    assert re.fullmatch(r"[A-Z].*[^.]\.", COMMANDS[name].get_short_help_str(66))
    assert any(arguments[0] == name.split()[0] for arguments in list_example_arguments(name))
    for arguments in list_example_arguments(name):
        parse_arguments(arguments)


def test_help_lists_only_everyday_commands(git_repository):
    help_text = git_repository.run_capkit("--help", status=0, message="capkit --help-all").stdout
    listed = re.findall(r"^  ([a-z]+)  ", help_text, re.MULTILINE)
    assert listed[0] == "scan" and len(listed) <= 15


def test_help_all_groups_every_command_by_task(git_repository):
    help_text = git_repository.run_capkit("--help-all", status=0).stdout
    listed = re.findall(r"^(?:([^ ].*|  Examples):$|  ([a-z]+)  )", help_text, re.MULTILINE)
    expected = [word for title, names in HELP_SECTIONS.items() for word in (title, *names)]
    assert [title.strip() or name for title, name in listed] == ["Options", *expected, "Examples"]


def test_command_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == render_reference(), "run `make docs`"


@pytest.mark.parametrize(
    ("command_line", "suggestion"), [("chekc", "'check'"), ("inbox acept", "'accept'"), ("check --stagd", "--staged")]
)
def test_usage_error_typo_suggests_closest_name(git_repository, command_line, suggestion):
    assert suggestion in git_repository.run_capkit(*command_line.split(), status=2).stderr


@pytest.mark.parametrize("command_line", ["chekc", "check --stagd", "admit", "test --jobs many", "show"])
def test_usage_error_with_json_prints_document(git_repository, command_line):
    assert git_repository.run_capkit(*command_line.split(), "--json", status=2).rules == {"usage"}
