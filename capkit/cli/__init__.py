"""The `capkit` command: look up a subcommand, run it, and convert its errors to output and an exit code."""

import atexit
import contextlib
import gc
import importlib
import io
import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterator

import click

from capkit import __version__
from capkit.cli.output import exit_with_error, print_findings, print_usage_error
from capkit.errors import CapkitError, translate_system_error
from capkit.git.repository import Repository, enable_query_cache
lazy from capkit.integrations.hook_install import find_inactive_hooks


@contextlib.contextmanager
def convert_termination_to_interrupt() -> Iterator[None]:
    """Handle SIGTERM and SIGHUP like Ctrl-C, so that no agent process outlives a cancelled job or closed terminal."""
    signals = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    is_main_thread = threading.current_thread() is threading.main_thread()
    # An ignored signal, as under nohup, stays ignored.
    handled_signals = [number for number in signals if is_main_thread and signal.getsignal(number) == signal.SIG_DFL]
    for number in handled_signals:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in handled_signals:
            signal.signal(number, signal.SIG_DFL)


# The module defines command NAME as `NAME_command`.
_COMMANDS_BY_MODULE = {
    "admit": ("admit", "amend", "approve", "reverify", "retire", "quarantine", "restore", "waive"),
    "audit": ("audit",),
    "curation": ("merge", "promote", "adopt"),
    "draft": ("draft", "new"),
    "gate": ("ci", "gate", "propose"),
    "hook": ("hook", "check"),
    "inbox": ("observe", "mine", "inbox"),
    "ledger": ("keys", "ledger", "configure"),
    "policy": ("policy",),
    "query": ("list", "show", "log", "graph", "verify"),
    "report": ("record", "report", "bench"),
    "route": ("route", "build", "sync", "mcp"),
    "run": ("run", "autonomy"),
    "scan": ("scan",),
    "setup": ("init", "eject", "import", "doctor", "completion", "demo"),
    "test": ("test", "trials"),
}
# These repair or report the hooks themselves, or are run by another program.
_COMMANDS_WITHOUT_HOOK_CHECK = ("init", "hook", "doctor", "eject", "demo", "completion", "route", "mcp", "ci")
HELP_SECTIONS = {
    "Set up": ("scan", "demo", "init", "import", "doctor", "completion", "eject"),
    "Collect and draft": ("observe", "mine", "inbox", "draft", "new", "sync"),
    "Test and admit": ("check", "test", "trials", "propose", "admit", "amend", "approve", "build", "gate"),
    "Maintain the library": ("audit", "retire", "quarantine", "restore", "reverify", "merge", "promote", "adopt"),
    "Inspect": ("list", "show", "log", "graph", "verify"),
    "Route and run": ("route", "mcp", "run", "autonomy"),
    "Measure": ("record", "report", "bench"),
    "Administer": ("keys", "configure", "policy", "ledger", "waive", "hook", "ci"),
}
# What `--help` lists, in the order of use. `--help-all` lists `HELP_SECTIONS`.
_EVERYDAY_SECTIONS = {
    "Start": ("scan", "init", "doctor"),
    "Shrink your instruction files": ("draft", "audit", "retire"),
    "Add or change a rule": ("observe", "new", "sync", "test", "admit", "gate"),
    "Inspect": ("list", "show", "report"),
}


def reject_repeated_options(context: click.Context, arguments: list[str]) -> None:
    """Raise a usage error if `arguments` repeat a single-valued option, of which click would keep the last value."""
    command = context.command
    _, remaining, parameters = command.make_parser(context).parse_args(list(arguments))
    for option, count in Counter(parameters).items():
        if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            name = option.opts[0]
            raise click.BadOptionUsage(name, f"Option '{name}' takes one value, but was given {count} times.", context)
    if isinstance(command, click.Group) and remaining and (subcommand := command.get_command(context, remaining[0])):
        reject_repeated_options(click.Context(subcommand, context, remaining[0], resilient_parsing=True), remaining[1:])


