import pytest

from capkit.agents.protocol import AgentError, Task
from capkit.agents.registry import create_agent
from tests.support.llama_server import prepare_gguf_file, start_llama_server
from tests.support.real_programs import only_loopback


@pytest.fixture
def model(model_cache):
    return prepare_gguf_file()


@pytest.mark.parametrize("spec", ["openai:smollm2", "anthropic:smollm2"])
@only_loopback
def test_replay_llama_server_runs_guard(git_repository, model, monkeypatch, spec):
    git_repository.run_capkit("init", "--agent", spec, "--no-hooks", status=0)
    git_repository.write_rule("port", "The staging server listens on port 8443.")
    guard = "prompt: Which port does the staging server listen on? Answer in five words.\nexpect:\n  - contains: 8443\n"
    git_repository.write("capabilities/port/guards/main.yaml", guard)
    with start_llama_server(model) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)

        (result,) = git_repository.run_capkit("test", "port", "--json", status=0).json["results"]

        assert result["verdict"] == "helps"
        attempt = create_agent(spec).run_attempt(Task("Say yes."))
        assert attempt.usage.total > attempt.usage.output > 0 and attempt.cost is None
        with pytest.raises(AgentError, match="answered 400"):
            create_agent(spec).run_attempt(Task("Hello", "Be careful. " * 4000))
