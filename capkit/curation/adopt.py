"""Copy a capability from an organization's library as a candidate, and take its later updates and its retirement.

Anyone can sign a ledger's first entry or a recovery entry. These root entries are therefore pinned on first use,
like an SSH host key.
"""

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict, cast

from capkit.admission.admit import DecisionOutcome, simulate_admission
from capkit.admission.candidate import require_unused_id
from capkit.admission.evaluation import ReplayFunction, report_invalid_results
from capkit.admission.removal import retire_capabilities
from capkit.admission.requirements import check_scope
from capkit.admission.selection import select_comparisons
from capkit.checks.snapshot import check_config_signed
from capkit.curation.merge import remove_edges_to
from capkit.errors import CapkitError, Finding, InputError, RefusedError, filter_blocking, raise_if_blocking
from capkit.git.objects import store_blobs
from capkit.git.remote import open_remote_tree, resolve_remote_head, validate_source_url
from capkit.git.repository import Repository
from capkit.git.tree import EXECUTABLE, FILE, Blob, Tree
from capkit.ledger.chain import Ledger
from capkit.ledger.entry import SELF_SIGNED_OPERATIONS
from capkit.library.capability import Capability, deduplicate_receipts, inline_task, render_contract
from capkit.library.graph import EDGE_KINDS, get_edge_targets
from capkit.library.layout import CONTRACT_FILE, get_capability_directory
from capkit.library.loader import read_capability
from capkit.recording.writer import check_recording_preconditions
from capkit.replay.comparison import combine_verdicts
from capkit.state.queries import get_cited_receipts
from capkit.state.snapshot import REMOVED_STATES, Snapshot
from capkit.state.staleness import find_stale_capabilities, format_stale_reason, get_triggers
from capkit.storage import CorruptRecordError, decode_record, write_atomically
from capkit.transaction import lock_repository, write_blobs
lazy from capkit.library.contract import Contract, LineageKey, Provenance

_PIN_FORMAT = 1

# These keys refer to the upstream library's files and history. Here they would replace unrelated content.
_UPSTREAM_ONLY_KEYS: tuple[LineageKey, ...] = ("origin", "scope", "status", "supersedes", "derived_from")


class _PinFile(TypedDict):
    roots: dict[str, list[str]]


def list_root_entries(ledger: Ledger) -> list[str]:
    return [entry.id for entry in ledger.recorded if entry.operation in SELF_SIGNED_OPERATIONS]


def get_pinned_roots(snapshot: Snapshot, source: str) -> set[str]:
    """Return the root entry IDs pinned for `source` by this clone or by any adopted capability."""
    origins = filter(
        None, (capability.contract.get("adopted_from") for capability in snapshot.library.capabilities.values())
    )
    shared = {
        root
        for origin in origins
        if _normalize_source(origin["source"]) == _normalize_source(source)
        for root in origin["roots"]
    }
    return shared.union(_read_pins(snapshot.repo).get(_normalize_source(source), ()))


def require_pinned_roots(roots: Sequence[str], trusted_roots: set[str]) -> None:
    for root in (root for root in roots if trusted_roots and root not in trusted_roots):
        difference = (
            "starts with another first entry" if root == roots[0] else "had all its keys replaced by a recovery"
        )
        fix = f"ask its maintainers; only if they confirm this entry, add `--trust {root}`"
        raise RefusedError("unknown-root", f"the library's ledger is not the one that was pinned: it {difference}", fix)


def pin_roots(repo: Repository, source: str, roots: Sequence[str]) -> None:
    document = {"format": _PIN_FORMAT, "roots": _read_pins(repo) | {_normalize_source(source): list(roots)}}
    write_atomically(_get_pin_path(repo), json.dumps(document, indent=2).encode())


def _read_pins(repo: Repository) -> dict[str, list[str]]:
    try:
        return decode_record(_get_pin_path(repo).read_bytes(), _PinFile)["roots"]
    except FileNotFoundError:
        return {}
    except CorruptRecordError as error:
        fix = "delete the file, and name each library's first entry with `--trust`"
        raise InputError(
            "bad-pins", "the pinned libraries cannot be read", fix, path=str(_get_pin_path(repo))
        ) from error


