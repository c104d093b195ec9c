"""Input over a documented limit is rejected with its rule id, in a process with too little memory to load it."""

import json
import select
import socket
import subprocess
import sys

import pytest

from capkit.errors import InputError
from capkit.git.tree import read_staged_tree
from capkit.replay.workspace import BaseFiles
from tests.support.project import CommandResult

MIB = 2**20
MEMORY_LIMIT_KIB = 900 * 1024
GUARD = "capabilities/style/guards/main.yaml"
EXPONENTIAL_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def run_with_memory_limit(project, *arguments):
    command = [
        "sh",
        "-c",
        f'ulimit -v {MEMORY_LIMIT_KIB}; exec "$@"',
        "sh",
        sys.executable,
        "-m",
        "capkit",
        *arguments,
        "--json",
    ]
    process = subprocess.run(command, cwd=project.root, capture_output=True, text=True)
    assert process.returncode in (1, 2, 3) and "Traceback" not in process.stderr, process.stdout + process.stderr
    return CommandResult(process.returncode, process.stdout, process.stderr)


def extend_file(project, path, size):
    """Extend `path` to `size` bytes as a sparse file."""
    project.write(path, project.read(path) if (project.root / path).exists() else "")
    with (project.root / path).open("r+b") as file:
        file.truncate(size)


@pytest.mark.parametrize(
    ("path", "size", "arguments", "expected_message"),
    [
        ("capkit.yaml", 17 * MIB, ["check"], "larger than 16 MiB"),
        ("AGENTS.md", 300 * MIB, ["build"], "larger than 16 MiB"),
        ("CLAUDE.md", 5 * MIB, ["import", "CLAUDE.md"], "over 4 MiB"),
        ("capabilities/style/data.bin", 17 * MIB, ["check"], "larger than 16 MiB"),
        (f"ledger/{'0' * 64}.commit", 5 * MIB, ["verify"], "larger than 4 MiB"),
        ("huge.csv", 2048 * MIB, ["record", "huge.csv"], "64 MiB"),
        ("huge.json", 2**20 * MIB, ["mine", "huge.json"], "128 MiB"),
        ("huge.yaml", 2048 * MIB, ["bench", "huge.yaml"], "MiB"),
        ("huge.json", 2048 * MIB, ["audit", "--from", "huge.json", "--apply"], "MiB"),
        ("huge.json", 2048 * MIB, ["audit", "--combine", "huge.json"], "MiB"),
    ],
)
def test_oversized_file_is_rejected(populated_project, path, size, arguments, expected_message):
    extend_file(populated_project, path, size)
    assert expected_message in run_with_memory_limit(populated_project, *arguments).stdout


def track_copies(project, paths, size):
    """Add `paths` to the index, sharing one blob of `size` bytes, without writing them to the working tree."""
    extend_file(project, "zeros", size)
    blob = project.run_git("hash-object", "-w", "zeros")
    listing = "".join(f"100644 {blob}\t{path}\n" for path in paths)
    project.repo.run("update-index", "--index-info", stdin=listing.encode())
    project.repo.run("update-index", "--skip-worktree", "--stdin", stdin="\n".join(paths).encode())


def test_oversized_ledger_is_rejected(populated_project):
    track_copies(populated_project, [f"ledger/{number:064x}.commit" for number in range(700)], 3 * MIB)
    for command in ("check", "verify"):
        assert run_with_memory_limit(populated_project, command).rules == {"ledger-too-large"}


def test_ledger_too_many_files_is_rejected_before_listing_trees(populated_project, monkeypatch):
    monkeypatch.setattr("capkit.ledger.reader.MAX_ENTRIES", len(list(populated_project.root.glob("ledger/*"))))
    populated_project.write(f"ledger/{'0' * 64}.commit", "One too many")
    monkeypatch.delattr("capkit.git.tree.read_tree_object")
    for command in ("check", "verify"):
        assert populated_project.run_capkit(command, "--json", status=1).rules == {"ledger-too-large"}


@pytest.mark.parametrize("limit", ["MAX_ENTRIES", "MAX_LEDGER_BYTES"])
def test_new_entry_over_ledger_limit_is_rejected(populated_project, monkeypatch, limit):
    before = set(populated_project.root.glob("ledger/*"))
    present = len(before) if limit == "MAX_ENTRIES" else sum(file.stat().st_size for file in before)
    monkeypatch.setattr(f"capkit.ledger.reader.{limit}", present)
    refused = populated_project.run_capkit("keys", "rotate", "--json", status=1)
    assert refused.rules == {"ledger-too-large"}
    assert "with this decision" in refused.stdout
    assert set(populated_project.root.glob("ledger/*")) == before


def test_workspace_too_large_to_send_to_cluster_is_rejected(populated_project):
    track_copies(populated_project, [f"data/{number}" for number in range(350)], 3 * MIB)
    with pytest.raises(InputError, match="more than 1 GiB"):
        BaseFiles(0, read_staged_tree(populated_project.repo), {}).read_files()


