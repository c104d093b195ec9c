"""Enumerate the CLI's commands, so that tests over this list also cover commands added later."""

import click

from capkit.cli import cli

# It names no path, so a copy of a repository continues the stored trials.
AGENT = "command:cat AGENTS.md"
# A value for each argument or option that some command requires, by its name.
REQUIRED = {
    "checks": "[]",
    "file": "kept-trials",
    "into": "tests",
    "key": "maintainer@example.com",
    "kind": "correction",
    "name": "tests",
    "names": "tests",
    "note": "Ran pytest, café",
    "pattern": "style",
    "reason": "It is time",
    "shell": "bash",
    "source": "review-9",
    "target": "tests",
}
# Optional arguments without which a command would do nothing.
EXTRA_ARGUMENTS = {
    "adopt": ["review-9", "tests", "--commit", "0" * 40],
    "doctor": ["--offline"],
    "gate": ["--base", "main"],
    "hook session-end": ["--transcript", "session.jsonl"],
    "propose": ["style"],
    "record": ["costs.csv"],
    "route": ["run the tests"],
    "run": ["--list"],
    "show": ["tests"],
}


def iter_commands(command=cli, path=()):
    """Yield the path and the object of each command and group under `command`."""
    context = click.Context(command)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        subcommand = command.get_command(context, name)
        yield (*path, name), subcommand
        yield from iter_commands(subcommand, (*path, name))


def has_option(command, option):
    return any(option in parameter.opts for parameter in command.params)


def list_command_lines(*, as_json):
    """A well-formed command line for each command, by its name."""
    lines = {}
    for path, command in iter_commands():
        if isinstance(command, click.Group) and not command.invoke_without_command:
            continue
        name, words = " ".join(path), list(path)
        for parameter in (parameter for parameter in command.params if parameter.required):
            words += parameter.opts[:1] if isinstance(parameter, click.Option) else []
            words.append(REQUIRED[parameter.name])
        words += ["--agent", AGENT] if has_option(command, "--agent") else []
        words += ["--json"] if as_json and has_option(command, "--json") else []
        lines[name] = words + EXTRA_ARGUMENTS.get(name, [])
    return lines
