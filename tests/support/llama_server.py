"""Run llama.cpp's server with the local model, as a real endpoint for the HTTP agents."""

import contextlib
import http.client
import json
import socket
import subprocess

import gguf
from filelock import FileLock

from capkit.agents.local import DEFAULT_MODEL, ModelWeights, download_model
from tests.support.real_programs import TOOLS, require_tool
from tests.support.waiting import wait_until

_LAYER_TENSOR_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def prepare_gguf_file():
    """The local model as GGUF, converted once."""
    path = require_tool("llama").with_name("smollm2.gguf")
    with FileLock(TOOLS / "smollm2.lock"):
        if not path.exists():
            _convert_to_gguf(download_model(DEFAULT_MODEL), path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
    return path


@contextlib.contextmanager
def start_llama_server(model):
    """Serve `model` on loopback, and yield the server's URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --threads 1 --ctx-size 2048 --parallel 1 --temp 0 --alias smollm2"
    command = [require_tool("llama") / "bin" / "llama-server", "--model", model, *options.split()]
    with subprocess.Popen(command, env={}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: _is_healthy(port) or server.poll() is not None, timeout=300)
            assert server.poll() is None, "llama-server ended before it was ready"
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def _is_healthy(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _convert_to_gguf(source, target):
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "llama")
    _describe_model(writer, config)
    _describe_tokenizer(writer, source, config)
    weights = ModelWeights(source)
    _add_tensor(writer, "token_embd", weights["model.embed_tokens"])
    _add_tensor(writer, "output_norm", weights["model.norm"])
    rotated = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    for number in range(config["num_hidden_layers"]):
        for name, published in _LAYER_TENSOR_NAMES.items():
            tensor = weights[f"model.layers.{number}.{published}"]
            if name in rotated:
                # llama.cpp rotates neighbouring rows, where the published weights pair the two halves of a head.
                tensor = tensor.reshape(rotated[name], 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            _add_tensor(writer, f"blk.{number}.{name}", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_model(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def _describe_tokenizer(writer, source, config):
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    numbers = tokenizer["model"]["vocab"]
    tokens = sorted(numbers, key=numbers.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((source / "tokenizer_config.json").read_bytes())["chat_template"])


def _add_tensor(writer, name, tensor):
    kind = gguf.GGMLQuantizationType.F32 if tensor.ndim == 1 else gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor(f"{name}.weight", gguf.quants.quantize(tensor, kind), raw_dtype=kind)