def _normalize_source(source: str) -> str:
    return source.removeprefix("file://").removesuffix(".git").rstrip("/")


def _get_pin_path(repo: Repository) -> Path:
    return repo.state_directory / "libraries.json"


@dataclass(frozen=True, slots=True)
class AdoptionResult:
    candidate: Capability
    first_use: bool
    findings: list[Finding]


class _File(NamedTuple):
    mode: str
    content: bytes


class _Version(NamedTuple):
    text: str
    # Without `adopted_from`.
    contract: Contract
    # Without the contract's file.
    files: Mapping[str, _File]


@dataclass(frozen=True, slots=True)
class UpstreamChange:
    """What has happened to the adopted capability `local` in its library, as of `commit`."""

    local: Capability
    commit: str
    status: Literal["current", "updated", "retired", "unavailable"]
    reason: str = ""
    # These two are set only for an update.
    version: _Version | None = None
    provenance: Provenance | None = None


type ReplayOpener = Callable[[Snapshot], AbstractContextManager[ReplayFunction]]


def adopt_capability(
    snapshot: Snapshot, source: str, name: str, commit: str, local_name: str, trust: Sequence[str]
) -> AdoptionResult:
    """Copy capability `name` at `commit` of `source` as candidate `local_name`. `trust` lists accepted root entry
    IDs.
    """
    _ = snapshot.config  # Raises if capkit is not initialized.
    require_unused_id(snapshot.repo, local_name, otherwise="give it another id here with `--as ID`")
    source = validate_source_url(source)
    # The contract is committed, so it must not reveal the user's home directory.
    portable_source = (
        f"~/{Path(source).relative_to(Path.home()).as_posix()}" if Path.home() in Path(source).parents else source
    )
    trusted_roots = get_pinned_roots(snapshot, portable_source).union(trust)
    with _open_library(source, commit, trusted_roots) as upstream:
        subject = _get_adoptable_capability(upstream, name)
        version = _convert_capability(snapshot, upstream, subject)
        provenance = _build_provenance(upstream, subject, portable_source, commit)
    _require_dependencies(snapshot, subject)
    candidate = _store_version(snapshot.repo, local_name, version, provenance)
    pin_roots(snapshot.repo, portable_source, provenance["roots"])
    write_blobs(snapshot.repo, _get_directory_blobs(candidate))
    return AdoptionResult(candidate, not trusted_roots, list(_report_commands(candidate)))


def list_upstream_changes(snapshot: Snapshot, trust: Sequence[str]) -> tuple[list[UpstreamChange], list[Finding]]:
    """Compare each adopted capability with the default branch of its library. Report each library that fails."""
    adopted: dict[str, list[Capability]] = defaultdict(list)
    for capability in snapshot.library.capabilities.values():
        if provenance := capability.contract.get("adopted_from"):
            adopted[provenance["source"]].append(capability)
    changes, findings = [], []
    for source, capabilities in adopted.items():
        try:
            changes += _compare_with_upstream(snapshot, source, None, capabilities, trust)
        except CapkitError as error:
            findings += [replace(finding, path=capabilities[0].path, line=1) for finding in error.findings]
    return changes, findings


