"""Initialize capkit in a repository, or configure another clone of an initialized repository."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from capkit.agents.registry import validate_agent_spec
from capkit.documents.yaml_parser import dump_yaml
from capkit.errors import InputError, RefusedError
from capkit.git.objects import store_blobs
from capkit.git.queries import filter_ignored_paths
from capkit.git.repository import Repository
from capkit.git.tree import Blob, read_head_tree
from capkit.instructions.targets import select_default_targets
from capkit.integrations.collection import select_collecting_agents, set_collection
from capkit.integrations.github_actions import find_installed_source, render_missing_workflows
from capkit.integrations.hook_install import HookInstallation, install_hooks
from capkit.ledger.entry import ROLES
from capkit.ledger.history import update_witness
from capkit.ledger.reader import get_entry_path, parse_entry_id
from capkit.ledger.signer import Signer, find_signer, generate_signer, load_signer, set_default_signer
from capkit.ledger.trust import TrustedKey
from capkit.library.config import CONFIG_FORMAT, Config, parse_config
from capkit.library.layout import CONFIG_FILE, LEDGER_DIRECTORY
from capkit.recording.commit import EditResult
from capkit.recording.keys import build_trusted_key, get_user_email
from capkit.recording.writer import CommitResult, PendingEntry, record_decisions
from capkit.state.snapshot import Snapshot
lazy from capkit.ledger.bodies import InitBody

_CONFIG_TEMPLATE = """\
# After changing a value here, sign the change: capkit configure --reason "..."
format: {format}

# Whose replays admit and retire: claude-code, codex, gemini, anthropic:MODEL, openai:MODEL,
# command:COMMAND LINE, or local (a small model, for trying capkit).
{agents}
# What `capkit build` writes: agents-md, claude-code, cursor, copilot, gemini, skills.
{targets}"""


@dataclass(frozen=True, slots=True)
class SetupResult:
    config: Config
    # None if the repository was already initialized.
    recorded: CommitResult | None
    signer: Signer | None
    generated_key: bool
    # The signer's key in the ledger, or None if it is not trusted.
    key: TrustedKey | None
    hooks: HookInstallation | None
    workflows: list[str]
    # None unless collection was turned on or off.
    collection: EditResult | None


def initialize_repository(
    repo: Repository, *, key: str | None, agents: Sequence[str], hooks: bool, commit: bool, collect: bool | None = None
) -> SetupResult:
    for agent in agents:
        validate_agent_spec(agent)
    snapshot = Snapshot.from_working_tree(repo)
    signer = load_signer(repo, key) if key else find_signer(repo, snapshot.ledger.keys)
    recorded, generated_key, workflows = None, False, {}
    if any(map(parse_entry_id, (*snapshot.tree.files, *read_head_tree(repo).files))):
        config = snapshot.config
        _check_agents_configured(config, agents)
        update_witness(repo)
        trusted = snapshot.ledger.keys.get(signer.public.fingerprint) if signer else None
    else:
        config, files = _prepare_config(snapshot, agents)
        _check_agents_configured(config, agents)
        if collect:
            select_collecting_agents(config)
        workflows = render_missing_workflows(snapshot.tree, config, find_installed_source())
        files |= store_blobs(repo, workflows)
        name, generated_key = get_user_email(repo), signer is None
        signer = signer or generate_signer(repo)
        trusted = build_trusted_key(signer.public, name, ROLES[-1])
        body: InitBody = {"operation": "init", "key": trusted.to_record(), "config": config.digest}
        # Distinguishes two repositories that one key initializes in the same second.
        body["nonce"] = secrets.token_hex(16)
        recorded = record_decisions(repo, [PendingEntry("Set up capkit", body, files)], commit=commit, signer=signer)
    installed = _configure_clone(repo, signer if key or trusted else None, hooks=hooks)
    collection = None if collect is None else set_collection(repo, config, enabled=collect, commit=commit)
    return SetupResult(config, recorded, signer, generated_key, trusted, installed, list(workflows), collection)


def _prepare_config(snapshot: Snapshot, agents: Sequence[str]) -> tuple[Config, dict[str, Blob]]:
    """Return the configuration and its blob for the first commit. Raise if capkit's paths are in use or ignored."""
    if snapshot.tree.list_files_under(LEDGER_DIRECTORY) or LEDGER_DIRECTORY in snapshot.tree.files:
        problem = (
            f"capkit keeps its entries in {LEDGER_DIRECTORY}/, and this repository uses that name for something else"
        )
        raise RefusedError("ledger-in-use", problem, "move it, then run this again", path=LEDGER_DIRECTORY)
    if filter_ignored_paths(snapshot.repo, [CONFIG_FILE, get_entry_path("0" * 64)]):
        fix = "remove the pattern; `git check-ignore -v` finds it"
        raise RefusedError(
            "ignored", f"Git ignores {CONFIG_FILE} or {LEDGER_DIRECTORY}/, which capkit has to commit", fix
        )
    if CONFIG_FILE in snapshot.tree.files:
        # Its digest is signed, so it must not come from the cache.
        return snapshot.without_cache().config, {CONFIG_FILE: snapshot.tree.files[CONFIG_FILE]}
    specs = list(dict.fromkeys(agents)) or ["local"]
    targets = list(select_default_targets(specs, snapshot.tree.files))
    text = _CONFIG_TEMPLATE.format(
        format=CONFIG_FORMAT, agents=dump_yaml({"agents": specs}), targets=dump_yaml({"targets": targets})
    )
    data = text.encode(errors="replace")
    return parse_config(data), store_blobs(snapshot.repo, {CONFIG_FILE: data})


def _configure_clone(repo: Repository, signer: Signer | None, *, hooks: bool) -> HookInstallation | None:
    """Set the clone's default `signer` and install its hooks. This is idempotent."""
    if signer:
        set_default_signer(repo, signer)
    return install_hooks(repo) if hooks else None


def _check_agents_configured(config: Config, agents: Sequence[str]) -> None:
    if not set(agents) <= set(config.agents):
        fix = f"edit `agents` in {CONFIG_FILE}; if the ledger exists, then run `capkit configure --reason ...`"
        raise InputError(
            "already-configured", f"{CONFIG_FILE} names other agents, and init keeps it", fix, path=CONFIG_FILE
        )
