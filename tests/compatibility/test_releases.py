"""Repositories written by every release still load. If this fails, fix the code, never the fixture."""

import json
import shutil

import pytest

from capkit import __version__
from tests.compatibility.readings import RELEASES, read_all_outputs
from tests.support.project import Project


@pytest.fixture(params=sorted(path.name for path in RELEASES.iterdir() if path.is_dir()))
def release(request):
    return RELEASES / request.param


@pytest.fixture
def released_project(release, tmp_path):
    Project(tmp_path).run_git("clone", "-q", release / "repository.bundle", "kept")
    project = Project(tmp_path / "kept")
    shutil.copytree(release / "local", project.repo.state_directory)
    return project


def test_current_release_has_fixture():
    assert (RELEASES / __version__).is_dir(), "run `python -m tests.compatibility.write_fixture`"


def test_released_repository_outputs_are_unchanged(released_project, release):
    assert read_all_outputs(released_project) == json.loads((release / "readings.json").read_bytes())


def test_released_repository_verifies(released_project):
    for command in ("verify", "check", "build --check", "show retired", "show old-port", "autonomy tally"):
        released_project.run_capkit(*command.split(), status=0)
    assert released_project.run_git("status", "--porcelain") == ""


def test_released_repository_accepts_new_entries(released_project):
    released_project.run_capkit("ledger", "recover", "--reason", "The fixture holds no private key", status=0)
    released_project.run_capkit("admit", "candidate", status=0)
    released_project.run_capkit("restore", "retired", status=0)
    assert released_project.get_states().items() >= {"candidate": "active", "retired": "active"}.items()
    assert "ruff format" in released_project.read("AGENTS.md") and "retired-word" in released_project.read("AGENTS.md")
    released_project.run_capkit("verify", status=0)
