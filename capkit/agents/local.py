"""The agent `local[:MODEL]`, which samples a small Llama-family model on this machine with CTranslate2.

The model is downloaded and converted to 8 bits, in a cache that is safe to delete. CTranslate2's converter is not used,
because it needs PyTorch and Transformers, which take gigabytes.
"""

import importlib.util
import json
import random
import re
import secrets
import shutil
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

lazy import ctranslate2
lazy import jinja2
lazy import ml_dtypes
lazy import numpy as np
lazy import platformdirs
lazy from ctranslate2.specs import attention_spec, common_spec, transformer_spec
lazy from filelock import FileLock
lazy from huggingface_hub import constants, snapshot_download
lazy from jinja2.sandbox import ImmutableSandboxedEnvironment
lazy from numpy.typing import NDArray
lazy from safetensors import SafetensorError, safe_open
lazy from tokenizers import Tokenizer

from capkit.agents.protocol import SYSTEM_PROMPT, AgentError, AgentTimeoutError, Attempt, AttemptCancelledError, Task
from capkit.storage import hash_bytes
from capkit.transcripts.events import Usage

_TEMPERATURE = 0.7

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_REQUIRED_PACKAGES = ("ctranslate2", "huggingface_hub", "ml_dtypes", "safetensors", "tokenizers")
_DEFAULT_MAX_TOKENS = 64
# A batch takes little longer than one sample. Most verdicts need only the first batch.
_FIRST_BATCH_SIZE, _BATCH_SIZE = 4, 8
_MAX_CACHED_PROMPTS = 256


class LocalModel:
    def __init__(self, directory: Path, compute_type: str) -> None:
        try:
            self._chat = json.loads((directory / "chat.json").read_bytes())
            self._tokenizer = Tokenizer.from_file(directory / "tokenizer.json").compile()
            self._generator = ctranslate2.Generator(str(directory), compute_type=compute_type)
        except (OSError, RuntimeError, ValueError) as error:
            raise AgentError(
                f"cannot load the local model: {error}", f"delete {directory}; it is then converted again"
            ) from error
        # The generator's thread touches Python after a result is in, and aborts the process if Python is ending by
        # then. Dropping the generator waits for that thread, so drop it at exit at the latest.
        weakref.finalize(self, vars(self).pop, "_generator")
        self._placeholders = (secrets.token_hex(16), secrets.token_hex(16))
        special = [token.content for token in self._tokenizer.added_tokens.values() if token.special]
        separators = "|".join(map(re.escape, sorted({*special, self._chat["eos_token"]}, key=len, reverse=True)))
        # Alternating text and special tokens, with a placeholder for each of the two messages.
        self._template_parts = re.split(f"({separators})", self._render_template())

    def sample_answers(
        self, system: str, prompt: str, count: int, max_tokens: int, should_stop: Callable[[], bool]
    ) -> list[tuple[str, Usage]]:
        tokens = self.tokenize_chat(system, prompt)
        if len(tokens) + max_tokens > self._chat["context"]:
            capacity = self._chat["context"] - max_tokens
            problem = (
                f"the instructions and prompt are {len(tokens)} tokens, and the local model has room for {capacity}"
            )
            raise AgentError(problem, "name the agent that your team uses in capkit.yaml")
        (result,) = self._generator.generate_batch(
            [tokens],
            num_hypotheses=count,
            max_length=max_tokens,
            include_prompt_in_result=False,
            sampling_topk=0,
            sampling_temperature=_TEMPERATURE,
            callback=lambda _step: should_stop(),
        )
        return [
            (self._tokenizer.decode(ids).strip(), Usage(input=len(tokens), output=len(ids)))
            for ids in result.sequences_ids
        ]

    def tokenize_chat(self, system: str, prompt: str) -> list[str]:
        """Return the tokens of a chat. Only the template yields special tokens; in a message they are encoded as
        text.
        """
        tokens: list[str] = []
        for index, part in enumerate(self._template_parts):
            if index % 2:
                tokens.append(part)
            elif part:
                text = part.replace(self._placeholders[0], system).replace(self._placeholders[1], prompt)
                tokens += self._tokenizer.tokenize(text, add_special_tokens=False, encode_special_tokens=True)
        return tokens

    def _render_template(self) -> str:
        messages = [
            {"role": "system", "content": self._placeholders[0]},
            {"role": "user", "content": self._placeholders[1]},
        ]
        fix = "choose a chat model that takes a system message"
        try:
            environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
            template = environment.from_string(self._chat["template"])
            chat = template.render(messages=messages, add_generation_prompt=True, **self._chat)
        except (jinja2.TemplateError, TypeError) as error:
            raise AgentError(f"cannot use the model's chat template: {error}", fix) from error
        if not all(placeholder in chat for placeholder in self._placeholders):
            raise AgentError("the model's chat template omits a message", fix)
        return chat


