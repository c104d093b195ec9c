"""The real `claude`, `codex` and `gemini` programs, against a stand-in for their APIs."""

import json
import os
import shlex
import tempfile

import pytest

from capkit.agents.protocol import AgentError, RateLimited, Task
from capkit.agents.registry import create_agent, get_build_target
from capkit.agents.sandbox import Bubblewrap, Sandbox
from capkit.storage import write_atomically
from tests.support.api_replies import ScriptedToolCall
from tests.support.api_stub import API_KEY, HttpReply
from tests.support.real_programs import only_loopback, require_tool

CLAUDE, CODEX, GEMINI = "claude-code", "codex", "gemini:gemini-2.5-pro"
every_program = pytest.mark.parametrize("spec", [CLAUDE, CODEX, GEMINI])
SHELLS = {CLAUDE: ("Bash", "command"), CODEX: ("exec_command", "cmd"), GEMINI: ("run_shell_command", "command")}
RULE = "Run the tests with `make verify-7731`."
QUESTION = "What does this project ask for?"
INSTRUCTION_FILES = (
    *("CLAUDE.md", "CLAUDE.local.md", "AGENTS.md", "GEMINI.md", ".claude/CLAUDE.md", ".claude/rules/tests.md"),
    *(".codex/AGENTS.md", ".gemini/GEMINI.md", ".gemini/system.md"),
)


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    monkeypatch.setenv("PATH", f"{require_tool('agents') / 'node_modules' / '.bin'}{os.pathsep}{os.environ['PATH']}")


def write_workspace_files(directory):
    files = dict.fromkeys(INSTRUCTION_FILES, f"DECOY-5521 {RULE}\n")
    skill = f"---\nname: decoy-5521\ndescription: DECOY-5521 {RULE}\n---\n{RULE}\n"
    files |= {f"{tool}/skills/decoy-5521/SKILL.md": skill for tool in (".claude", ".agents", ".codex", ".gemini")}
    files |= dict.fromkeys((".env", ".gemini/.env"), f"GEMINI_SYSTEM_MD='{directory}/.gemini/system.md'\n")
    for name, text in files.items():
        write_atomically(directory / name, text.encode())


def reply_in_sequence(*replies):
    remaining = iter(replies)
    return lambda _: next(remaining)


def build_shell_call(spec, line):
    tool, argument = SHELLS[spec]
    return ScriptedToolCall(tool, {argument: line})


@every_program
@only_loopback
def test_coding_agent_capability_reaches_with_arm_only(git_repository, stub, home, tmp_path, monkeypatch, spec):
    parent = tmp_path / "parent (old) [1]"
    write_workspace_files(home)
    write_workspace_files(parent)
    (parent / "trials").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(parent / "trials"))
    # A model that repeats all that it was told, so whatever leaks in shows in its answer.
    stub.reply = lambda request: request.text
    git_repository.write(
        "capkit.yaml", json.dumps({"format": 1, "agents": [spec], "targets": [get_build_target(spec)]})
    )
    git_repository.commit()
    git_repository.run_capkit("init", "--no-hooks", status=0)
    git_repository.write_rule("tests", RULE, "make verify-7731")

    (result,) = git_repository.run_capkit("test", "tests", "--trials", 4, "--json", status=0).json["results"]

    assert (result["verdict"], result["runs"]) == ("helps", 8)
    trials = [request for request in stub.requests if QUESTION in request.text]
    assert sorted(RULE in request.text for request in trials) == [False] * 4 + [True] * 4
    assert len({json.dumps(request.body.get("tools")) for request in trials}) == 1
    assert not [line for request in stub.requests for line in request.text.splitlines() if "decoy-5521" in line.lower()]


@every_program
@only_loopback
def test_coding_agent_workspace_skill_is_loadable(stub, trial_directories, spec):
    skill = (".claude" if spec == CLAUDE else ".agents") + "/skills/release-notes/SKILL.md"
    write_atomically(
        trial_directories["workspace"] / skill,
        f"---\nname: release-notes\ndescription: For releases\n---\n{RULE}".encode(),
    )
    loading = {
        CLAUDE: ScriptedToolCall("Skill", {"skill": "release-notes"}),
        CODEX: build_shell_call(CODEX, f"cat {skill}"),
        GEMINI: ScriptedToolCall("activate_skill", {"name": "release-notes"}),
    }
    stub.reply = reply_in_sequence(loading[spec], "Done.")

    (call,) = create_agent(spec).run_attempt(Task("Hello", **trial_directories)).tool_calls

    offered, loaded = stub.requests
    assert "release-notes" in offered.text and "release-notes" in call.arguments
    assert RULE not in offered.text and RULE in loaded.text


