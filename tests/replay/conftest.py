import pytest

from tests.support.api_stub import ApiStub
from tests.support.replay import ReplayHarness, get_instructions


@pytest.fixture
def stub(monkeypatch):
    """An API model that repeats its system message."""
    with ApiStub(lambda request: get_instructions(request) or "I do not know.") as server:
        server.set_environment(monkeypatch)
        yield server


@pytest.fixture
def harness(git_repository, tmp_path, cached_setup):
    @cached_setup
    def initialize_capkit():
        ReplayHarness(git_repository, tmp_path)

    return ReplayHarness(git_repository, tmp_path)


@pytest.fixture
def api(harness, stub):
    harness.configure("openai:stub")
    return harness
