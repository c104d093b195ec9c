import shutil

import pytest

from tests.support.command_list import AGENT
from tests.support.project import Project, use_home


@pytest.fixture(scope="session")
def _populated_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("populated")
    (directory / "home").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        use_home(patch, directory / "home")
        project = Project.create(directory / "project")
        project.write("AGENTS.md", "# Notes\n")
        project.write("costs.csv", "family,baseline,direct\ncafé,10,4\ncafé,10,3\n")
        project.run_capkit("init", "--agent", AGENT, "--no-hooks", status=0)
        project.commit()
        project.admit_rule("tests", "Run the tests with `make check` → café.", "make check")
        project.write_rule("style", "Format with `ruff format`.", "ruff format")
        project.run_capkit(
            "observe", "Ran black", "--kind", "revert", "--source", "PR 1", "--pattern", "style", status=0
        )
        project.run_capkit("record", "costs.csv", status=0)
        project.run_capkit("verify", status=0)
    return directory


@pytest.fixture
def populated_project(_populated_template, tmp_path, home):
    """A repository with an active rule, a candidate and something in each local store."""
    shutil.copytree(_populated_template / "home", home, dirs_exist_ok=True)
    return Project(shutil.copytree(_populated_template / "project", tmp_path / "mon café 项目"))
