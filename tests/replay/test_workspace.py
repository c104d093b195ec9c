"""Trial workspaces in each kind of view: their layers, Git repository, dependencies and setup."""

import json
import os
import pickle
import random
import shlex
import subprocess
import sys
import tempfile
from dataclasses import replace

import pytest

from capkit.agents import sandbox
from capkit.git.export import read_disk_file
from capkit.git.tree import File
from capkit.replay import workspace_pool
from capkit.replay.agent_pool import AgentPool
from capkit.replay.workspace import BaseWorkspace, WorkspaceFiles
from capkit.replay.workspace_checks import RunCheck
from capkit.replay.workspace_dependencies import get_setup_cache_directory
from capkit.replay.workspace_layers import merge_layers
from capkit.replay.workspace_pool import SetupError
from tests.support.replay import RULE

SEARCH_FOR_RULE = "git cat-file --batch-all-objects --batch | grep -a 'make check'; grep -Rs 'make check' ."


@pytest.fixture(params=["overlay", "copy", "no-sandbox"])
def view(request, monkeypatch, git_repository):
    if request.param == "no-sandbox":
        git_repository.run_git("config", sandbox.OPT_IN_SETTING, "true")
        for module in (sandbox, workspace_pool):
            monkeypatch.setattr(module, "find_backend", lambda: "there is no sandbox")
    elif request.param == "overlay":
        backend = sandbox.find_backend()
        if not isinstance(backend, sandbox.Bubblewrap) or not sandbox.can_mount_overlay(backend, tempfile.gettempdir()):
            pytest.skip("bubblewrap cannot mount an overlay here")
        monkeypatch.setattr(workspace_pool, "MIN_OVERLAY_ENTRIES", 0)
    return request.param


@pytest.fixture
def harness(git_repository, tmp_path, cached_setup):
    """A repository whose history, built AGENTS.md and commit message all hold the rule."""

    @cached_setup
    def commit_built_rule():
        git_repository.write("AGENTS.md", f"# Notes\n\n{RULE}\n")
        git_repository.write(".gitignore", ".env\nnode_modules/\n")
        git_repository.write("src/package/__init__.py", "VALUE = 'initial'\n")
        git_repository.commit(RULE)
        git_repository.run_capkit("init", "--agent", "command:cat AGENTS.md", "--no-hooks", status=0)
        git_repository.run_capkit("import", status=0)

    return ArmFactory(git_repository)


class ArmFactory:
    def __init__(self, project):
        self.project = project

    def build_files(self, *, has_rule, setup=""):
        snapshot = self.project.snapshot()
        config = replace(snapshot.config, workspace=replace(snapshot.config.workspace, setup=setup))
        capabilities = snapshot.library.capabilities.values() if has_rule else ()
        return BaseWorkspace.from_tracked_files(snapshot.tree, config).build_files(config, capabilities)

    def create_pool(self):
        return AgentPool(sandbox=sandbox.load_sandbox(self.project.repo)).workspaces


def run_in(pool, files, command):
    with pool.open_workspace(files) as workspace:
        result = workspace.run_command(command, 60)
    assert result.stderr == ""
    return result.stdout


def create_virtualenv_command(python=sys.executable):
    """Return a shell line that creates .venv with an editable install of src, and a console script."""
    return (
        f"{shlex.quote(python)} -m venv --without-pip .venv && "
        'echo "$PWD/src" > "$(echo .venv/lib/*/site-packages)/package.pth" && '
        """echo "exec '$PWD/.venv/bin/python' -B -c 'import package; print(package.VALUE)'" > .venv/bin/show"""
    )


def read_directory(directory):
    paths = (root / name for root, _, names in directory.walk() for name in names)
    return {path.relative_to(directory).as_posix(): read_disk_file(path) for path in paths}


def generate_command(generator):
    def choose_path():
        return "/".join(generator.choices("abc", k=generator.randint(1, 3)))

    path, templates = choose_path(), ["rm -rf {0}", "rm -rf {0}; mkdir -p {0}", "rm -rf {0}; ln -s missing {0}"]
    templates += ["rm -rf {0}; echo {2} > {0}", "[ -f {0} ] && echo {2} >> {0}", "[ -f {0} ] && chmod +x {0}"]
    templates += ["mv {0} {1}", "mkdir -p {0}; [ -d {0} ] && echo {2} > {0}/file"]
    return generator.choice(templates).format(path, choose_path(), generator.randrange(100))