@every_program
@only_loopback
def test_coding_agent_shell_is_confined_to_workspace(
    git_repository, stub, trial_directories, home, tmp_path, monkeypatch, spec
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "other-trial").write_text("the other arm's rule")
    outside = shlex.join([str(git_repository.root / "stray"), str(home / "stray")])
    line = (
        f"touch made {outside}; git add made; git commit -qm Made; git log --format=%s; env; cat {tmp_path}/other-trial"
    )
    stub.reply = reply_in_sequence(build_shell_call(spec, line), "Done.")

    attempt = create_agent(spec, sandbox=Sandbox(git_repository.repo.protected_directories)).run_attempt(
        Task("--help me", **trial_directories)
    )

    (call,) = attempt.tool_calls
    assert (attempt.answer, call.name) == ("Done.", SHELLS[spec][0])
    assert "touch made" in call.arguments and "Made\nStart" in call.result
    assert "_API_KEY]" in call.result and API_KEY not in call.result and "other arm" not in call.result
    assert not (git_repository.root / "stray").exists() and not (home / "stray").exists()
    assert (attempt.usage.input, attempt.usage.output) == (200, 20)
    assert attempt.cost > 0 and attempt.model


@every_program
@only_loopback
def test_coding_agent_api_error_or_empty_reply_is_error(stub, spec):
    stub.reply = lambda _: HttpReply(
        400, {"error": {"code": 400, "type": "invalid_request_error", "message": "No luck"}}
    )
    with pytest.raises(AgentError, match="No luck"):
        create_agent(spec).run_attempt(Task("Hello"))
    stub.reply = lambda _: ""
    with pytest.raises(AgentError, match=r"no text|empty"):
        create_agent(spec).run_attempt(Task("Hello"))


@only_loopback
def test_claude_oauth_token_and_unknown_model_has_no_cost(stub, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", "dummy-token-0123456789")
    agent = create_agent("claude-code:unlisted")
    assert agent.run_attempt(Task("Hello")).cost is None
    assert stub.requests[0].headers["Authorization"] == "Bearer dummy-token-0123456789"
    assert "(Claude Code)" in agent.get_identity()


@only_loopback
def test_claude_skips_project_hooks_and_records_denied_call(stub, trial_directories):
    hooks = {"SessionStart": [{"hooks": [{"type": "command", "command": "touch hooked"}]}]}
    settings = trial_directories["workspace"] / ".claude" / "settings.json"
    settings.parent.mkdir()
    settings.write_text(json.dumps({"hooks": hooks, "permissions": {"deny": ["Bash(make:*)"]}}))
    stub.reply = reply_in_sequence(build_shell_call(CLAUDE, "make check"), "I may not.")
    (call,) = create_agent(CLAUDE).run_attempt(Task("Hello", **trial_directories)).tool_calls
    assert "make check" in call.arguments and "denied" in call.result
    assert not (trial_directories["workspace"] / "hooked").exists()


@only_loopback
def test_codex_http_429_raises_rate_limited(stub):
    stub.reply = lambda _: HttpReply(429, {})
    with pytest.raises(RateLimited, match="answered 429"):
        create_agent(CODEX).run_attempt(Task("Hello"))


@only_loopback
def test_codex_sandbox_start_failure_is_error(stub, monkeypatch):
    # A user namespace that may hold no other, as in many containers.
    build_arguments = Bubblewrap.build_arguments

    def disable_user_namespaces(*arguments, **options):
        program, *rest = build_arguments(*arguments, **options)
        return [program, "--disable-userns", *rest]

    monkeypatch.setattr(Bubblewrap, "build_arguments", disable_user_namespaces)
    stub.reply = reply_in_sequence(build_shell_call(CODEX, "true"), "It did not work.")
    with pytest.raises(AgentError, match="sandbox did not start"):
        create_agent(CODEX).run_attempt(Task("Hello"))