def test_mine_out_of_memory_reports_transcript(populated_project):
    populated_project.write("swarm.json", '{"messages": [' + "{}," * 15_000_000 + "{}]}")
    [finding] = run_with_memory_limit(populated_project, "mine", "swarm.json").json["findings"]
    assert (finding["rule"], finding["path"]) == ("out-of-memory", "swarm.json")


@pytest.mark.parametrize("path", [GUARD, "capkit.yaml"])
@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (EXPONENTIAL_ALIASES, "20,000 values"),
        ("a: " + "[" * 100_000, "32 levels"),
        ("# x\n" * 70_000, "262,144 characters"),
    ],
    ids=["aliases", "nesting", "length"],
)
def test_yaml_over_limit_is_rejected(populated_project, path, text, expected_message):
    populated_project.write(path, text)
    [finding] = run_with_memory_limit(populated_project, "check").json["findings"]
    assert finding["path"] == path and expected_message in finding["problem"]


def test_agent_unbounded_output_is_invalid(populated_project):
    outcome = run_with_memory_limit(populated_project, "test", "style", "--agent", "command:yes", "--jobs", "1")
    assert outcome.json["results"][0]["verdict"] == "invalid" and "16 MiB" in outcome.stdout


def test_check_large_unread_file_passes(populated_project):
    populated_project.write(".claude/skills/maps/SKILL.md", "---\nname: maps\ndescription: Maps\n---\nOne.\nTwo.\n")
    extend_file(populated_project, ".claude/skills/maps/atlas.bin", 17 * MIB)
    populated_project.commit()
    populated_project.write(".claude/skills/maps/SKILL.md", "---\nname: maps\ndescription: Maps\n---\nOne.\n")
    populated_project.run_capkit("check", status=0)


@pytest.mark.parametrize("id_template", ["../outside", "{outside}", "tests/../../../outside"])
def test_id_outside_repository_is_rejected(populated_project, tmp_path, id_template):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/CAPABILITY.md").write_text("---\ngoal: Stay private\n---\nStay private.\n")
    name, before = id_template.format(outside=tmp_path / "outside"), set(tmp_path.glob("outside*/**/*"))
    commands = ["new", "new --ephemeral", "show", "test", "admit", "restore", "draft", "policy", "inbox show", "run"]
    for arguments in [
        *commands,
        "import",
        "run --install",
        "run --resume",
        "observe x --kind revert --source x --pattern",
    ]:
        assert "Stay private" not in populated_project.run_capkit(*arguments.split(), name, status=2).output
    assert set(tmp_path.glob("outside*/**/*")) == before


@pytest.mark.parametrize(
    ("path", "rule"),
    [("capkit.yaml", "link"), ("capabilities/style/notes.md", "link"), (GUARD, "link"), ("AGENTS.md", "unsafe-path")],
)
def test_symlink_outside_repository_is_rejected(populated_project, tmp_path, path, rule):
    (tmp_path / "outside").write_text("Stay private.\n")
    (populated_project.root / path).unlink(missing_ok=True)
    (populated_project.root / path).symlink_to(tmp_path / "outside")
    outcome = populated_project.run_capkit("check", "--json", status=1)
    assert rule in outcome.rules and "Stay private" not in outcome.output + populated_project.run_capkit("build").output
    assert (tmp_path / "outside").read_text() == "Stay private.\n"


@pytest.mark.parametrize(
    ("lines", "rule"),
    [
        ("workspace: ../../..\nexpect: [contains: x]", "bad-fixture"),
        ("workspace: {outside}\nexpect: [contains: x]", "bad-fixture"),
        ("expect: [file: ../outside]", "bad-path"),
        ("expect: [json_schema: {{$ref: 'file://{outside}/schema.json'}}]", "bad-schema"),
    ],
)
def test_guard_path_outside_repository_is_rejected(populated_project, tmp_path, lines, rule):
    (tmp_path / "schema.json").write_text(json.dumps({"type": "object"}))
    populated_project.write(GUARD, f"prompt: Which?\n{lines.format(outside=tmp_path)}\n")
    assert rule in populated_project.run_capkit("check", "--json", status=1).rules


def test_import_outside_repository_is_rejected(populated_project):
    populated_project.write_rule("style", "Follow @../../../outside.md", "ruff")
    assert "outside.md" in populated_project.run_capkit("check", status=1, rule="outside-import").output


def test_schema_remote_reference_is_not_fetched(populated_project):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        populated_project.write(GUARD, f"prompt: Which?\nexpect: [json_schema: {{$ref: '{address}'}}]\n")
        assert "bad-schema" in populated_project.run_capkit("check", "--json", status=1).rules
        assert select.select([server], [], [], 0)[0] == []