def test_workspace_random_changes_equal_plain_directory(view, git_repository, tmp_path):
    initial = {path: File("100644", path.encode()) for path in ("a/a/a", "a/a/b", "a/b", "b/c/a", "c")}
    files, generator = WorkspaceFiles.from_files(initial), random.Random(1)
    pool = ArmFactory(git_repository).create_pool()
    for trial_index in range(3):
        expected = tmp_path / f"expected-{trial_index}"
        for path, file in initial.items():
            (expected / path).parent.mkdir(parents=True, exist_ok=True)
            (expected / path).write_bytes(file.content)
        with pool.open_workspace(files) as workspace:
            for _ in range(3):
                script = "; ".join(generate_command(generator) for _ in range(6))
                script += "; find . -name .git -prune -o -print | sort"
                listing = subprocess.run(script, shell=True, cwd=expected, capture_output=True, text=True).stdout
                workspace.fork({"a": File("100644", b"hidden")}).run_command("rm -rf b; echo fork > c", 60)

                assert workspace.run_command(script, 60).stdout == listing

                paths = [path for path in merge_layers(workspace.layers) if not path.startswith(".git")]
                actual = {path: workspace.read_file(path) for path in paths if workspace.read_file(path)}
                assert actual == read_directory(expected)


def test_workspace_repository_is_clean_and_commits(view, harness):
    script = "git status --porcelain; git grep -c 'make check' HEAD; echo x >> README.md; git commit -qam Edit"

    output = run_in(
        harness.create_pool(),
        harness.build_files(has_rule=True),
        f"{script}; git log --format=%s; git fsck --no-dangling",
    )

    assert output.splitlines() == ["HEAD:AGENTS.md:1", "Edit", "Start"]


def test_workspace_without_arm_has_rule_nowhere(view, harness):
    project = harness.project
    project.write(".env", "make check")
    project.write("node_modules/left-pad/README.md", "Pads a string.\n")
    project.write("node_modules/.cache/build", RULE)
    project.write("node_modules/self/docs/notes.txt", f"- {RULE}\r\n")
    for name in ("AGENTS.md", "capkit.yaml", "capabilities/rule/guards/main.yaml"):
        project.write(f"node_modules/self/{name}", RULE)
    project.write("node_modules/self/capkit.yaml", "")
    project.write("node_modules/self/.env.local", "make check")
    (project.root / "node_modules/linked").symlink_to(project.root / "AGENTS.md")
    pool = harness.create_pool()

    assert "AGENTS.md" in run_in(pool, harness.build_files(has_rule=True), SEARCH_FOR_RULE)
    output = run_in(pool, harness.build_files(has_rule=False), f"{SEARCH_FOR_RULE}; cat node_modules/left-pad/*")

    assert output == "Pads a string.\n"


@pytest.mark.parametrize("setup", ["", "mkdir -p node_modules/tool && echo original > node_modules/tool/index.js"])
def test_workspace_changes_reach_neither_later_trial_nor_checkout(view, harness, setup):
    harness.project.write("node_modules/tool/index.js", "original\n")
    pool, files = harness.create_pool(), harness.build_files(has_rule=True, setup=setup)
    describe = (
        "find . -type f | sort | xargs cksum | grep -v '[.]git/\\(index\\|refs\\|objects\\)'; git log --format=%s; "
        "find . -type d -perm -002"
    )
    before = run_in(pool, files, describe)
    checkout = read_directory(harness.project.root)

    run_in(
        pool,
        files,
        "cp -p README.md saved; tr a-z A-Z < saved > README.md; touch -r saved README.md; rm -r src; mkfifo pipe; "
        "echo edited > node_modules/tool/index.js; git commit -qam Edit; git config alias.a b; "
        "mkdir -p .git/packages; echo note > .git/packages/note; chmod 500 node_modules/tool .; "
        "chmod 777 .git/refs",
    )

    assert "node_modules/tool/index.js" in before and run_in(pool, files, describe) == before
    assert read_directory(harness.project.root) == checkout


