import pytest

from capkit.errors import InputError
from capkit.git.objects import reject_symlink_parents


@pytest.mark.parametrize("path", ["link/a", "link/new/deeper/a", "real/dangling/new/a", "new/../../outside/new/a"])
def test_reject_symlink_parents_new_directory_outside_repository_raises(git_repository, tmp_path, path):
    (tmp_path / "outside").mkdir()
    (git_repository.root / "real").mkdir()
    (git_repository.root / "link").symlink_to(tmp_path / "outside")
    (git_repository.root / "real" / "dangling").symlink_to(tmp_path / "missing")
    valid_changes = dict.fromkeys(["a", "real/a", "real/new/a", "new/deeper/a"])
    reject_symlink_parents(git_repository.repo, valid_changes)
    with pytest.raises(InputError, match="link"):
        reject_symlink_parents(git_repository.repo, valid_changes | {path: None})
