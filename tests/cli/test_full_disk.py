import asyncio
import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import Client

from capkit.api import Capkit
from capkit.api.mcp_server import create_server


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "disk").mkdir()
    return tmp_path / "disk"


@pytest.fixture
def small_disk_prefix(disk):
    """A command prefix under which `disk` is a 4 MiB file system."""
    small_disk_prefix = ["bwrap", "--dev-bind", "/", "/", "--size", str(4 * 2**20), "--tmpfs", disk]
    if not shutil.which("bwrap") or subprocess.run([*small_disk_prefix, "true"], capture_output=True).returncode:
        pytest.skip("bubblewrap cannot make a small file system here")
    return small_disk_prefix


@pytest.mark.heavy
def test_commands_full_disk_lose_nothing_and_can_be_rerun(populated_project, disk, small_disk_prefix):
    populated_project.write("AGENTS.md", "Keep this line.\n\n" + populated_project.read("AGENTS.md"))
    populated_project.run_git("commit", "-qm", "Add a line by hand", "AGENTS.md")

    command = [*small_disk_prefix, sys.executable, "-m", "tests.support.full_disk", populated_project.root, disk]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    assert process.returncode == 0, process.stdout + process.stderr


def test_trial_full_temporary_directory_is_invalid(populated_project, disk, small_disk_prefix):
    populated_project.write(
        "capabilities/style/guards/main.yaml", "prompt: Format it\nexpect:\n  - run: test -s done\n"
    )
    agent = "command:cat AGENTS.md; grep -q Format && head -c 5000000 /dev/zero > log; echo yes > done; true"
    command = [
        *small_disk_prefix,
        sys.executable,
        "-m",
        "capkit",
        "test",
        "style",
        "--agent",
        agent,
        "--jobs",
        "1",
        "--json",
    ]

    process = subprocess.run(
        command, cwd=populated_project.root, env=os.environ | {"TMPDIR": str(disk)}, capture_output=True, text=True
    )

    assert json.loads(process.stdout)["results"][0]["verdict"] == "invalid" and "is full" in process.stdout


def test_mcp_full_disk_returns_error(populated_project, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def queue_observation():
        async with Client(create_server(Capkit(populated_project.root))) as client:
            return await client.call_tool("queue_observation", {"note": "Ran black", "kind": "revert", "source": "2"})

    monkeypatch.setattr("capkit.inbox.store.write_atomically", raise_disk_full)
    assert "No space left on device; check" in asyncio.run(queue_observation()).content[0].text
