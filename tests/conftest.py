import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.project import Project, ScriptedAgent, use_home
from tests.support.templates import TemplateCache, clear_directory

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A lazy import that resolves while a test has patched its source would keep the patched value for all later tests.
sys.set_lazy_imports_filter(lambda _importer, module_name, _names: not module_name.startswith("capkit"))

REAL_HOME = Path.home()


def pytest_xdist_auto_num_workers():
    """Use one more worker than there are cores, because many tests wait for a subprocess or a timeout."""
    return os.process_cpu_count() + 1


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("home")
    use_home(monkeypatch, directory)
    return directory


@pytest.fixture
def model_cache(monkeypatch):
    """Lets a test use the downloaded model, which is too large to fetch for each temporary home."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(REAL_HOME / ".cache"))
    # The other cores run other tests, and the model's threads would spin while they wait for one.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def template_cache(tmp_path_factory):
    return TemplateCache(tmp_path_factory.mktemp("templates"))


@pytest.fixture
def agent_directory(tmp_path_factory):
    """An empty directory at the same path for every test, because the templates' signed configuration names it."""
    directory = tmp_path_factory.getbasetemp() / "scripted-agent"
    directory.mkdir(exist_ok=True)
    clear_directory(directory)
    return directory


@pytest.fixture
def cached_setup(template_cache, tmp_path, home, agent_directory):
    """A decorator that runs a setup function on `git_repository` now, or copies its result from an earlier test."""
    project = Project(tmp_path / "my project")
    project.root.mkdir()
    return lambda setup: template_cache.apply(setup, project, home, agent_directory)


@pytest.fixture
def git_repository(tmp_path, cached_setup):
    """A repository with one commit and no capkit. The space in its path is deliberate."""
    root = tmp_path / "my project"

    @cached_setup
    def create_repository():
        Project.create(root)

    return Project(root)


@pytest.fixture
def agent(agent_directory):
    return ScriptedAgent(agent_directory / "behaviour")


@pytest.fixture
def project(git_repository, agent, cached_setup):
    """A repository where capkit is set up with the scripted agent."""

    @cached_setup
    def initialize_capkit(agent_spec=agent.spec):
        git_repository.run_capkit("init", "--agent", agent_spec, "--no-hooks", status=0)

    return git_repository


@pytest.fixture(scope="session")
def corpus():
    directory = Path(__file__).parents[2] / "shared" / "corpus"
    if not directory.is_dir():
        pytest.skip("the corpus of real files is not beside this checkout")
    return directory
