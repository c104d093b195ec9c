import pytest

from capkit.agents.protocol import AgentError, Task
from capkit.agents.registry import create_agent
from capkit.agents.sandbox import Sandbox


def test_command_agent_reads_prompt_in_workspace(trial_directories):
    (trial_directories["workspace"] / "AGENTS.md").write_text("Use make.\n")
    attempt = create_agent("command:cat AGENTS.md - | tr a-z A-Z").run_attempt(Task("$(how)?", **trial_directories))
    assert attempt.answer == "USE MAKE.\n$(HOW)?"
    assert (attempt.cost, attempt.usage, attempt.tool_calls) == (None, None, None)


def test_command_agent_no_workspace_gets_instructions_on_stdin():
    assert create_agent("command:ls -A; cat").run_attempt(Task("Answer", "Judge this")).answer == "Judge this\n\nAnswer"


@pytest.mark.parametrize(
    ("line", "message", "retry"),
    [("echo right; echo down >&2; exit 1", "down", True), ("no-such-program", "not found", False)],
)
def test_command_agent_nonzero_status_is_error(trial_directories, line, message, retry):
    with pytest.raises(AgentError, match=message) as caught:
        create_agent(f"command:{line}").run_attempt(Task("Hello", **trial_directories))
    assert caught.value.retry == retry


def test_command_agent_key_is_passed_only_if_listed_and_scrubbed(trial_directories, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sk-0123456789")
    spec, task = 'command:echo "key=$MY_API_KEY"', Task("Hello", **trial_directories)
    assert create_agent(spec).run_attempt(task).answer == "key="
    assert create_agent(spec, environment=["MY_API_KEY"]).run_attempt(task).answer == "key=[MY_API_KEY]"


def test_command_identity_depends_on_scripts_only(tmp_path):
    (tmp_path / "agent.py").write_text("print(1)")
    agent = create_agent(f"command:python agent.py {tmp_path / 'calls.log'}", sandbox=Sandbox((tmp_path,)))
    before = agent.get_identity()
    (tmp_path / "calls.log").write_text("called")
    assert agent.get_identity() == before
    (tmp_path / "agent.py").write_text("print(2)")
    assert agent.get_identity() != before