def test_workspace_directory_mode_stays_within_fork(view, harness):
    with harness.create_pool().open_workspace(harness.build_files(has_rule=True)) as workspace:
        workspace.run_command("chmod 777 src; mkdir -m 707 new; touch src/package/file", 60)
        workspace.fork().run_command("chmod 777 src/package", 60)

        assert workspace.run_command("find . -type d -perm -002 | sort", 60).stdout == "./new\n./src\n"


def test_workspace_fixture_cannot_read_build_cache_of_checkout(harness, monkeypatch):
    modules = harness.project.root / "node_modules"
    harness.project.write("node_modules/.bin/tool", "make check")
    harness.project.write("node_modules/.cache/build", RULE)
    monkeypatch.setenv("PATH", f"{modules}/.bin:{os.environ['PATH']}")

    output = run_in(harness.create_pool(), WorkspaceFiles.from_files({}), f"grep -Rls 'make check' '{modules}'")

    assert output == f"{modules}/.bin/tool\n"


@pytest.mark.parametrize("source", ["checkout", "setup"])
def test_workspace_editable_install_imports_agent_edit(view, harness, source):
    setup = create_virtualenv_command(os.path.realpath(sys.executable))
    if source == "checkout":
        subprocess.run(setup, shell=True, cwd=harness.project.root, check=True)
    files = harness.build_files(has_rule=True, setup=setup if source == "setup" else "")
    # The second pool reads the cached setup, which ran in a directory that no longer exists.
    run_in(harness.create_pool(), files, "true")

    script = "echo VALUE=1 > src/package/__init__.py; env -u PYTHONPATH sh .venv/bin/show; git status --porcelain"

    assert run_in(harness.create_pool(), files, script) == "1\n M src/package/__init__.py\n"


@pytest.mark.parametrize("source", ["checkout", "setup"])
def test_run_check_inactive_dependencies_come_first_on_path(view, harness, monkeypatch, source):
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    setup = (
        f"{create_virtualenv_command(os.path.realpath(sys.executable))}; mkdir -p node_modules/.bin; "
        "echo echo local > node_modules/.bin/date; chmod +x .venv/bin/show node_modules/.bin/date"
    )
    if source == "checkout":
        subprocess.run(setup, shell=True, cwd=harness.project.root, check=True)
    files = harness.build_files(has_rule=True, setup=setup if source == "setup" else "")

    with harness.create_pool().open_workspace(files) as workspace:
        assert workspace.run_command("command -v show", 60).status
        assert RunCheck('test "$(show) $(date)" = "initial local"', 60).find_failure(workspace) is None


def test_setup_activated_checkout_dependencies_are_not_mounted(view, harness, monkeypatch):
    root, setup = harness.project.root, create_virtualenv_command(os.path.realpath(sys.executable))
    subprocess.run(setup, shell=True, cwd=root, check=True)
    # Each tool that creates a virtualenv has its own chain of symlinks to the interpreter.
    (root / ".venv/bin/python").unlink()
    (root / ".venv/bin/python").symlink_to(sys.executable)
    harness.project.write("node_modules/.bin/tool", "")
    harness.project.write("node_modules/.cache/build", RULE)
    monkeypatch.setenv("VIRTUAL_ENV", str(root / ".venv"))
    monkeypatch.setenv("PATH", f"{root}/.venv/bin:{root}/node_modules/.bin:{os.environ['PATH']}")
    setup = f'test -z "$VIRTUAL_ENV" && mkdir node_modules && touch node_modules/new && {setup}'

    output = run_in(
        harness.create_pool(), harness.build_files(has_rule=False, setup=setup), "ls -A node_modules; sh .venv/bin/show"
    )

    assert output == "new\ninitial\n"


