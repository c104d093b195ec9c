import pytest

from capkit.git.repository import enable_query_cache, update_ref
from capkit.git.tree import read_head_tree, read_index_status, read_staged_tree


def test_get_config_value_after_write_returns_new_value(project):
    repo = project.repo
    with enable_query_cache():
        assert repo.get_config_value("remote.Fork.pushUrl") is None
        repo.set_config_value("Remote.Fork.pushurl", "first\nsecond")

        assert repo.get_config_value("remote.Fork.pushUrl") == "first\nsecond"
        assert repo.get_config_value("remote.fork.pushUrl") is None


@pytest.mark.parametrize(
    ("line", "expected"), [("flag", True), ("flag =", False), ("flag = Yes", True), ("flag = 0", False), ("", None)]
)
def test_get_config_flag_matches_git_boolean_syntax(project, line, expected):
    with (project.repo.common_dir / "config").open("a") as file:
        file.write(f"[example]\n{line}\n")

    assert project.repo.get_config_flag("example.flag") is expected


def test_read_head_tree_after_commit_returns_new_files(project):
    with enable_query_cache():
        assert "new.txt" not in read_head_tree(project.repo).files
        project.write("new.txt", "text")
        project.run_git("add", "new.txt")
        project.run_git("commit", "--no-verify", "-m", "Add a file")

        assert read_head_tree(project.repo).read("new.txt") == b"text"


def test_find_commit_cached_after_update_ref_returns_new_commit(project):
    repo = project.repo
    first = repo.resolve_commit("HEAD")
    project.run_git("commit", "--no-verify", "--allow-empty", "-m", "Second")
    with enable_query_cache():
        assert repo.find_commit("HEAD", cached=True) != first
        update_ref(repo, "HEAD", first, "Undo")

        assert repo.find_commit("HEAD", cached=True) == first


def test_read_staged_tree_after_add_returns_new_content(project):
    with enable_query_cache():
        for text in ("one", "two", "one"):
            project.write("new.txt", text)
            project.run_git("add", "new.txt")

            assert read_staged_tree(project.repo).read("new.txt") == text.encode()


def test_read_index_status_classifies_each_file(project):
    for name in ("edited\tfile", "deleted", "skipped", "assumed"):
        project.write(name, "text")
    project.run_git("add", ".")
    project.run_git("update-index", "--skip-worktree", "skipped")
    project.run_git("update-index", "--assume-unchanged", "assumed")
    for name in ("edited\tfile", "skipped", "assumed", "new"):
        project.write(name, "other text")
    (project.root / "deleted").unlink()

    status = read_index_status(project.repo)

    assert (status.modified, status.untracked) == ({"edited\tfile", "deleted"}, {"new"})
    assert (status.hidden, status.has_conflicts) == ({"skipped": "S", "assumed": "h"}, False)
    assert set(status.staged.read_many(["edited\tfile", "deleted", "skipped"]).values()) == {b"text"}
