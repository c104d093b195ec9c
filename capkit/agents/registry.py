"""Create the agent for a spec such as `openai:MODEL`. An adapter is imported only when it is used."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from capkit.errors import InputError
lazy from capkit.agents.claude_code import ClaudeCodeAgent
lazy from capkit.agents.codex import CodexAgent
lazy from capkit.agents.command import CommandAgent
lazy from capkit.agents.gemini import GeminiAgent
lazy from capkit.agents.http import AnthropicAgent, OpenAIAgent
lazy from capkit.agents.local import LocalAgent
lazy from capkit.agents.protocol import Agent
lazy from capkit.agents.sandbox import Sandbox, load_sandbox

# Takes the spec, the names of the variables to pass on, and the sandbox. An alias keeps these imports lazy.
type _AgentFactory = Callable[[str, Sequence[str], Sandbox | None], Agent]


@dataclass(frozen=True, slots=True)
class _AgentKind:
    syntax: str
    factory: _AgentFactory
    # The build target whose files the agent reads. None if it has no file access.
    target: str | None = None
    # Machine-wide settings and instructions, which an empty home directory does not hide.
    system_directories: tuple[str, ...] = ()
    # The attempts to repeat the canary after which the instructions count as not delivered.
    canary_attempts: int = 3


_AGENT_KINDS = frozendict(
    {
        # The local model repeats another rule about half the time, and a retry is free.
        "local": _AgentKind("local[:MODEL]", lambda spec, *_: LocalAgent(spec), canary_attempts=12),
        "openai": _AgentKind("openai:MODEL", lambda spec, *_: OpenAIAgent(spec)),
        "anthropic": _AgentKind("anthropic:MODEL", lambda spec, *_: AnthropicAgent(spec)),
        "claude-code": _AgentKind(
            "claude-code[:MODEL]",
            lambda spec, environment, sandbox: ClaudeCodeAgent(spec, environment, _restrict_sandbox(sandbox)),
            "claude-code",
            ("/etc/claude-code", "/Library/Application Support/ClaudeCode", "C:/Program Files/ClaudeCode"),
        ),
        "codex": _AgentKind(
            "codex[:MODEL]",
            lambda spec, environment, sandbox: CodexAgent(spec, environment, _restrict_sandbox(sandbox)),
            "agents-md",
            ("/etc/codex",),
        ),
        "gemini": _AgentKind(
            "gemini[:MODEL]",
            lambda spec, environment, sandbox: GeminiAgent(spec, environment, _restrict_sandbox(sandbox)),
            "gemini",
            ("/etc/gemini-cli", "/Library/Application Support/GeminiCli", "C:/ProgramData/gemini-cli"),
        ),
        "command": _AgentKind(
            "command:COMMAND LINE",
            lambda spec, environment, sandbox: CommandAgent(spec, environment, _restrict_sandbox(sandbox)),
            "agents-md",
        ),
    }
)


def list_agent_kinds() -> list[str]:
    return list(_AGENT_KINDS)


def get_agent_kind(spec: str) -> str:
    return spec.partition(":")[0]


def validate_agent_spec(spec: str) -> None:
    """Raise InputError if `spec` has an unknown kind, or a missing or malformed argument."""
    name, colon, argument = spec.partition(":")
    if name not in _AGENT_KINDS:
        matches = difflib.get_close_matches(name, _AGENT_KINDS, n=1)
        choices = ", ".join(_AGENT_KINDS[choice].syntax for choice in matches or _AGENT_KINDS)
        fix = f"write {choices}" if matches else f"write one of {choices}"
        raise InputError("bad-agent", f'"{name}" is not a kind of agent', fix)
    syntax = _AGENT_KINDS[name].syntax
    if not colon and syntax.endswith("]"):
        return
    if not argument.strip():
        raise InputError("bad-agent", f'the agent "{spec}" is incomplete', f"write {syntax}")
    if name != "command" and (argument.split() != [argument] or argument.startswith("-")):
        raise InputError("bad-agent", f'"{argument}" is not the name of a model', f"write {syntax}, with no spaces")


def create_agent(spec: str, *, environment: Sequence[str] = (), sandbox: Sandbox | None = None) -> Agent:
    """Return the agent for `spec`.

    A program also receives the variables named in `environment`. `sandbox` defaults to one with no repository.
    """
    validate_agent_spec(spec)
    return _AGENT_KINDS[get_agent_kind(spec)].factory(spec, environment, sandbox)


def get_key_variables() -> list[str]:
    """Return the name of every environment variable from which an adapter reads a credential."""
    adapters = (OpenAIAgent, AnthropicAgent, ClaudeCodeAgent, CodexAgent, GeminiAgent)
    return list(dict.fromkeys(name for adapter in adapters for name in adapter.key_variables))


def get_build_target(spec: str) -> str | None:
    """Return the build target whose files the agent `spec` reads, or None if it has no file access."""
    return _AGENT_KINDS[get_agent_kind(spec)].target


def get_canary_attempts(spec: str) -> int:
    return _AGENT_KINDS[get_agent_kind(spec)].canary_attempts


def list_system_files(spec: str) -> list[Path]:
    """Return the machine-wide files that the agent `spec` reads in both arms if there is no sandbox."""
    directories = filter(Path.is_absolute, map(Path, _AGENT_KINDS[get_agent_kind(spec)].system_directories))
    return sorted(file for directory in directories for file in directory.rglob("*") if file.is_file())


def _restrict_sandbox(sandbox: Sandbox | None) -> Sandbox:
    """Deny the system directories of every kind, because a `command` agent can start any coding agent."""
    directories = (Path(directory) for kind in _AGENT_KINDS.values() for directory in kind.system_directories)
    return (sandbox or load_sandbox(None)).deny(filter(Path.is_absolute, directories))
