import pytest

from tests.support.team import add_remote


@pytest.fixture
def remote(project):
    """The bare `origin` of `project`, with main pushed."""
    bare = add_remote(project)
    project.run_git("push", "-q", "--no-verify", "-u", "origin", "main")
    return bare


@pytest.fixture
def project_with_hooks(project):
    project.run_capkit("hook", "install", status=0)
    return project