@dataclass(slots=True)
class _SampleBuffer:
    unused: list[Attempt] = field(default_factory=list)
    batch_count: int = 0


class LocalAgent:
    """Samples a batch of answers for each prompt, and returns each answer once."""

    opens_files = False
    # One batch already uses every core.
    jobs = 1

    def __init__(self, spec: str) -> None:
        self.spec = spec
        self.name = spec.partition(":")[2] or DEFAULT_MODEL
        self._model: LocalModel | None = None
        self._lock = threading.Lock()
        self._cancel_count = 0
        self._samples: OrderedDict[tuple[str, str, int | None], _SampleBuffer] = OrderedDict()

    def get_identity(self) -> str:
        compute_type = _get_compute_type(self.name)
        return f"local {get_model_version(self.name)}" + ("" if compute_type == "int8" else f" {compute_type}")

    def run_attempt(self, task: Task) -> Attempt:
        cancel_count = self._cancel_count
        with self._lock:
            if cancel_count != self._cancel_count:
                raise AttemptCancelledError
            samples = self._samples.setdefault((task.instructions, task.prompt, task.max_tokens), _SampleBuffer())
            if len(self._samples) > _MAX_CACHED_PROMPTS:
                self._samples.popitem(last=False)
            if not samples.unused:
                count = 1 if task.max_tokens else _BATCH_SIZE if samples.batch_count else _FIRST_BATCH_SIZE
                samples.unused = self._sample_batch(task, count, cancel_count)
                samples.batch_count += 1
            return samples.unused.pop()

    def cancel(self) -> None:
        self._cancel_count += 1

    def _sample_batch(self, task: Task, count: int, cancel_count: int) -> list[Attempt]:
        model = self._model = self._model or _load_model(self.name)
        started = time.monotonic()

        def find_interruption() -> AgentError | None:
            if cancel_count != self._cancel_count:
                return AttemptCancelledError()
            return AgentTimeoutError(task.timeout) if time.monotonic() - started > task.timeout else None

        role = SYSTEM_PROMPT if task.max_tokens else f"{SYSTEM_PROMPT} Answer in one short sentence."
        system = f"{role}\n\n{task.instructions}".strip()
        answers = model.sample_answers(
            system, task.prompt, count, task.max_tokens or _DEFAULT_MAX_TOKENS, lambda: bool(find_interruption())
        )
        if error := find_interruption():
            raise error
        # The library sorts the answers by probability, and trials in that order would not be independent.
        random.SystemRandom().shuffle(answers)
        seconds = (time.monotonic() - started) / count
        return [Attempt(text, seconds, (), usage, Decimal(0), self.name) for text, usage in answers]


def _get_compute_type(model_name: str) -> str:
    """Return int8 for the default model, which is tested with it, and float32 for any other `model_name`.

    int8 also quantizes activations, and a model with large ones, such as SmolLM2-1.7B, then produces nonsense.
    """
    return "int8" if model_name == DEFAULT_MODEL else "float32"


