"""Load the completion script in real shells, and check the completions that they offer."""

import shlex
import shutil
import subprocess

import pytest

from tests.support.command_list import iter_commands


def run_shell(shell, script, directory):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    process = subprocess.run([shell, "-c", script], cwd=directory, capture_output=True, text=True)
    assert not process.stderr
    return process.stdout.splitlines()


def get_bash_completions(line, directory):
    words = ["capkit", *line.split(" ")]
    script = f"""eval "$(capkit completion bash)"
        COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}
        "$(complete -p capkit | sed 's/.*-F //; s/ .*//')" capkit
        for word in "${{COMPREPLY[@]}}"; do echo "$word"; done"""
    return run_shell("bash", script, directory)


@pytest.fixture
def library(project):
    for name in ("run-tests", "run-linter", "style"):
        project.write_rule(name, f"Follow {name}.", name)
    return project


def test_bash_completes_commands_options_and_ids(library):
    assert get_bash_completions("ad", library.root) == ["admit", "adopt"]
    assert get_bash_completions("check --st", library.root) == ["--staged"]
    assert get_bash_completions("admit style run-", library.root) == ["run-linter", "run-tests"]


def test_bash_completes_agents_and_patterns(library):
    library.run_capkit(
        "observe", "Ran it twice", "--kind", "revert", "--source", "PR 1", "--pattern", "run-once", status=0
    )

    assert get_bash_completions("test --agent c", library.root) == ["claude-code", "codex", "command"]
    assert get_bash_completions("inbox show run-o", library.root) == ["run-once"]
    assert get_bash_completions("policy show run-", library.root) == ["run-linter", "run-once", "run-tests"]


@pytest.mark.parametrize("line", ["init --key", "keys add", "keys use", "route task --path", "ledger recover --key"])
def test_fish_file_parameter_completes_file_name(tmp_path, line):
    (tmp_path / "reviewer.pub").touch()
    script = f"capkit completion fish | source; complete --do-complete 'capkit {line} rev'"
    assert run_shell("fish", script, tmp_path) == ["reviewer.pub"]


def test_completion_outside_repository_is_empty(tmp_path):
    assert get_bash_completions("admit ", tmp_path) == []


def test_fish_completes_ids(library):
    script = "capkit completion fish | source; complete --do-complete 'capkit test run-'"
    assert run_shell("fish", script, library.root) == ["run-linter", "run-tests"]


def test_zsh_script_registers_completion(tmp_path):
    script = 'autoload compinit; compinit -uD; eval "$(capkit completion zsh)"; echo $_comps[capkit]'
    assert run_shell("zsh", script, tmp_path) == ["_capkit_completion"]


def test_id_arguments_all_complete_ids(library, monkeypatch):
    monkeypatch.chdir(library.root)
    commands_without_completion = {
        " ".join(path)
        for path, command in iter_commands()
        for parameter in command.params
        if parameter.param_type_name == "argument" and "ID" in (parameter.metavar or "")
        if [item.value for item in parameter.shell_complete(None, "sty")] != ["style"]
    }
    # These commands take an id that is not in the library yet.
    assert commands_without_completion == {"new", "adopt"}
