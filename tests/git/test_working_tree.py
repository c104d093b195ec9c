import os
import shutil
import subprocess
import sys

import pytest

from capkit.git.tree import read_working_tree

# Root can read any directory unless it drops these Linux capabilities.
DROP_PRIVILEGES = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []


def test_read_working_tree_deleted_gitattributes_keeps_line_endings(git_repository):
    git_repository.write(".gitattributes", "* text\n")
    git_repository.commit()
    (git_repository.root / ".gitattributes").unlink()
    git_repository.write("README.md", "Changed.\r\n")
    tree = read_working_tree(git_repository.repo, lambda _: True)
    assert tree.read_many(tree.files) == {"README.md": b"Changed.\r\n"}


def test_build_unreadable_directory_is_not_treated_as_deleted(project):
    if DROP_PRIVILEGES and (not shutil.which("setpriv") or subprocess.run([*DROP_PRIVILEGES, "true"]).returncode):
        pytest.skip("root cannot drop its file access capabilities here")
    project.admit_rule("port", "Use port 8443.", "8443")
    directory = project.root / "capabilities" / "port"
    directory.chmod(0)
    result = subprocess.run(
        [*DROP_PRIVILEGES, sys.executable, "-m", "capkit", "build"], cwd=project.root, capture_output=True, text=True
    )
    directory.chmod(0o755)
    assert "8443" in project.read("AGENTS.md")
    assert result.returncode == 2
    assert "capabilities/port" in result.stdout + result.stderr


@pytest.mark.parametrize("target", ["missing", "empty", "changed"])
@pytest.mark.parametrize("include_untracked", [True, False])
def test_read_working_tree_directory_replaced_by_symlink_omits_files(
    git_repository, tmp_path, target, include_untracked
):
    git_repository.write("data/deep/notes.md", "Tracked.\n")
    git_repository.commit()
    shutil.rmtree(git_repository.root / "data")
    (tmp_path / "empty").mkdir()
    (tmp_path / "changed" / "deep").mkdir(parents=True)
    (tmp_path / "changed" / "deep" / "notes.md").write_text("Outside the repository.\n")
    (git_repository.root / "data").symlink_to(tmp_path / target)
    assert set(read_working_tree(git_repository.repo, lambda _: include_untracked).files) == (
        {"README.md", "data"} if include_untracked else {"README.md"}
    )