def _load_model(name: str) -> LocalModel:
    if missing := [package for package in _REQUIRED_PACKAGES if importlib.util.find_spec(package) is None]:
        fix = "in your clone of capkit run `pip install '.[local]'`, or name another agent in capkit.yaml"
        raise AgentError(f"the local model needs capkit's `local` extra, and {missing[0]} is not installed", fix)

    return LocalModel(prepare_converted_model(name), _get_compute_type(name))


_UNSUPPORTED_MODEL_FIX = "choose a Llama-family chat model with safetensors weights and a tokenizer.json"

# Increment this when the conversion changes.
_CONVERSION_FORMAT = 1
# The HTTP client passes its timeout to `poll`, which overflows above 2**31 milliseconds.
_MAX_HUB_TIMEOUT_SECONDS = 86_400


class ModelWeights:
    def __init__(self, source: Path) -> None:
        # Importing ml_dtypes registers bfloat16 with numpy, which safetensors needs.
        np.dtype(ml_dtypes.bfloat16)
        files: list[Any] = [safe_open(file, framework="numpy") for file in sorted(source.glob("model*.safetensors"))]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        return np.asarray(self._files[f"{name}.weight"].get_tensor(f"{name}.weight"), dtype=np.float32)


def convert_model(source: Path, target: Path) -> None:
    try:
        config = json.loads((source / "config.json").read_bytes())
        chat = _read_chat_settings(source, config)
        spec = _build_model_spec(config)
        _assign_weights(spec.decoder, ModelWeights(source), tied=config.get("tie_word_embeddings", False))
        tokenizer = Tokenizer.from_file(source / "tokenizer.json").compile()
    except (FileNotFoundError, KeyError, ValueError, SafetensorError) as error:
        raise AgentError(
            f"{source} is not a complete model: missing or unreadable: {error}", _UNSUPPORTED_MODEL_FIX
        ) from error
    vocabulary = [tokenizer.id_to_token(index) or f"<unused {index}>" for index in range(config["vocab_size"])]
    spec.register_vocabulary(vocabulary)
    spec.config.bos_token = spec.config.eos_token = spec.config.unk_token = chat["eos_token"]
    spec.config.layer_norm_epsilon = config["rms_norm_eps"]
    spec.validate()
    spec.optimize(quantization="int8")
    spec.save(str(target))
    shutil.copyfile(source / "tokenizer.json", target / "tokenizer.json")
    (target / "chat.json").write_text(json.dumps(chat), encoding="utf-8")


def _read_chat_settings(source: Path, config: dict[str, Any]) -> dict[str, Any]:
    settings = json.loads((source / "tokenizer_config.json").read_bytes())
    template = source / "chat_template.jinja"
    tokens = {"bos_token": settings.get("bos_token") or "", "eos_token": settings["eos_token"]}
    return {
        "template": template.read_text(encoding="utf-8") if template.is_file() else settings["chat_template"],
        "context": config["max_position_embeddings"],
        **{name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items()},
    }


