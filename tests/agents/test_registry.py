import subprocess
import sys

import pytest

from capkit.agents.protocol import AgentError, Task
from capkit.agents.registry import create_agent, get_build_target, validate_agent_spec
from capkit.agents.sandbox import Sandbox
from capkit.errors import InputError

SPECS = [
    "local",
    "local:a/b",
    "openai:m",
    "openai:llama3:8b",
    "anthropic:m",
    "claude-code",
    "codex:m",
    "gemini",
    "command:a b",
]


@pytest.mark.parametrize("spec", SPECS)
def test_create_agent_opens_files_only_with_build_target(spec):
    agent = create_agent(spec)
    assert agent.spec == spec
    assert agent.opens_files == (get_build_target(spec) is not None)


@pytest.mark.parametrize(
    ("spec", "fix"),
    [
        ("claude", "claude-code[:MODEL]"),
        ("", "one of local"),
        ("openai", "openai:MODEL"),
        ("local:", "local[:MODEL]"),
        ("command:  ", "command:COMMAND LINE"),
        ("codex:two words", "no spaces"),
        ("codex:--oss", "codex[:MODEL]"),
    ],
)
def test_validate_agent_spec_invalid_names_syntax(spec, fix):
    with pytest.raises(InputError) as caught:
        validate_agent_spec(spec)
    assert fix in caught.value.findings[0].fix


def test_create_agent_imports_no_slow_module():
    create_agents = f"[registry.create_agent(spec).get_identity() for spec in {SPECS}]"
    program = f"import sys; from capkit.agents import registry; {create_agents}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"openai", "anthropic", "ctranslate2", "numpy", "genai_prices", "huggingface_hub"} & set(loaded)


def test_coding_agent_missing_program_names_install_command(stub, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(AgentError, match="not on PATH") as caught:
        create_agent("codex", sandbox=Sandbox()).run_attempt(Task("Hello"))
    assert caught.value.fix == "npm install --global @openai/codex"
