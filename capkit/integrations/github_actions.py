"""GitHub Actions support: agent installation, event parsing, the trial cache and workflow generation.

Any job of a pull request can write to that pull request's cache. The cached trials therefore carry an HMAC keyed
with a job secret, and a file with an invalid HMAC is ignored.
"""

import hmac
import importlib.metadata
import json
import os
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

lazy from jinja2 import Environment, FileSystemLoader, StrictUndefined

from capkit.agents.coding_agent import build_install_command
from capkit.agents.registry import get_agent_kind, get_key_variables
from capkit.errors import InputError, UndecidedError
from capkit.gate.diff import MergeContext
from capkit.git.repository import (
    Repository,
    format_branch_ref,
    get_current_branch,
    list_default_refs,
    parse_branch_name,
)
from capkit.git.tree import Tree
from capkit.library.config import Config
from capkit.replay.store import get_trial_store_path, open_trial_store
from capkit.storage import write_atomically

# The versions that the adapters are tested against.
AGENT_PACKAGES = {
    "claude-code": "@anthropic-ai/claude-code@2.1.361",
    "codex": "@openai/codex@0.182.0",
    "gemini": "@google/gemini-cli@0.72.0",
}

CACHE_KEY_VARIABLE = "CAPKIT_CACHE_KEY"
_CACHE_HEADER = b"capkit trials 1\n"
_HMAC_BYTES = 32

WORKFLOW_DIRECTORY = ".github/workflows"
PYTHON_VERSION, NODE_VERSION = "3.15", "26"
PULL_REQUEST_TYPES = ("opened", "synchronize", "reopened", "edited")
ACTIONS = {
    "checkout": "3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1",
    "setup-python": "6d4fd22b20465ccc0f7354476588e8df7c9ca0e0 # v7.1.0",
    "setup-node": "949feb2413d6458794dcd2491c4babbbce0c15c1 # v7.1.0",
    "cache": "55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0",
    "upload-artifact": "cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2",
    "download-artifact": "9000827ccba6bdab643e8b6fd33ac0654aef8333 # v8.0.2",
}
WORKFLOW_NAMES = ("capkit-gate.yml", "capkit-audit.yml")
SETUP_CACHE_PATH = "~/.cache/capkit/setup"
# The steps that trial workspaces need, by the action of the trial cache that they precede.
SETUP_STEPS = {
    "cache/restore": f"""\
- name: Prepare for trial workspaces
  run: |
    git submodule update --init --recursive ||
      echo "::warning::Trials will lack a submodule. Give actions/checkout a token, and submodules: recursive."
    mkdir -p {SETUP_CACHE_PATH}

# capkit runs workspace.setup before the first trial of each tree that this cache does not have.
- uses: actions/cache/restore@{ACTIONS["cache"]}
  with:
    path: {SETUP_CACHE_PATH}
    key: capkit-setup-${{{{ github.sha }}}}
    restore-keys: capkit-setup-""",
    "cache/save": f"""\
- uses: actions/cache/save@{ACTIONS["cache"]}
  if: always()
  with:
    path: {SETUP_CACHE_PATH}
    key: capkit-setup-${{{{ github.sha }}}}""",
}
# Excludes credentials, queries, and characters that are special in YAML, a shell or a workflow expression.
_SOURCE = re.compile(r"git\+https://[\w-]+(\.[\w-]+)+(:\d+)?/[\w./~-]+@[0-9a-f]{40}", re.ASCII)
_SECRET_NAME = re.compile(r"(?i)(?!GITHUB_)\w*(KEY|KEY_ID|TOKEN|SECRET|PASSWORD|CREDENTIALS)", re.ASCII)


def list_install_commands(config: Config) -> list[str]:
    """Return shell commands that install the agents of `config`. No text from `config` is interpolated."""
    kinds = {get_agent_kind(spec) for spec in (*config.agents, config.judge) if spec}
    commands = []
    if "local" in kinds:
        commands.append([sys.executable, "-I", "-m", "pip", "install", "--quiet", *_list_extra_requirements("local")])
    if programs := [package for kind, package in AGENT_PACKAGES.items() if kind in kinds]:
        commands.append(build_install_command(programs, ["--no-audit", "--no-fund"]))
    return list(map(shlex.join, commands))


def _list_extra_requirements(extra: str) -> list[str]:
    """Return the requirements of `extra`, so that pip never has to look up capkit itself on an index."""
    parts = (line.partition(";") for line in importlib.metadata.requires("git-capkit") or ())
    return [name.strip() for name, _, marker in parts if marker.replace('"', "'").strip() == f"extra == '{extra}'"]


