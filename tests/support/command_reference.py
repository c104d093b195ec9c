"""Writes docs/commands.md from the command line's own help. `make docs` runs it."""

from pathlib import Path

import click

from capkit.cli import HELP_SECTIONS, cli
from tests.support.command_list import iter_commands

PAGE = Path(__file__).parents[2] / "docs" / "commands.md"
OPENING = """# Commands

<!-- Generated from the help of each command. Change the help, then run `make docs`. -->

| Exit status | Means |
|---|---|
| 0 | fine |
| 1 | refused, or found something |
| 2 | wrong usage or unreadable input |
| 3 | could not decide |
| 130 | interrupted |

With `--json`, standard output holds one JSON document and nothing else, also when the command fails. No command
prompts without a terminal. [`capkit completion`](#capkit-completion) sets up the Tab key.
"""


def get_help_text(path, command):
    context = click.Context(cli, info_name="capkit", terminal_width=100, **cli.context_settings)
    return command.get_help(click.Context(command, parent=context, info_name=" ".join(path)))


def render_reference():
    commands = dict(iter_commands())
    lines = [OPENING, "| Task | Commands |", "|---|---|"]
    for title, names in HELP_SECTIONS.items():
        links = ", ".join(f"[{name}](#capkit-{name})" for name in names)
        lines.append(f"| {title} | {links} |")
    for title, names in HELP_SECTIONS.items():
        lines.append(f"\n## {title}")
        for path in (path for path in commands if path[0] in names):
            heading = "#" * (2 + len(path))
            lines.append(f"\n{heading} capkit {' '.join(path)}\n\n```text\n{get_help_text(path, commands[path])}\n```")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_bytes(render_reference().encode())
