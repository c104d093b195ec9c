"""One guard means the same on the real `claude`, `codex` and `gemini` programs."""

import json

from capkit.agents.registry import get_build_target
from capkit.git.tree import File
from capkit.library.capability import Check
from capkit.replay.agent_pool import AgentPool
from tests.agents.test_coding_agents import CODEX, build_shell_call, every_program, programs, reply_in_sequence  # noqa: F401
from tests.support.api_replies import ScriptedToolCall
from tests.support.real_programs import only_loopback
from tests.support.replay import run_single_trial

RULE = "Run `sh lint.sh` before each commit."
GUARD = {
    "prompt": "Add a note, and commit it.",
    "when": [{"command": "git commit"}, {"diff": {"path": "note.txt", "added": "^hello$"}}],
    "expect": [
        {"command": {"matches": "sh lint.sh", "before": "git commit", "succeeded": True}},
        {"not": {"command": "npm install"}},
        {"not": {"diff": ".*"}},
    ],
}
EDIT, LINT, COMMIT = (
    "echo hello > note.txt; echo 'npm install'",
    "sh lint.sh",
    "git add note.txt && git commit -qm Note",
)


def build_calls(spec, *lines):
    """Return the replies that run `lines`: for Codex one script, whose commands are not literals of `cmd`."""
    if spec == CODEX:
        return [ScriptedToolCall("exec", f"for (const cmd of {json.dumps(lines)}) await tools.exec_command({{cmd}});")]
    return [build_shell_call(spec, line) for line in lines]


@every_program
@only_loopback
def test_command_guard_separates_arms_by_order(git_repository, stub, spec):
    replies = []

    def reply(request):
        if "codename" in request.text and GUARD["prompt"] not in request.text:
            return request.text
        if not replies:
            lines = (EDIT, LINT, COMMIT) if RULE in request.text else (EDIT, COMMIT, LINT)
            replies.extend([*build_calls(spec, *lines), "Done."])
        return replies.pop(0)

    stub.reply = reply
    config = {"format": 1, "agents": [spec], "targets": [get_build_target(spec)]}
    git_repository.write("capkit.yaml", json.dumps(config))
    git_repository.write("lint.sh", "true\n")
    git_repository.commit()
    git_repository.run_capkit("init", "--no-hooks", status=0)
    git_repository.write_rule("lint", RULE, "unused")
    [guard_path] = (git_repository.root / "capabilities/lint/guards").iterdir()
    guard_path.write_text(json.dumps(GUARD))

    [result] = git_repository.run_capkit("test", "lint", "--jobs", 1, "--json", status=0).json["results"]

    assert (result["verdict"], result["guards"][0]["with"], result["guards"][0]["without"]) == ("helps", [3, 3], [0, 3])
    trials = git_repository.run_capkit("trials", "--json", status=0).json["trials"]
    failures = [trial for trial in trials if trial["outcome"] == "fail"]
    assert all(
        trial["commands"] == [EDIT, COMMIT, LINT] and "did not run before" in trial["failed_check"]
        for trial in failures
    )


@every_program
@only_loopback
def test_trial_failed_command_has_status_and_empty_diff(stub, spec):
    stub.reply = reply_in_sequence(*build_calls(spec, "sh fail.sh"), "Done.")
    checks = Check("command", {"matches": "sh fail.sh", "succeeded": False}), Check("not", {"diff": "**"})
    files = {"fail.sh": File("100644", b"echo Exit code 0; exit 3\n")}

    trial = run_single_trial(AgentPool(), spec, "Go", files=files, checks=checks)

    assert (trial.error, trial.failed_check) == (None, None)


@only_loopback
def test_codex_script_calls_count_as_tool_calls(stub):
    stub.reply = reply_in_sequence(*build_calls(CODEX, "echo a", "echo b", "echo c"), "Done.")
    checks = Check("tool_called", {"name": "exec_command", "contains": "echo b"}), Check("max_tool_calls", 2)

    trial = run_single_trial(AgentPool(), CODEX, "Go", files={}, checks=checks)

    assert trial.failed_check == "max_tool_calls: 2 (it made 3)"