def _build_model_spec(config: dict[str, Any]) -> Any:
    heads = config["num_attention_heads"]
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    scaling = rope.get("rope_type", rope.get("type", "default"))
    has_bias = config.get("attention_bias") or config.get("mlp_bias")
    has_default_head_size = config.get("head_dim") in (None, config["hidden_size"] // heads)
    is_standard = has_default_head_size and not has_bias and not config.get("quantization_config")
    if config["model_type"] != "llama" or scaling not in ("default", "llama3") or not is_standard:
        raise AgentError(
            f"the local agent cannot run this {config['model_type']} model's architecture", _UNSUPPORTED_MODEL_FIX
        )
    key_value_heads = config.get("num_key_value_heads", heads)
    spec = transformer_spec.TransformerDecoderModelSpec.from_config(
        config["num_hidden_layers"],
        heads,
        activation=common_spec.Activation.SWISH,
        pre_norm=True,
        ffn_glu=True,
        rms_norm=True,
        rotary_dim=0,
        rotary_interleave=False,
        rotary_base=rope.get("rope_theta") or config.get("rope_theta", 10_000),
        rotary_scaling_type=attention_spec.RotaryScalingType.Llama3 if scaling == "llama3" else None,
        rotary_scaling_factor=rope.get("factor", 1),
        original_max_position_embeddings=rope.get("original_max_position_embeddings", 0),
        num_heads_kv=None if key_value_heads == heads else key_value_heads,
    )
    if scaling == "llama3":
        for layer in spec.decoder.layer:
            layer.self_attention.rotary_low_freq_factor = rope["low_freq_factor"]
            layer.self_attention.rotary_high_freq_factor = rope["high_freq_factor"]
    return spec


def _assign_weights(decoder: Any, weights: ModelWeights, *, tied: bool) -> None:
    decoder.scale_embeddings = False
    decoder.embeddings.weight = weights["model.embed_tokens"]
    decoder.projection.weight = weights["model.embed_tokens" if tied else "lm_head"]
    decoder.layer_norm.gamma = weights["model.norm"]
    for index, layer in enumerate(decoder.layer):
        prefix = f"model.layers.{index}"
        attention, ffn = layer.self_attention, layer.ffn
        attention.layer_norm.gamma = weights[f"{prefix}.input_layernorm"]
        attention.linear[0].weight = np.concatenate([weights[f"{prefix}.self_attn.{part}_proj"] for part in "qkv"])
        attention.linear[1].weight = weights[f"{prefix}.self_attn.o_proj"]
        ffn.layer_norm.gamma = weights[f"{prefix}.post_attention_layernorm"]
        ffn.linear_0.weight = weights[f"{prefix}.mlp.gate_proj"]
        ffn.linear_0_noact.weight = weights[f"{prefix}.mlp.up_proj"]
        ffn.linear_1.weight = weights[f"{prefix}.mlp.down_proj"]


def get_model_version(name: str) -> str:
    """Return `name` for a hub model, or for a directory its path and a digest of its files' sizes and times."""
    directory = _resolve_local_directory(name)
    if directory is None:
        return name
    file_stats = [
        (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in directory.glob("*") if file.is_file()
    ]
    return f"{directory} {hash_bytes(repr(sorted(file_stats)).encode())[:16]}"


def prepare_converted_model(name: str) -> Path:
    models = platformdirs.user_cache_path("capkit") / "models"
    directory = (
        models / f"{Path(name).name}-{hash_bytes(f'{_CONVERSION_FORMAT} {get_model_version(name)}'.encode())[:12]}"
    )
    if directory.is_dir():
        return directory

    try:
        models.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{directory}.lock"):
            if not directory.is_dir():
                _convert_atomically(directory, download_model(name))
    except OSError as error:
        raise AgentError(f"cannot prepare the model {name}: {error}", f"check the free space in {models}") from error
    return directory


def download_model(name: str) -> Path:
    """Return the directory with the unconverted files of the model `name`, downloading them if necessary."""
    if directory := _resolve_local_directory(name):
        return directory

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_HUB_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_HUB_TIMEOUT_SECONDS)
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]))
    # The hub's client raises its own errors, those of its HTTP library and those of its transfer library.
    except Exception as error:
        problem = f"cannot download the model {name}: {' '.join(str(error).split())[:300]}"
        raise AgentError(problem, "check the name and the network, or give a directory as local:./DIRECTORY") from error


def _resolve_local_directory(name: str) -> Path | None:
    """Return `name` as a directory if it has the form of a path, so that a directory cannot shadow a hub model."""
    return Path(name).expanduser().resolve() if name.startswith((".", "~/")) or Path(name).is_absolute() else None


def _convert_atomically(directory: Path, source: Path) -> None:

    partial = Path(f"{directory}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        convert_model(source, partial)
        partial.rename(directory)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
