import pytest

from tests.curation.test_adopt import make_library


@pytest.mark.parametrize("setting", ["GIT_DIR", "GIT_OBJECT_DIRECTORY", "safe.bareRepository"])
def test_adopt_host_git_setting_does_not_reach_fetched_repository(project, agent, tmp_path, monkeypatch, setting):
    library = make_library(tmp_path / "library", agent)
    commit = library.run_git("rev-parse", "HEAD")
    if setting == "safe.bareRepository":
        project.run_git("config", "--global", setting, "explicit")
    else:
        monkeypatch.setenv(setting, str(project.root / (".git" if setting == "GIT_DIR" else ".git/objects")))

    project.run_capkit("adopt", library.root, "capabilities/tests", "--commit", commit, status=0)

    assert project.get_states() == {"tests": "candidate"}