def read_event_merge(repo: Repository, environment: Mapping[str, str]) -> MergeContext:
    name = environment.get("GITHUB_EVENT_NAME")
    if name not in ("pull_request", "merge_group", "push"):
        # In particular, pull_request_target would run a fork's guards with the repository's secrets.
        problem = f"the gate runs on pull_request, merge_group and push, and this is {name or 'no GitHub Actions job'}"
        raise InputError("bad-event", problem, "change the workflow's `on:`, or give --base REF")
    if repo.is_shallow():
        raise UndecidedError("shallow", "the checkout has no history", "give actions/checkout `fetch-depth: 0`")
    try:
        event = json.loads(Path(environment["GITHUB_EVENT_PATH"]).read_bytes())
        if name == "pull_request":
            request = event["pull_request"]
            return MergeContext.from_branch(
                repo, format_branch_ref("origin", request["base"]["ref"]), request["head"]["sha"]
            )
        if name == "merge_group":
            return MergeContext.from_branch(repo, event["merge_group"]["base_sha"], event["merge_group"]["head_sha"])
        _check_previous_commit(repo, event["before"])
        return MergeContext.from_push(repo, event["before"], event["after"])
    except (ValueError, LookupError, TypeError) as error:
        problem = f"the {name} event cannot be read: {error!r}"
        raise InputError("bad-event", problem, "check GITHUB_EVENT_PATH, or give --base REF") from error


def _check_previous_commit(repo: Repository, commit_id: object) -> None:
    if isinstance(commit_id, str) and commit_id.strip("0") and repo.find_commit(commit_id) is None:
        problem = (
            f"this was a force-push: the branch's previous commit {commit_id[:12]} is not in the checkout, "
            "so the gate cannot tell which ledger entries the push removed"
        )
        fix = f"in a clone that has that commit, run `capkit gate --pushed --base {commit_id}`; forbid force-pushes"
        raise InputError("unknown-revision", problem, fix)


def find_hmac_key(environment: Mapping[str, str]) -> bytes | None:
    names = (CACHE_KEY_VARIABLE, *get_key_variables())
    return next((environment[name].encode() for name in names if environment.get(name)), None)


def save_trials(repo: Repository, file: Path, secret: bytes) -> bool:
    if not get_trial_store_path(repo).exists():
        return False
    with open_trial_store(repo) as store:
        write_atomically(file, _encode_cache_file(store.serialize_database(), secret))
    return True


def load_trials(repo: Repository, file: Path, secret: bytes) -> bool:
    """Restore the trial store from `file` unless one exists. Return False if the HMAC does not match `secret`."""
    data = file.read_bytes()
    trials = data[len(_CACHE_HEADER) + _HMAC_BYTES :]
    if not hmac.compare_digest(data, _encode_cache_file(trials, secret)):
        return False
    if not get_trial_store_path(repo).exists():
        write_atomically(get_trial_store_path(repo), trials)
    return True


def _encode_cache_file(trials: bytes, secret: bytes) -> bytes:
    return _CACHE_HEADER + hmac.digest(secret, _CACHE_HEADER + trials, "sha256") + trials


def render_missing_workflows(tree: Tree, config: Config, source: str | None) -> dict[str, bytes]:
    """Return the content, by path, of each workflow that does not exist. Return none if the directory is a symlink."""
    check_source(source)
    directory = tree.repo.root / WORKFLOW_DIRECTORY
    if directory.resolve() != directory or any(path.is_file() for path in (directory, directory.parent)):
        return {}
    # Jinja's default delimiters conflict with GitHub's expression syntax.
    environment = Environment(
        "<%",
        "%>",
        "<<",
        ">>",
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    secrets = dict.fromkeys(
        [CACHE_KEY_VARIABLE, *get_key_variables(), *filter(_SECRET_NAME.fullmatch, config.policy.environment)]
    )
    values = {
        "source": source,
        "secrets": secrets,
        "branch": json.dumps(_get_branch_filter(tree), ensure_ascii=False),
        "actions": ACTIONS,
        "setup_steps": SETUP_STEPS,
        "python_version": PYTHON_VERSION,
        "node_version": NODE_VERSION,
        "pull_request_types": PULL_REQUEST_TYPES,
    }
    return {
        f"{WORKFLOW_DIRECTORY}/{name}": environment.get_template(name).render(values).encode(errors="replace")
        for name in WORKFLOW_NAMES
        if f"{WORKFLOW_DIRECTORY}/{name}" not in tree.files and not os.path.lexists(directory / name)
    }


def check_source(source: str | None) -> None:
    if source and not _SOURCE.fullmatch(source):
        problem = "the source must be a Git URL with a full commit id, and hold no credentials"
        raise InputError("bad-source", problem, "write git+https://HOST/PATH@COMMIT")


def find_installed_source() -> str | None:
    """Return the Git URL and commit that capkit was installed from, or None if CI could not fetch it."""
    records = (
        distribution.read_text("direct_url.json")
        for distribution in importlib.metadata.distributions(name="git-capkit")
    )
    record = json.loads(next(records, None) or "{}")
    address, origin = urlsplit(record.get("url", "")), record.get("vcs_info", {})
    host = address.netloc.rpartition("@")[2]
    source = f"{origin.get('vcs')}+{address.scheme}://{host}{address.path}@{origin.get('commit_id')}"
    return source if _SOURCE.fullmatch(source) and "subdirectory" not in record else None


def _get_branch_filter(tree: Tree) -> str:
    name = next(map(parse_branch_name, list_default_refs(tree.repo)), None) or get_current_branch(tree.repo) or "main"
    # `+` and `!` are valid in a branch name, but special in a branch filter.
    return re.sub(r"[+!]", r"\\\g<0>", name)