@contextlib.contextmanager
def convert_prompt_hook_usage_errors(context: click.Context) -> Iterator[None]:
    """Exit with status 1 on a usage error in `route --hook`, because Claude Code blocks the prompt on status 2."""
    try:
        yield
    except click.UsageError as error:
        if context.meta["prompt_hook"]:
            raise click.ClickException(error.format_message()) from error
        raise


class LazyCommandGroup(click.Group):
    """A group that imports a subcommand's module only when the subcommand is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in HELP_SECTIONS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module_name = next(name for name, commands in _COMMANDS_BY_MODULE.items() if cmd_name in commands)
        command: click.Command = getattr(importlib.import_module(f"capkit.cli.{module_name}"), f"{cmd_name}_command")
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            name, command, arguments = super().resolve_command(ctx, args)
        except click.NoSuchCommand as error:
            raise click.NoSuchCommand(error.command_name, possibilities=self.list_commands(ctx), ctx=ctx) from None
        if command and not ctx.resilient_parsing:
            reject_repeated_options(click.Context(command, ctx, name, resilient_parsing=True), arguments)
        return name, command, arguments

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        command_name = next((argument for argument in args if not argument.startswith("-")), None)
        is_other_command = command_name != "route" and command_name in self.list_commands(ctx)
        ctx.meta["prompt_hook"] = not is_other_command and any(word.partition("=")[0] == "--hook" for word in args)
        with convert_prompt_hook_usage_errors(ctx):
            return super().parse_args(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in ctx.meta.get("help_sections", _EVERYDAY_SECTIONS).items():
            commands = {name: command for name in names if (command := self.get_command(ctx, name))}
            with formatter.section(title):
                formatter.write_dl(
                    [(name.ljust(10), command.get_short_help_str(66)) for name, command in commands.items()]
                )

    def invoke(self, ctx: click.Context) -> object:
        # A usage error can occur before `--json` is parsed.
        has_json_flag = "--json" in ctx.args
        try:
            with convert_prompt_hook_usage_errors(ctx):
                return super().invoke(ctx)
        except click.UsageError as error:
            if has_json_flag:
                print_usage_error(error)
            raise
        except CapkitError as error:
            exit_with_error(error)
        except BrokenPipeError:
            raise
        except (OSError, UnicodeEncodeError, MemoryError, RuntimeError) as error:
            if capkit_error := translate_system_error(error):
                exit_with_error(capkit_error)
            raise
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Finished work is kept; run the command again to continue.", err=True)
            sys.exit(130)


_EXAMPLES = """\b
Examples:
  capkit scan          see which of your rules agents follow; needs no set-up
  capkit admit --help  show a command's options and examples
  capkit --help-all    list every command
"""


def _show_all_commands(context: click.Context, _option: click.Parameter, is_requested: bool) -> None:
    if is_requested and not context.resilient_parsing:
        context.meta["help_sections"] = HELP_SECTIONS
        click.echo(context.get_help())
        context.exit()


@click.group("capkit", cls=LazyCommandGroup, epilog=_EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="capkit")
@click.option("--help-all", is_flag=True, expose_value=False, callback=_show_all_commands, help="List every command.")
@click.pass_context
def cli(context: click.Context) -> None:
    """Keep AI-agent rules and skills in Git, and admit only those that change an outcome.

    Exit status: 0 success, 1 refused or findings reported, 2 usage or input error, 3 undecided.
    """
    # The MCP server starts no agent, and an interrupt would leave it waiting for its input to close.
    # It also runs for too long to cache Git's configuration.
    if context.invoked_subcommand != "mcp":
        context.with_resource(convert_termination_to_interrupt())
        context.with_resource(enable_query_cache())
    if context.invoked_subcommand not in _COMMANDS_WITHOUT_HOOK_CHECK:
        _warn_about_inactive_hooks()


def _warn_about_inactive_hooks() -> None:
    # The command itself reports a missing or unreadable repository, if it needs one.
    with contextlib.suppress(CapkitError, OSError):
        if finding := find_inactive_hooks(Repository.discover()):
            print_findings([finding], err=True)


def main() -> None:
    # Most objects live until the process exits, so frequent garbage collection and a final one only cost time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # Print an escape sequence for a character that the terminal's encoding lacks, as standard error does.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    cli(prog_name="capkit")
