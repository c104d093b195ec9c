import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.agents import registry, sandbox
from capkit.agents.process import run_process
from capkit.agents.protocol import Task
from capkit.agents.registry import create_agent
from capkit.agents.sandbox import FilePolicy, Sandbox, Seatbelt, find_backend, find_sandbox_problem, load_sandbox
from capkit.errors import InputError
from tests.support.replay import ReplayHarness

pytestmark = pytest.mark.skipif(bool(find_sandbox_problem()), reason=str(find_sandbox_problem()))

CREDENTIAL_PATHS = (
    *(".ssh/id_ed25519", ".config/capkit/keys/key", ".config/anthropic/default.json", ".cargo/credentials.toml"),
    *(".cache/huggingface/stored_tokens", ".local/share/opencode/auth.json", ".npm-global/etc/npmrc"),
)
PASS_THROUGH_BWRAP = '#!/bin/sh\nwhile [ "$1" != -- ]; do shift; done; shift; exec "$@"\n'


@pytest.fixture(autouse=True)
def default_settings(git_repository):
    git_repository.run_git("config", "--global", "--remove-section", "capkit.sandbox")


@pytest.fixture
def run_agent(git_repository, trial_directories):
    def run_command(line, **options):
        agent = create_agent(f"command:{line}", sandbox=load_sandbox(git_repository.repo), **options)
        return agent.run_attempt(Task("", **trial_directories)).answer

    return run_command


def write_file(path, text="SECRET\n", *, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def prepend_path(monkeypatch, *directories):
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, directories), os.environ["PATH"]]))


def quote_paths(*paths):
    return shlex.join(map(str, paths))


def test_sandbox_credentials_and_checkout_unreadable_even_if_named(
    run_agent, git_repository, home, tmp_path, monkeypatch
):
    files = [write_file(home / name) for name in CREDENTIAL_PATHS]
    files += [write_file(git_repository.root / "notes.md"), write_file(git_repository.root / ".git" / "notes")]
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
        files.append(write_file(tmp_path / name / "auth.json"))
    files.append(write_file(tmp_path / "signing-key"))
    git_repository.run_git("config", "user.signingKey", files[-1])
    write_file(home / "notes.txt")
    binary_directories = [home / name / "bin" for name in (".", ".cargo", ".local", ".npm-global")]
    for directory in binary_directories:
        directory.mkdir(exist_ok=True)
    prepend_path(monkeypatch, home, git_repository.root, git_repository.root / "bin", *binary_directories)

    answer = run_agent(f"cat {quote_paths(*files)}; grep -rh SECRET {quote_paths(home, tmp_path)}; echo end")

    assert answer == "end"


def test_sandbox_only_trial_directories_writable(run_agent, git_repository, home, tmp_path, trial_directories):
    named_file = write_file(tmp_path / "named.txt", "original")
    outside = [home / "new", git_repository.root / "new", git_repository.root / ".git" / "new", tmp_path / "new"]

    run_agent(f'touch {quote_paths(*outside)}; echo x > {quote_paths(named_file)}; touch a ~/b "$TMPDIR/c"')

    assert not [path for path in outside if path.exists()]
    assert named_file.read_text() == "original"
    assert (trial_directories["workspace"] / "a").exists() and (trial_directories["home"] / "tmp" / "c").exists()


def test_sandbox_allowed_parent_keeps_checkout_denied(run_agent, git_repository, tmp_path):
    write_file(tmp_path / "data" / "file", "allowed\n")
    git_repository.run_git("worktree", "add", "-q", tmp_path / "linked")
    git_repository.run_git("config", "capkit.sandbox.write", tmp_path)

    answer = run_agent(f"cd {quote_paths(tmp_path)}; cat data/file */README.md; touch log 'my project/new'; true")

    assert answer == "allowed"
    assert (tmp_path / "log").exists() and not (git_repository.root / "new").exists()