def take_upstream_change(
    snapshot: Snapshot, name: str, commit: str | None, trust: Sequence[str], open_replay: ReplayOpener
) -> tuple[UpstreamChange, DecisionOutcome]:
    """Replay the library's update or retirement of the adopted capability `name`, and take it if the replay agrees.

    An update is written as an edit, which still has to be admitted. A retirement is recorded.
    """
    local = snapshot.get_capability(name)
    if "adopted_from" not in local.contract:
        raise InputError(
            "not-adopted", f"{local.id} is not from a library", "`capkit adopt --list` lists those that are"
        )
    source = local.contract["adopted_from"]["source"]
    [change] = _compare_with_upstream(snapshot, source, commit, [local], trust)
    if change.status == "unavailable":
        raise RefusedError("not-offered", change.reason, "run this again after its maintainers have resolved that")
    if change.status == "retired":
        return change, _take_retirement(snapshot, change, open_replay)
    if change.version is None or change.provenance is None:
        return change, DecisionOutcome([])
    updated = _store_version(
        snapshot.repo, local.id, _merge_local_edits(snapshot, change, change.version), change.provenance
    )
    known_commands = {finding.problem for finding in _report_commands(local)}
    notes = [finding for finding in _report_commands(updated) if finding.problem not in known_commands]
    if commit is None:
        fix = f"read the update in the library, then add `--commit {change.commit}`"
        raise_if_blocking(replace(finding, fix=fix, level="error") for finding in notes)
    files = dict.fromkeys(_get_directory_blobs(local)) | _get_directory_blobs(updated)
    proposed = Snapshot(snapshot.tree.with_changes(files))
    with open_replay(proposed) as replay:
        outcome = simulate_admission(proposed, [local.id], replay)
    if not filter_blocking(outcome.findings):
        with lock_repository(snapshot.repo):
            if Snapshot.from_working_tree(snapshot.repo).get_capability(local.id).files != local.files:
                raise RefusedError("file-changed", f"{local.id} changed during the replay", "run this again")
            pin_roots(snapshot.repo, source, change.provenance["roots"])
            write_blobs(snapshot.repo, files)
    return change, replace(outcome, findings=[*notes, *outcome.findings])


def _compare_with_upstream(
    snapshot: Snapshot, source: str, commit: str | None, capabilities: Sequence[Capability], trust: Sequence[str]
) -> list[UpstreamChange]:
    url = _resolve_source(source)
    commit = commit or resolve_remote_head(url)
    with _open_library(url, commit, get_pinned_roots(snapshot, source).union(trust)) as upstream:
        return [_describe_upstream_change(snapshot, upstream, commit, local) for local in capabilities]


def _describe_upstream_change(snapshot: Snapshot, upstream: Snapshot, commit: str, local: Capability) -> UpstreamChange:
    adopted_from = local.contract["adopted_from"]
    name = adopted_from.get("capability", local.id)
    known_entries = {entry.id for entry in upstream.ledger.recorded} | upstream.ledger.withdrawn.keys()
    recorded = upstream.recorded_states.get(name)
    if recorded is None or adopted_from.get("entry", recorded.entry_id) not in known_entries:
        reason = f"commit {commit[:12]} lacks the entry that admitted {name}, so it is older or was rewritten"
        return UpstreamChange(local, commit, "unavailable", reason)
    entry = upstream.get_deciding_entry(name)
    reason = entry.body.get("reason") or entry.subject
    if recorded.state in REMOVED_STATES:
        return UpstreamChange(local, commit, "retired", reason)
    try:
        subject = _get_adoptable_capability(upstream, name)
    except CapkitError as error:
        return UpstreamChange(local, commit, "unavailable", error.findings[0].problem)
    if subject.digest == adopted_from.get("digest"):
        return UpstreamChange(local, commit, "current")
    provenance = _build_provenance(upstream, subject, adopted_from["source"], commit)
    return UpstreamChange(
        local, commit, "updated", reason, _convert_capability(snapshot, upstream, subject), provenance
    )


def _take_retirement(snapshot: Snapshot, change: UpstreamChange, open_replay: ReplayOpener) -> DecisionOutcome:
    """Retire the capability of `change`, unless a replay shows that it still helps in this project."""
    local = change.local
    if snapshot.states[local.id] == "candidate":
        raise RefusedError("not-admitted", f"{local.id} was never admitted here", f"delete {local.directory}/")
    check_recording_preconditions(snapshot, "retire")
    with open_replay(snapshot) as replay:
        results = replay(select_comparisons(snapshot, [local.id], None)[0])
    verdict = combine_verdicts(results)
    if any(result.verdict in ("helps", "cheaper") for result in results):
        problem = f"the library retired {local.id}, but it still helps in this project, so it is kept"
        fix = f"remove `adopted_from` to keep it as your own, or run `capkit retire {local.id} --reason WHY`"
        return DecisionOutcome(
            [Finding(local.path, local.get_line("adopted_from"), "still-helps", problem, fix)], results
        )
    if verdict in ("invalid", "inconclusive"):
        finding = Finding(
            local.path, 1, verdict, f"the replay is {verdict}, so {local.id} is kept", "run this again", "undecided"
        )
        return DecisionOutcome(report_invalid_results(results) or [finding], results)
    reason = f"Retired by its library at {change.commit[:12]} ({change.reason}). Replay here: {verdict}"
    return DecisionOutcome([], results, retire_capabilities(snapshot, [local.id], reason, commit=True))


