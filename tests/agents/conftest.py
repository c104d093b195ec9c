import pytest

from capkit.agents.environment import PROXY_VARIABLES
from tests.support.api_stub import ApiStub


@pytest.fixture
def stub(monkeypatch):
    for name in PROXY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with ApiStub() as server:
        server.set_environment(monkeypatch)
        yield server


@pytest.fixture
def trial_directories(tmp_path):
    """A trial's workspace and home."""
    made = {"workspace": tmp_path / "trial" / "work", "home": tmp_path / "trial" / "home"}
    for directory in made.values():
        directory.mkdir(parents=True)
    return made