def test_sandbox_read_setting_allows_reading_only(run_agent, git_repository, home):
    write_file(home / ".agent" / "settings", "allowed\n")
    git_repository.run_git("config", "capkit.sandbox.read", "~/.agent")
    assert run_agent(f"cd {quote_paths(home)}/.agent; cat settings; touch new || echo denied") == "allowed\ndenied"


def test_load_sandbox_relative_path_is_bad_input(git_repository):
    git_repository.run_git("config", "capkit.sandbox.read", "data")
    with pytest.raises(InputError, match="must be an absolute path"):
        load_sandbox(git_repository.repo)


@pytest.mark.parametrize("location", ["home", "checkout"])
def test_sandbox_virtualenv_on_path_runs(run_agent, git_repository, home, monkeypatch, location):
    environment = (home if location == "home" else git_repository.root) / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    write_file(next(environment.glob("lib/*/site-packages")) / "dependency.py", "print('imported')")
    prepend_path(monkeypatch, environment / "bin")
    assert run_agent("python -c 'import dependency, ssl'") == "imported"


def test_sandbox_linked_toolchains_in_home_run(run_agent, home, monkeypatch):
    script = '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/../lib/data"\n'
    installations = {"nvm": ".nvm/versions/node/v26/lib/node_modules/tool", "uv": ".local/share/uv/tools/tool"}
    (home / ".local" / "bin").mkdir(parents=True)
    for name, prefix in installations.items():
        write_file(home / prefix / "lib" / "data", f"{name}\n")
        (home / ".local" / "bin" / f"{name}-tool").symlink_to(
            write_file(home / prefix / "bin/tool", script, mode=0o755)
        )
    prepend_path(monkeypatch, home / ".local" / "bin")
    assert run_agent("for name in nvm uv; do $name-tool; done") == "nvm\nuv"


def test_sandbox_named_script_reads_its_modules_and_data_only(run_agent, home):
    directory = home / "my agent"
    source = "import os, sys, helper\nprint(open(sys.argv[1][7:]).read(), sorted(os.listdir(sys.path[0])))"
    script, data = write_file(directory / "ask.py", source), write_file(directory / "data.txt", "data")
    for name in ("helper.py", ".env", "tokens.json"):
        write_file(directory / name, "")

    answer = run_agent(quote_paths(sys.executable, "-B", script, f"--data={data}"))

    assert answer == "data ['ask.py', 'data.txt', 'helper.py']"


def test_sandbox_file_in_passed_variable_readable(run_agent, home, monkeypatch):
    monkeypatch.setenv("CLOUD_LOGIN", str(write_file(home / ".cloud" / "login.json", "login")))
    assert run_agent('cat "$CLOUD_LOGIN"', environment=["CLOUD_LOGIN"]) == "login"


def test_sandbox_machine_wide_instructions_denied(run_agent, git_repository, tmp_path, monkeypatch):
    directory = write_file(tmp_path / "etc" / "codex" / "AGENTS.md").parent
    codex = replace(registry._AGENT_KINDS["codex"], system_directories=(str(directory),))
    monkeypatch.setattr(registry, "_AGENT_KINDS", registry._AGENT_KINDS | {"codex": codex})
    git_repository.run_git("config", "capkit.sandbox.read", directory.parent)
    assert run_agent(f"cat {quote_paths(directory)}/*; echo end") == "end"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("has_pid_namespace", [True, False])
def test_sandbox_other_process_unreadable(trial_directories, home, monkeypatch, has_pid_namespace):
    if not has_pid_namespace:
        backend = replace(find_backend(), has_pid_namespace=False)
        monkeypatch.setattr(sandbox, "find_backend", lambda: backend)
    secret = write_file(home / "secret")
    other = psutil.Popen([shutil.which("sleep"), "60"], env={"PLANTED": "SECRET"})
    command = ["cat", f"/proc/{other.pid}/environ", f"/proc/{other.pid}/root{secret}"]
    try:
        result = run_process(
            command,
            cwd=trial_directories["workspace"],
            home=trial_directories["home"],
            timeout=30,
            sandbox=Sandbox(),
        )
    finally:
        other.kill()
        other.wait()
    assert (result.status, result.stdout) == (1, "")