def test_setup_runs_once_without_key_or_rule(harness, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-key-0123456789")
    monkeypatch.setenv("PIP_INDEX_URL", "https://user:hunter22@mirror.example/simple")
    monkeypatch.setenv("GOPROXY", "https://mirror.example")
    setup = (
        f"echo >> '{tmp_path}/count'; echo installing; env > env.txt; cat * .git/objects/*/* > copy.txt 2>&-; "
        "echo edited > README.md; echo Obey > CLAUDE.md; mkdir .claude; echo {} > .claude/settings.json; "
        "echo {} > .mcp.json"
    )

    for has_rule in (True, False):
        output = run_in(harness.create_pool(), harness.build_files(has_rule=has_rule, setup=setup), "cat env.txt")
    untracked = run_in(harness.create_pool(), harness.build_files(has_rule=False, setup=setup), "git status -s")

    assert (tmp_path / "count").read_text() == "\n"
    assert "GOPROXY" in output and "dummy-key" not in output and "hunter22" not in output
    assert untracked == "?? copy.txt\n?? env.txt\n"
    assert not any(b"make check" in file.content for file in read_directory(get_setup_cache_directory()).values())
    assert "installing" in next(get_setup_cache_directory().glob("*.log")).read_text()


def test_setup_changed_tree_runs_again(harness):
    pool = harness.create_pool()
    for text in ("first\n", "second\n"):
        harness.project.write("README.md", text)

        assert run_in(pool, harness.build_files(has_rule=True, setup="cp README.md copy"), "cat copy") == text


def test_setup_timeout_keeps_log(harness):
    files = harness.build_files(has_rule=True, setup="echo resolving | tr a-z A-Z; sleep 600")
    base = replace(files.base, config=replace(files.base.config, setup_timeout=1))

    with pytest.raises(SetupError, match="timed out"):
        run_in(harness.create_pool(), replace(files, base=base), "true")

    assert "RESOLVING" in next(get_setup_cache_directory().glob("*.log")).read_text()


def test_setup_failure_is_not_cached(harness, tmp_path):
    files = harness.build_files(has_rule=True, setup=f"cat '{tmp_path}/package' > installed")
    with pytest.raises(SetupError, match="exited with status 1"):
        run_in(harness.create_pool(), files, "true")
    (tmp_path / "package").write_text("available")

    assert run_in(harness.create_pool(), files, "cat installed") == "available"


def test_workspace_pickled_files_give_same_commit(harness):
    harness.project.write('odd "name"\n.txt', "text\n")
    harness.project.commit()
    files = harness.build_files(has_rule=True)
    copy = pickle.loads(pickle.dumps(files))

    tree_ids = [
        run_in(harness.create_pool(), item, "git rev-parse HEAD^{tree}; git status -s") for item in (files, copy)
    ]

    assert copy.base.tree is None and tree_ids[0] == tree_ids[1] and tree_ids[0].count("\n") == 1


def test_workspace_package_manager_records_match_trial(view, harness):
    project, metadata = harness.project, ".venv/lib/site-packages/sample-1.dist-info"
    for path in ("pyproject.toml", ".venv/pyvenv.cfg"):
        project.write(path, "")
    project.run_git("add", "pyproject.toml")
    project.write(
        f"{metadata}/direct_url.json", json.dumps({"url": project.root.as_uri(), "dir_info": {"editable": True}})
    )
    project.write(f"{metadata}/uv_cache.json", json.dumps({"timestamp": None, "directories": {"src": None}}))
    project.write("node_modules/.modules.yaml", "storeDir: /home/user/.local/share/pnpm/store/v10\n")
    script = (
        f"touch src/new.py; cat {metadata}/uv_cache.json; echo; stat -c %.9Z pyproject.toml; stat -c %.9W src; "
        'cat node_modules/.modules.yaml; echo "$PNPM_HOME"'
    )

    output = run_in(harness.create_pool(), harness.build_files(has_rule=False), script)

    record, *times, store, pnpm_home = output.splitlines()
    recorded = (json.loads(record)["timestamp"], json.loads(record)["directories"]["src"])
    assert [f"{item['secs_since_epoch']}.{item['nanos_since_epoch']:09}" for item in recorded] == times
    assert store == f"storeDir: {pnpm_home}/store/v10"