def _merge_local_edits(snapshot: Snapshot, change: UpstreamChange, new: _Version) -> _Version:
    """Return `new` with each text, contract key and file that was edited here, and not in the library."""
    local = change.local
    _require_dependencies(snapshot, replace(local, contract=new.contract))
    adopted_from = local.contract["adopted_from"]
    with open_remote_tree(_resolve_source(adopted_from["source"]), adopted_from["commit"]) as tree:
        upstream = Snapshot(tree)
        base = _convert_capability(
            snapshot, upstream, upstream.get_capability(adopted_from.get("capability", local.id))
        )
    local_contract = local.contract.copy()
    del local_contract["adopted_from"]
    ours = _Version(local.text, local_contract, _read_files(snapshot.tree, local))

    def merge_tables(base: Mapping[str, Any], ours: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
        edited = [key for key in {**base, **ours} if ours.get(key) != base.get(key)]
        if conflicts := [key for key in edited if new.get(key) not in (base.get(key), ours.get(key))]:
            problem = f"both this project and the library changed {', '.join(conflicts)}"
            fix = (
                f"adopt the new version with `--as NEW-ID`, add your edits and `supersedes: [{local.id}]`, and admit it"
            )
            raise RefusedError("local-edits", problem, fix, path=local.path)
        merged = {**new, **{key: ours.get(key) for key in edited}}
        return {key: value for key, value in merged.items() if value is not None}

    texts = merge_tables(*({"the text": version.text} for version in (base, ours, new)))
    contract = cast("Contract", merge_tables(base.contract, ours.contract, new.contract))
    return _Version(texts["the text"], contract, merge_tables(base.files, ours.files, new.files))


def _resolve_source(source: str) -> str:
    """Return the URL or absolute path for the `source` of a contract."""
    return validate_source_url(str(Path(source).expanduser()) if source.startswith("~/") else source)


@contextlib.contextmanager
def _open_library(source: str, commit: str, trusted_roots: set[str]) -> Iterator[Snapshot]:
    """Yield the library at `commit` of `source`. Raise unless its ledger verifies and has only `trusted_roots`."""
    with open_remote_tree(source, commit) as tree:
        upstream = Snapshot(tree)
        try:
            raise_if_blocking(upstream.ledger.findings)
            if not upstream.ledger.entries:
                raise InputError("no-ledger", "that commit has no ledger", "give a repository that uses capkit")
            require_pinned_roots(list_root_entries(upstream.ledger), trusted_roots)
            raise_if_blocking(check_config_signed(upstream))
            yield upstream
        except CapkitError as error:
            raise CapkitError(map(_attribute_to_upstream, error.findings), error.status) from error


def _build_provenance(upstream: Snapshot, subject: Capability, source: str, commit: str) -> Provenance:
    return {
        "source": source,
        "commit": commit,
        "capability": subject.id,
        "digest": subject.digest,
        "scope": subject.scope,
        "entry": upstream.recorded_states[subject.id].entry_id,
        "roots": list_root_entries(upstream.ledger),
    }


def _convert_capability(snapshot: Snapshot, upstream: Snapshot, subject: Capability) -> _Version:
    """Return `subject` of `upstream` as it is stored in the project of `snapshot`."""
    files = _read_files(upstream.tree, subject)
    for guard in (guard for guard in subject.guards if guard.task):
        name = guard.path.removeprefix(f"{subject.directory}/")
        files[name] = files[name]._replace(content=inline_task(guard, files[name].content, subject.tasks))
    return _Version(subject.text, _build_local_contract(snapshot, upstream, subject), files)


def _read_files(tree: Tree, capability: Capability) -> dict[str, _File]:
    contents = replace(tree, files=capability.files).read_many(capability.files.keys() - {CONTRACT_FILE})
    return {name: _File(capability.files[name].mode, content) for name, content in contents.items()}


def _get_adoptable_capability(upstream: Snapshot, name: str) -> Capability:
    """Return capability `name` of `upstream`. Raise unless it is offered to other projects."""
    if (state := upstream.states.get(name, "active")) != "active":
        raise RefusedError(
            "not-active", f"{name} is {state}, not active", "take it from a commit at which it is active"
        )
    subject = upstream.get_capability(name)
    if upstream.states[subject.id] != "active" or upstream.config.policy.scopes.get(subject.scope) is None:
        problem = (
            f"{subject.id} has {subject.scope} scope, and only organization or ecosystem scope is offered to others"
        )
        raise RefusedError("scope-too-narrow", problem, f"its maintainers run `capkit promote {subject.id}`")
    if subject.id in (stale := find_stale_capabilities(upstream)):
        problem = f"{subject.id} is stale: {format_stale_reason(stale, subject.id)}"
        raise RefusedError("stale", problem, f"its maintainers run `capkit reverify {subject.id}`")
    raise_if_blocking(check_scope(upstream, subject, upstream.config.policy))
    return subject


def _require_dependencies(snapshot: Snapshot, subject: Capability) -> None:
    if missing := [name for name in subject.get_edges("dependencies") if name not in snapshot.library.capabilities]:
        problem = f"{subject.id} depends on {', '.join(missing)}, which this project lacks"
        raise RefusedError("missing-dependency", problem, f"adopt {missing[0]} first")


def _build_local_contract(snapshot: Snapshot, upstream: Snapshot, subject: Capability) -> Contract:
    present = {*snapshot.library.capabilities, *subject.get_edges("dependencies")}
    contract = remove_edges_to(subject.contract, set(get_edge_targets(subject, EDGE_KINDS)) - present)
    for key in _UPSTREAM_ONLY_KEYS:
        contract.pop(key, None)
    evidence = contract.get("evidence", {}).copy()
    evidence.pop("patterns", None)
    receipts = deduplicate_receipts(get_cited_receipts(upstream, subject))
    evidence["receipts"] = [
        {"kind": receipt.kind, "source": receipt.source, "note": receipt.note} for receipt in receipts
    ]
    return contract | {"evidence": evidence}


def _store_version(repo: Repository, name: str, version: _Version, provenance: Provenance) -> Capability:
    contract_file = _File(FILE, render_contract(version.contract | {"adopted_from": provenance}, version.text))
    files = {**version.files, CONTRACT_FILE: contract_file}
    blobs: dict[str, Blob] = {}
    for mode in (FILE, EXECUTABLE):
        blobs |= store_blobs(repo, {path: file.content for path, file in files.items() if file.mode == mode}, mode)
    return read_capability(name, blobs, {path: file.content for path, file in files.items()})


def _get_directory_blobs(capability: Capability) -> dict[str, Blob | None]:
    return {f"{get_capability_directory(capability.id)}/{name}": blob for name, blob in capability.files.items()}


def _report_commands(candidate: Capability) -> Iterator[Finding]:
    """Yield a note for each command that a replay of `candidate` would run on this machine."""
    commands = [
        (candidate.path, candidate.get_line("invalidation_triggers"), trigger.subject)
        for trigger in get_triggers(candidate)
        if trigger.kind == "command"
    ]
    commands += [
        (guard.path, check.line, check.value)
        for guard in candidate.guards
        for check in guard.leaf_checks
        if check.kind == "run"
    ]
    for path, line, command in commands:
        yield Finding(path, line, "runs-command", f"admitting this runs `{command}`", "read it first", "note")


def _attribute_to_upstream(finding: Finding) -> Finding:
    """Move the location of `finding` into its message, because the path belongs to the upstream repository."""
    location = f" ({finding.path}:{finding.line})" if finding.path else ""
    return replace(finding, path="", problem=f"in the library{location}: {finding.problem}")
