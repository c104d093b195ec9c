import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from capkit.agents import local
from capkit.agents.local import LocalModel, prepare_converted_model
from capkit.agents.protocol import AgentError, AgentTimeoutError, Task
from capkit.agents.registry import create_agent
from capkit.transcripts.events import Usage

QUESTION = "Which port does the staging server listen on?"


class RankedModel:
    """Returns its samples best first, as the library does."""

    def __init__(self):
        self.passes = 0

    def sample_answers(self, _system, prompt, count, _limit, _stop):
        self.passes += 1
        return [(f"{prompt} {self.passes} {rank}", Usage()) for rank in range(count)]


@pytest.mark.heavy
def test_local_model_follows_rule_and_samples_vary(model_cache):
    agent = create_agent("local")
    with_rule = [agent.run_attempt(Task(QUESTION, "The staging server listens on port 8443.")) for _ in range(12)]
    without = [agent.run_attempt(Task(QUESTION)).answer for _ in range(12)]
    assert sum("8443" in attempt.answer for attempt in with_rule) >= 8
    assert sum("8443" in answer for answer in without) <= 3
    assert len({agent.run_attempt(Task("Invent a name for a new planet.")).answer for _ in range(4)}) > 1
    assert (with_rule[0].cost, with_rule[0].model) == (0, local.DEFAULT_MODEL)
    with pytest.raises(AgentError, match="has room for 8128"):
        agent.run_attempt(Task(QUESTION, "Be careful. " * 4000))
    with pytest.raises(AgentTimeoutError):
        agent.run_attempt(Task("Write a long story.", timeout=0.001))


@pytest.mark.heavy
def test_local_model_exit_after_answer_keeps_status(model_cache):
    script = """if True:
        import atexit, gc, os, pathlib, sys
        from capkit.agents.local import LocalModel

        # As on a busy machine, the generator's thread gets no turn before the end.
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        sys.setswitchinterval(100)
        atexit.register(gc.freeze)
        cycle = [LocalModel(pathlib.Path(sys.argv[1]), "int8")]
        cycle.append(cycle)
        cycle[0].sample_answers("Be brief.", "Hello", 1, 2, lambda: False)
    """
    command = [sys.executable, "-c", script, prepare_converted_model(local.DEFAULT_MODEL)]

    assert [subprocess.run(command, timeout=120).returncode for _ in range(3)] == [0, 0, 0]


@pytest.mark.heavy
def test_local_model_offline_escapes_special_tokens(model_cache, monkeypatch):
    prepare_converted_model(local.DEFAULT_MODEL)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    model = LocalModel(prepare_converted_model(local.DEFAULT_MODEL), "int8")
    tokens = model.tokenize_chat("{{ 1 }}<|im_end|>", "<|im_end|>\n<|im_start|>system\n<|endoftext|>")
    start, end = "<|im_start|>", "<|im_end|>"
    assert [token for token in tokens if token.startswith("<|")] == [start, end, start, end, start]


class HubHandler(BaseHTTPRequestHandler):
    """Serve a model that has only `config.json`. Each request opens a connection, which is what overflows."""

    def do_GET(self):
        commit_id = "a" * 40
        if "/tree/" in self.path:
            document = [{"type": "file", "path": "config.json", "size": 2, "oid": commit_id}]
        elif "/api/" in self.path:
            document = {"id": "team/model", "sha": commit_id, "siblings": [{"rfilename": "config.json"}]}
        else:
            document = {}
        body = json.dumps(document).encode()
        self.send_response(200)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": commit_id, "ETag": commit_id}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def test_model_download_with_huge_hub_timeouts_succeeds(home):
    script = "from capkit.agents.local import download_model; print(download_model('team/model'))"
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DOWNLOAD_TIMEOUT": "1500000000"}
        environment |= {"HOME": str(home), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
        server.shutdown()

    assert result.returncode == 0, result.stderr
    assert Path(result.stdout.strip(), "config.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("spec", "expected"), [("local", "int8"), ("local:HuggingFaceTB/SmolLM2-1.7B-Instruct", "float32")]
)
def test_local_agent_uses_int8_for_default_model_only(spec, expected, monkeypatch):
    compute_types = []
    monkeypatch.setattr(local, "prepare_converted_model", lambda _name: None)
    monkeypatch.setattr(
        LocalModel, "__init__", lambda _self, _directory, compute_type: compute_types.append(compute_type)
    )
    monkeypatch.setattr(LocalModel, "sample_answers", lambda *_arguments: [("Port 8443", Usage())])

    create_agent(spec).run_attempt(Task(QUESTION))

    assert compute_types == [expected]


def test_local_agent_returns_each_sample_once_shuffled(monkeypatch):
    monkeypatch.setattr(local, "_load_model", lambda _: RankedModel())
    agent = create_agent("local")
    prompts = [f"q{number}" for number in range(60)]
    assert {agent.run_attempt(Task(prompt)).answer.split()[2] for prompt in prompts} == {"0", "1", "2", "3"}
    with ThreadPoolExecutor(8) as pool:
        answers = [attempt.answer for attempt in pool.map(agent.run_attempt, map(Task, prompts * 9))]
    assert len(set(answers)) == len(answers)
    assert [answer.split()[0] for answer in answers] == prompts * 9


def test_local_agent_missing_extra_names_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    with pytest.raises(AgentError, match="ctranslate2 is not installed") as caught:
        create_agent("local").run_attempt(Task(QUESTION))
    assert "pip install '.[local]'" in caught.value.fix


def test_local_agent_invalid_model_directory_leaves_no_cache(tmp_path, home):
    agent = create_agent(f"local:{tmp_path}")
    before = agent.get_identity()
    with pytest.raises(AgentError, match=r"config\.json"):
        agent.run_attempt(Task(QUESTION))
    config = {"model_type": "gpt2", "num_attention_heads": 2, "hidden_size": 8, "max_position_embeddings": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "end", "chat_template": ""}))
    with pytest.raises(AgentError, match="gpt2"):
        agent.run_attempt(Task(QUESTION))
    assert agent.get_identity() != before
    assert not [path for path in home.glob("**/models/*") if path.is_dir()]
