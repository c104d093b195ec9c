"""Validate the ledger of one tree: order its entries, and determine which are effective and which keys are trusted.

An entry is authorized if a trusted key with the required role signed it. A later entry can withdraw it by
acknowledging, undoing or replacing it. A withdrawn entry stays in the ledger, but has no effect.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from capkit.errors import Finding, InputError
from capkit.git.repository import Repository
from capkit.git.tree import Blob, Tree
from capkit.ledger.entry import KEY_OPERATIONS, REQUIRED_ROLES, Entry, is_supported_body
from capkit.ledger.reader import ENTRY_DIRECTORY, format_restore_fix, get_entry_path, parse_entry_id, read_entries
from capkit.ledger.trust import TrustedKey, TrustResolver

# Once authorized, these can only be countered by a later entry, so that no entry can withdraw its own authorization.
IRREPLACEABLE_OPERATIONS = (*KEY_OPERATIONS, "acknowledge", "undo")

MAX_KEY_CHANGES = 5000


def find_disowned_entries(chain: Sequence[Entry]) -> dict[str, Entry]:
    """Map each entry id that a `recover` entry in `chain` lists to that entry. It can list any but the root."""
    disowned: dict[str, Entry] = {}
    for entry in reversed(chain):
        if entry.operation == "recover" and entry.id not in disowned and _is_self_signed(entry):
            disowned |= {name: entry for name in entry.body.get("entries", ()) if name not in (chain[0].id, entry.id)}
    return disowned


def find_withdrawn_entries(
    active_entries: Iterable[Entry], entries: Mapping[str, Entry], authorized: Collection[str]
) -> dict[str, Entry]:
    """Map the id of each entry that `active_entries` withdraw to the entry that withdrew it.

    `authorized` has the ids of the authorized entries. An acknowledged id may be absent from `entries`.
    """
    withdrawn = {}
    for entry in active_entries:
        if entry.body["operation"] == "acknowledge":
            for name in entry.body.get("entries", ()):
                if name not in authorized or entries[name].operation not in IRREPLACEABLE_OPERATIONS:
                    withdrawn[name] = entry
        elif entry.body["operation"] == "undo":
            target = entries.get(entry.body["entry"])
            if target and _can_undo(target) and target.body.get("capability") == entry.body["capability"]:
                withdrawn[target.id] = entry
        elif (target := entries.get(entry.body.get("replaces", ""))) and _repeats_operation(entry, target):
            withdrawn[target.id] = entry
    return withdrawn


def _can_undo(entry: Entry) -> bool:
    return is_replaceable(entry) and REQUIRED_ROLES[entry.operation] == "admit" and "capability" in entry.body


def is_replaceable(entry: Entry) -> bool:
    return is_supported_body(entry.body) and entry.operation not in IRREPLACEABLE_OPERATIONS


def _repeats_operation(entry: Entry, target: Entry) -> bool:
    return is_replaceable(target) and entry.body == {**target.body, "replaces": target.id}


def _is_self_signed(entry: Entry) -> bool:
    return "key" in entry.body and TrustedKey.from_record(entry.body["key"]).fingerprint == entry.signer


@dataclass(frozen=True, eq=False)
class Ledger:
    # The effective entries, oldest first. Every clone that has the same files gets the same order.
    entries: tuple[Entry, ...] = ()
    # Every well-formed entry, effective or not, in the same order.
    recorded: tuple[Entry, ...] = ()
    # The parents of the next entry.
    heads: tuple[str, ...] = ()
    # The keys trusted now, and all that ever were, by fingerprint.
    keys: Mapping[str, TrustedKey] = field(default_factory=dict)
    known_keys: Mapping[str, TrustedKey] = field(default_factory=dict)
    # By the id of each authorized entry: its signing key, with the roles that the key had at that entry.
    signers: Mapping[str, TrustedKey] = field(default_factory=dict)
    # By entry id: the later entry that acknowledged, undid or replaced it.
    withdrawn: Mapping[str, Entry] = field(default_factory=dict)
    # Each of these blocks. While there is one, `entries` may lack decisions, so nothing should be built from it.
    findings: tuple[Finding, ...] = ()

    @cached_property
    def by_id(self) -> Mapping[str, Entry]:
        return {entry.id: entry for entry in self.recorded}

    def get_signer_name(self, entry: Entry) -> str:
        key = self.signers.get(entry.id) or self.known_keys.get(entry.signer)
        return key.name if key else entry.signer

    def find_entry(self, prefix: str) -> Entry:
        """Return the only entry that `prefix`, a path or an id prefix, identifies. Otherwise raise `InputError`."""
        start = parse_entry_id(prefix) or prefix.lower()
        matches = [entry for entry in self.recorded if entry.id.startswith(start)]
        if len(matches) != 1:
            problem = f'{"more than one" if matches else "no"} entry has an id that starts with "{prefix}"'
            raise InputError("unknown-entry", problem, "`capkit log` shows the ids")
        return matches[0]


def make_missing_ledger_error() -> InputError:
    return InputError("not-set-up", "this repository has no ledger", "run `capkit init`")


def read_ledger(tree: Tree) -> Ledger:
    return _read_ledger_files(tree.repo, tuple(tree.list_files_under(ENTRY_DIRECTORY).items()))


@lru_cache(maxsize=2)
def _read_ledger_files(repo: Repository, files: tuple[tuple[str, Blob], ...]) -> Ledger:
    """Validate the ledger `files`. This is cached, since HEAD, the index and the working tree usually agree."""
    return validate_entries(*read_entries(Tree(repo, dict(files))))


def validate_entries(entries: Mapping[str, Entry], file_findings: Sequence[Finding] = ()) -> Ledger:
    """Build the ledger of `entries`, keyed by id. Its findings include `file_findings`."""
    recorded = _sort_entries(entries)
    if sum(entry.operation in KEY_OPERATIONS for entry in recorded) > MAX_KEY_CHANGES:
        problem = f"the ledger contains more than {MAX_KEY_CHANGES:,} key changes"
        return Ledger(
            recorded=recorded,
            findings=(Finding(ENTRY_DIRECTORY, 1, "ledger-too-large", problem, "remove the excess entries"),),
        )
    roots = [entry for entry in recorded if not entry.parents and entry.operation == "init"]
    chain = _filter_connected(recorded, roots[0]) if roots else {}
    duplicate_ids = _find_duplicates(chain.values())
    unsupported_ids = {entry.id for entry in recorded if not is_supported_body(entry.body)}
    trust, withdrawn = _resolve_trust(chain, entries, unsupported_ids | duplicate_ids)
    authorized = [entry for entry in chain.values() if entry.id in trust.signers and entry.id not in duplicate_ids]
    findings = [*file_findings, *(_report_second_root(entry, roots[0]) for entry in roots[1:])]
    findings += [
        _report_newer_format(entry)
        for entry in chain.values()
        if entry.id in unsupported_ids and entry.id in trust.signers
    ]
    remaining = [entry for entry in recorded if entry.id not in withdrawn and entry not in roots[1:]]
    damaged = {parse_entry_id(finding.path) for finding in file_findings}
    known_keys = trust.get_known_keys()
    for entry in remaining:
        if entry.id in duplicate_ids:
            findings.append(
                _report_invalid_entry(entry, "duplicate-entry", "this entry repeats another under a new signature")
            )
        elif entry.id not in chain:
            findings += _check_parents(entry, entries, chain, withdrawn, damaged)
        elif entry.id not in trust.signers:
            findings.append(
                _report_unauthorized_entry(entry, known_keys.get(entry.signer), entry.id in unsupported_ids)
            )
    return Ledger(
        entries=tuple(entry for entry in authorized if entry.id not in withdrawn and entry.id not in unsupported_ids),
        recorded=recorded,
        heads=tuple(
            sorted({entry.id for entry in authorized} - {parent for entry in authorized for parent in entry.parents})
        ),
        keys=trust.get_current_keys(),
        known_keys=known_keys,
        signers=trust.signers,
        withdrawn=withdrawn,
        findings=tuple(findings),
    )


def _resolve_trust(
    chain: Mapping[str, Entry], entries: Mapping[str, Entry], inactive_ids: set[str]
) -> tuple[TrustResolver, dict[str, Entry]]:
    """Compute trust and withdrawals to a fixed point.

    They depend on each other: acknowledging an unauthorized key removal makes that key's entries effective again.
    """
    ordered = list(chain.values())
    ignored = find_disowned_entries([entry for entry in ordered if entry.id not in inactive_ids])
    while True:
        trust = TrustResolver(ordered, inactive_ids | ignored.keys())
        active_entries = [entry for entry in ordered if entry.id in trust.signers and entry.id not in inactive_ids]
        withdrawn = (
            find_withdrawn_entries(
                [entry for entry in active_entries if entry.id not in ignored], entries, trust.signers
            )
            | ignored
        )
        changes = {
            name: withdrawing_entry
            for name, withdrawing_entry in withdrawn.items()
            if name in chain and chain[name].operation in KEY_OPERATIONS
        }
        if changes.keys() <= ignored.keys():
            return trust, withdrawn
        ignored |= changes


def _sort_entries(entries: Mapping[str, Entry]) -> tuple[Entry, ...]:
    """Sort `entries` topologically, parents first. The time, then the id, breaks ties between concurrent entries."""
    children = defaultdict(list)
    pending_parent_counts = dict.fromkeys(entries, 0)
    for entry in entries.values():
        for parent in entry.parents:
            if parent in entries:
                children[parent].append(entry)
                pending_parent_counts[entry.id] += 1
    ready = sorted((entries[name].time, name) for name, count in pending_parent_counts.items() if not count)
    ordered = []
    while ready:
        _, name = heapq.heappop(ready)
        ordered.append(entries[name])
        for child in children.get(name, ()):
            pending_parent_counts[child.id] -= 1
            if not pending_parent_counts[child.id]:
                heapq.heappush(ready, (child.time, child.id))
    return tuple(ordered)


def _filter_connected(recorded: Iterable[Entry], root: Entry) -> dict[str, Entry]:
    """Return the entries of `recorded` all of whose ancestry paths end at `root`."""
    chain = {root.id: root}
    for entry in recorded:
        if entry.parents and all(parent in chain for parent in entry.parents):
            chain[entry.id] = entry
    return chain


def _find_duplicates(chain: Iterable[Entry]) -> set[str]:
    """Return the ids of entries that repeat an earlier payload. ECDSA signatures of one payload can differ."""
    groups = defaultdict(list)
    for entry in chain:
        groups[entry.signer, entry.parents, entry.time, entry.subject].append(entry)
    duplicate_ids = set()
    for group in groups.values():
        if len(group) > 1:
            first = {repr(entry.body): entry.id for entry in reversed(group)}
            duplicate_ids |= {entry.id for entry in group} - set(first.values())
    return duplicate_ids


def _check_parents(
    entry: Entry,
    entries: Mapping[str, Entry],
    chain: Collection[str],
    withdrawn: Collection[str],
    damaged: Collection[str | None],
) -> Iterator[Finding]:
    """Yield a finding for each missing parent of `entry`. Descendants of a break get no findings of their own."""
    if not entry.parents:
        yield _report_invalid_entry(entry, "missing-parent", "this entry has no parent, and is not a first entry")
    for parent in entry.parents:
        if parent in chain or parent in damaged or (parent in entries and parent not in withdrawn):
            continue
        problem = f"this entry follows {parent[:12]}, which is {'disconnected' if parent in entries else 'missing'}"
        fix = (
            f"after a cherry-pick, run `capkit ledger rerecord`; otherwise {format_restore_fix(get_entry_path(parent))}"
        )
        yield Finding(entry.path, 1, "missing-parent", problem, fix)


def _report_invalid_entry(entry: Entry, rule: str, problem: str) -> Finding:
    fix = f"drop the commit that adds it; if that is already shared, run `capkit ledger acknowledge {entry.id[:12]}`"
    return Finding(entry.path, 1, rule, problem, fix)


def _report_unauthorized_entry(entry: Entry, key: TrustedKey | None, is_unsupported: bool) -> Finding:
    if key is None:
        return _report_invalid_entry(
            entry, "unknown-signer", f"this entry is signed by {entry.signer}, a key that is not trusted"
        )
    if is_unsupported:
        return _report_newer_format(entry)
    problem = (
        f"the key of {key.name} did not have the {REQUIRED_ROLES[entry.operation]} role at this point in the ledger"
    )
    return _report_invalid_entry(entry, "not-authorised", problem)


def _report_second_root(entry: Entry, root: Entry) -> Finding:
    problem = f"the ledger has two first entries: this one and {root.id[:12]}"
    return Finding(entry.path, 1, "second-root", problem, "remove the one that came later in `git log -- ledger`")


def _report_newer_format(entry: Entry) -> Finding:
    problem = f'a newer capkit wrote this entry (format {entry.body["format"]}, operation "{entry.operation[:40]}")'
    return Finding(entry.path, 1, "newer-format", problem, "upgrade capkit", "undecided")
