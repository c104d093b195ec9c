"""What the real `claude`, `codex` and `gemini` programs send to a stub model API from a built repository."""

import os

import pytest

from capkit.agents.protocol import Task
from capkit.agents.registry import create_agent
from capkit.storage import write_atomically
from tests.support.api_stub import ApiStub
from tests.support.instruction_files import ALL_TARGETS, build_tree, read_exported_files
from tests.support.real_programs import only_loopback, require_tool


@pytest.mark.parametrize("spec", ["claude-code", "codex", "gemini:gemini-2.5-pro"])
@only_loopback
def test_real_agent_all_targets_receives_each_rule_once(git_repository, tmp_path, monkeypatch, spec):
    monkeypatch.setenv("PATH", f"{require_tool('agents') / 'node_modules' / '.bin'}{os.pathsep}{os.environ['PATH']}")
    git_repository.write("AGENTS.md", "HAND-4410\n")
    git_repository.write_rule("always", "ALWAYS-4410 @notes.md")
    git_repository.write("capabilities/always/notes.md", "NOTES-4410\n")
    git_repository.write_rule("asked-4410", "BODY-4410", contract="load: on-demand\n")
    workspace, home = tmp_path / "trial" / "work", tmp_path / "trial" / "home"
    home.mkdir(parents=True)
    for path, text in read_exported_files(build_tree(git_repository, ALL_TARGETS)).items():
        write_atomically(workspace / path, text.encode())

    with ApiStub(reply=lambda _: "Done.") as stub:
        stub.set_environment(monkeypatch)
        create_agent(spec).run_attempt(Task("QUESTION-4410", workspace=workspace, home=home))

    sent = next(request.text for request in reversed(stub.requests) if "QUESTION-4410" in request.text)
    counts = {word: sent.count(f"{word}-4410") for word in ("ALWAYS", "HAND", "NOTES", "BODY")}
    # Gemini does not read AGENTS.md, and Codex expands no imports.
    assert counts == {"ALWAYS": 1, "HAND": "gemini" not in spec, "NOTES": spec != "codex", "BODY": 0}
    assert "asked-4410" in sent
