import shutil

import pytest

from capkit.errors import InputError
from capkit.git.tree import read_head_tree
from tests.support.project import Project
from tests.support.replay import ReplayHarness

needs_lfs = pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")


@pytest.fixture
def harness(git_repository, tmp_path):
    return ReplayHarness(git_repository, tmp_path)


@pytest.fixture
def lfs_harness(harness):
    harness.project.run_git("lfs", "install", "--skip-repo")
    harness.project.run_git("lfs", "track", "*.bin")
    harness.project.write("data/model.bin", "weights\n")
    harness.write_guard({"contains": "make check"}, {"run": "grep -qx weights data/model.bin"})
    harness.project.commit()
    return harness


@needs_lfs
def test_workspace_lfs_file_has_current_content(lfs_harness):
    pointer = lfs_harness.project.run_git("show", "HEAD:data/model.bin") + "\n"
    lfs_harness.project.write("pointer.txt", pointer.replace("size 8", "size 9"))
    lfs_harness.project.commit()
    lfs_harness.project.write("data/model.bin", "edited\n")
    lfs_harness.write_guard(
        {"contains": "make check"}, {"run": "grep -qx edited data/model.bin && grep -q oid pointer.txt"}
    )
    assert lfs_harness.run_test(status=0)["verdict"] == "helps"


@needs_lfs
def test_workspace_lfs_file_in_fixture_has_content(lfs_harness):
    lfs_harness.project.write("capabilities/run-tests/fixtures/app/input.bin", "fixture\n")
    lfs_harness.write_guard({"contains": "make check"}, {"run": "grep -qx fixture input.bin"}, workspace="fixtures/app")
    assert lfs_harness.run_test(status=0)["verdict"] == "helps"


@needs_lfs
def test_workspace_lfs_object_not_downloaded_is_fetched(lfs_harness, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_LFS_SKIP_SMUDGE", "1")
    lfs_harness.project.run_git(
        "clone", "-q", lfs_harness.project.root.as_uri().replace("%20", " "), tmp_path / "clone"
    )
    clone = Project(tmp_path / "clone")
    assert clone.read("data/model.bin").startswith("version ")
    assert clone.run_capkit("test", "--json", status=0).json["results"][0]["verdict"] == "helps"


@needs_lfs
def test_workspace_lfs_object_unavailable_is_undecided(lfs_harness):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5\n"
    lfs_harness.project.write("data/model.bin", pointer)
    lfs_harness.project.run_capkit("test", status=3, rule="lfs-unavailable")


def test_workspace_partial_clone_fetches_in_batches(harness, tmp_path):
    for index in range(40):
        harness.project.write(f"source/{index}.txt", f"{index}\n")
    harness.write_guard({"contains": "make check"}, {"file": "source/39.txt"})
    harness.project.commit()
    harness.project.run_git("config", "uploadpack.allowFilter", "true")
    harness.project.run_git(
        "clone", "-q", "--filter=blob:none", "--sparse", harness.project.root.as_uri(), tmp_path / "clone"
    )
    clone = Project(tmp_path / "clone")

    assert clone.run_capkit("test", "--json", status=0).json["results"][0]["verdict"] == "helps"

    assert len(list(clone.root.glob(".git/objects/pack/*.pack"))) < 10


def test_read_many_cached_blob_over_limit_is_refused(git_repository):
    tree = read_head_tree(git_repository.repo)
    tree.read("README.md")
    with pytest.raises(InputError, match="larger than"):
        tree.read_many(["README.md"], limit=4)


def test_workspace_submodule_has_recorded_content(harness, tmp_path):
    library = Project.create(tmp_path / "library")
    library.write("lib.txt", "recorded\n")
    library.commit()
    harness.project.run_git("-c", "protocol.file.allow=always", "submodule", "add", "-q", library.root, "vendor/lib")
    (harness.project.root / "link").symlink_to("vendor/lib/lib.txt")
    harness.write_guard({"contains": "make check"}, {"run": "grep -qx recorded link && test ! -e vendor/lib/.git"})
    harness.project.commit()
    harness.project.write("vendor/lib/lib.txt", "uncommitted\n")
    assert harness.run_test(status=0)["verdict"] == "helps"

    harness.project.run_git("update-index", "--cacheinfo", f"160000,{'1' * 40},vendor/lib")
    harness.project.run_git("commit", "-qm", "Move the submodule")
    harness.project.run_git("tag", "moved")
    harness.write_guard({"contains": "make check"}, commit="moved")
    harness.project.run_capkit("test", status=3, rule="submodule-unavailable")