@pytest.mark.skipif(sys.platform != "linux", reason="replaces bubblewrap")
class TestWithoutSandbox:
    @pytest.fixture
    def unsandboxed(self, project, tmp_path, monkeypatch):
        project.write_rule("style", "Use tabs.", "tabs")
        prepend_path(monkeypatch, write_file(tmp_path / "tools" / "bwrap", PASS_THROUGH_BWRAP, mode=0o755).parent)
        return project

    @pytest.mark.parametrize("command", ["test", "admit"])
    def test_command_failed_probe_runs_no_program(self, unsandboxed, agent, command):
        outcome = unsandboxed.run_capkit(command, "style", status=3, rule="no-sandbox")
        assert "read a file outside" in outcome.output and agent.calls == 0

    def test_opt_in_counts_only_in_local_config(self, unsandboxed, agent):
        unsandboxed.write("shared.gitconfig", '[capkit "sandbox"]\noptional = true\n')
        unsandboxed.run_git("config", "include.path", "../shared.gitconfig")
        unsandboxed.run_git("config", "--global", "capkit.sandbox.optional", "true")
        unsandboxed.run_capkit("test", "style", status=3, rule="no-sandbox")

        unsandboxed.run_git("config", "capkit.sandbox.optional", "true")

        unsandboxed.run_capkit("test", "style", status=0, rule="no-sandbox")
        assert agent.calls > 0

    def test_doctor_failed_probe_is_undecided(self, unsandboxed, agent):
        checks = unsandboxed.run_capkit("doctor", "--json", status=3).json["checks"]
        assert [item["status"] for item in checks if item["check"] == "sandbox"] == ["undecided"]
        assert agent.calls == 0

    def test_sandbox_problem_missing_or_failing_program_is_named(self, tmp_path, monkeypatch):
        monkeypatch.setenv("PATH", str(tmp_path))
        assert "is not installed" in find_sandbox_problem()
        write_file(tmp_path / "bwrap", "#!/bin/sh\necho 'bwrap: no namespaces' >&2; exit 1\n", mode=0o755)
        assert "no namespaces" in find_sandbox_problem()


PATHS = st.lists(st.sampled_from(["a", "a b", "a-b", "b"]), min_size=1, max_size=3).map(lambda p: "/" + "/".join(p))


@given(st.dictionaries(PATHS, st.sampled_from(["deny", "read", "write"])), PATHS)
def test_effective_rules_applied_in_order_equal_nearest_ancestor(rules, path):
    policy = FilePolicy(rules)
    matches = [access for rule, access in policy.list_effective_rules() if Path(path).is_relative_to(rule)]
    assert ["deny", *matches][-1] == policy.get_access(path)


def test_seatbelt_paths_are_parameters_with_ancestors_first():
    policy = FilePolicy({'/opt/a") (allow default': "deny", "/opt": "read"})

    _, _, profile, *parameters, _ = Seatbelt("sandbox-exec").build_arguments(policy, offline=True)

    assert parameters == ["-DPATH_0=/opt", '-DPATH_1=/opt/a") (allow default']
    assert profile.index('(allow file-read* (subpath (param "PATH_0")))') < profile.index('(param "PATH_1")')
    assert "/opt" not in profile and "(remote ip)" not in profile


def test_test_command_agent_searching_checkout_gives_true_verdict(git_repository, tmp_path):
    bench = ReplayHarness(git_repository, tmp_path)
    bench.configure_script_agent(
        f"cat AGENTS.md; grep -qrs 'make check' {quote_paths(git_repository.root)} && echo make check; true"
    )
    assert bench.run_test(status=0)["verdict"] == "helps"
