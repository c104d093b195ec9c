"""Run every command once, each on a separate copy of a repository."""

import shutil

from tests.support.command_list import list_command_lines
from tests.support.project import Project

# These work in their own temporary repository, or serve until their input closes. Each has its own tests.
_SELF_CONTAINED = ("demo", "bench", "mcp")


def run_every_command(project, temporary_directory, *, as_json=True, run=Project.run_capkit):
    """Return the result of each command, by name. An uncaught exception fails the test."""
    outcomes = {}
    for name, words in list_command_lines(as_json=as_json).items():
        if name not in _SELF_CONTAINED:
            copy = Project(shutil.copytree(project.root, temporary_directory / "copy" / project.root.name))
            outcomes[name] = run(copy, *words)
            shutil.rmtree(copy.root)
            assert_no_traceback(words, outcomes[name])
    return outcomes


def assert_no_traceback(words, outcome):
    assert outcome.status in (0, 1, 2, 3), (words, outcome)
    if "--json" in words:
        assert isinstance(outcome.json, dict), (words, outcome)
    if outcome.status == 2 and "--json" in words:
        findings = outcome.json["findings"]
        assert findings and all(finding["problem"] and finding["fix"] for finding in findings), (words, outcome)
    elif outcome.status == 2:
        assert "fix: " in outcome.output or "--help" in outcome.output, (words, outcome)
