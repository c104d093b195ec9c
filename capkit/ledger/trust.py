"""Determine which entries were signed by an authorized key, from their position in the graph and never their time.

A grant applies to its descendants. A removal applies to all entries except its ancestors, so a removed key cannot
sign on top of an old entry. Sets of key changes are bit masks, with one bit for each change. A set of ancestors
for each entry would take quadratic time.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from capkit.ledger.entry import KEY_OPERATIONS, REQUIRED_ROLES, ROLES, SELF_SIGNED_OPERATIONS, Entry
from capkit.ledger.sshsig import compute_fingerprint, format_key_line, parse_key_blob
lazy from capkit.ledger.bodies import KeyRecord

_ALL_CHANGES_MASK = -1


@dataclass(frozen=True, slots=True)
class TrustedKey:
    fingerprint: str
    # The person, as an e-mail address. One person can have several keys.
    name: str
    roles: tuple[str, ...]
    public_key: str

    @classmethod
    def from_record(cls, record: KeyRecord) -> TrustedKey:
        """Build a key from the `record` in an entry body, which `decode_entry` has validated."""
        blob = parse_key_blob(record["public_key"])
        return cls(compute_fingerprint(blob), record["name"], tuple(record["roles"]), format_key_line(blob))

    def to_record(self) -> KeyRecord:
        return {"name": self.name, "public_key": self.public_key, "roles": list(self.roles)}

    def can_sign(self, operation: str) -> bool:
        return REQUIRED_ROLES[operation] in self.roles


class _Grant(NamedTuple):
    key: TrustedKey
    bit: int
    # The grant and the key changes among its ancestors. It overrides the removals in this mask.
    ancestor_mask: int


class TrustResolver:
    """Resolve trust for a connected `chain`, sorted parents first. Entries in `ignored` only act as parents."""

    def __init__(self, chain: Sequence[Entry], ignored: Collection[str]) -> None:
        changes = [entry for entry in chain if entry.operation in KEY_OPERATIONS and entry.id not in ignored]
        self._bits = {entry.id: 1 << index for index, entry in enumerate(changes)}
        self._ancestor_masks, self._descendant_masks = _compute_change_masks(chain, self._bits)
        self._grants: dict[str, list[_Grant]] = defaultdict(list)
        self._removals: dict[tuple[str, str], int] = defaultdict(int)
        self._recoveries = 0
        # A removal applies if its ancestors authorize it, so two keys that remove each other are both removed.
        for entry in changes:
            if self._find_signing_key(entry, self._ancestor_masks[entry.id]):
                self._add_grant(entry)
                self._add_removals(entry)
        self._grants.clear()
        # By the id of each authorized entry: its signing key, with the roles that the key had at that entry.
        self.signers: dict[str, TrustedKey] = {}
        for entry in chain:
            key = self._find_signing_key(entry, ~self._descendant_masks[entry.id])
            if key and (entry.operation not in KEY_OPERATIONS or entry.id in self._bits):
                self.signers[entry.id] = key
                if entry.id in self._bits:
                    self._add_grant(entry)

    def get_known_keys(self) -> dict[str, TrustedKey]:
        """Return every key that was ever trusted, by fingerprint."""
        return {fingerprint: grants[-1].key for fingerprint, grants in self._grants.items()}

    def get_current_keys(self) -> dict[str, TrustedKey]:
        current = {}
        for fingerprint in self._grants:
            keys_by_role = {
                role: key
                for role in ROLES
                if (key := self._find_key_with_role(fingerprint, role, _ALL_CHANGES_MASK, _ALL_CHANGES_MASK))
            }
            if keys_by_role:
                current[fingerprint] = replace(next(iter(keys_by_role.values())), roles=tuple(keys_by_role))
        return current

    def _find_signing_key(self, entry: Entry, removals: int) -> TrustedKey | None:
        if entry.body["operation"] not in SELF_SIGNED_OPERATIONS:
            role = REQUIRED_ROLES.get(entry.operation, ROLES[0])
            return self._find_key_with_role(entry.signer, role, self._ancestor_masks[entry.id], removals)
        if entry.id not in self._bits or (entry.operation == "init") == bool(entry.parents):
            return None
        key = TrustedKey.from_record(entry.body["key"])
        return key if key.fingerprint == entry.signer else None

    def _find_key_with_role(self, fingerprint: str, role: str, grants: int, removals: int) -> TrustedKey | None:
        """Return the key if a change in the mask `grants` gave it `role` and none in `removals` revoked it."""
        revocations = (self._removals.get((fingerprint, role), 0) | self._recoveries) & removals
        for grant in reversed(self._grants.get(fingerprint, ())):
            if grant.bit & grants and role in grant.key.roles and not revocations & ~grant.ancestor_mask:
                return grant.key
        return None

    def _add_grant(self, entry: Entry) -> None:
        if entry.body["operation"] in ("init", "recover", "add-key", "rotate-key"):
            key, bit = TrustedKey.from_record(entry.body["key"]), self._bits[entry.id]
            self._grants[key.fingerprint].append(_Grant(key, bit, self._ancestor_masks[entry.id] | bit))

    def _add_removals(self, entry: Entry) -> None:
        if entry.operation == "recover":
            self._recoveries |= self._bits[entry.id]
        for revoked_role in _iter_revoked_roles(entry):
            self._removals[revoked_role] |= self._bits[entry.id]


def _iter_revoked_roles(entry: Entry) -> Iterator[tuple[str, str]]:
    if entry.body["operation"] in ("remove-key", "rotate-key"):
        yield from ((entry.body["fingerprint"], role) for role in ROLES)
    elif entry.body["operation"] == "add-key":
        key = TrustedKey.from_record(entry.body["key"])
        yield from ((key.fingerprint, role) for role in ROLES if role not in key.roles)


def _compute_change_masks(chain: Sequence[Entry], bits: Mapping[str, int]) -> tuple[dict[str, int], dict[str, int]]:
    """Return two masks for each entry: the key changes among its ancestors, and among itself and its descendants."""
    ancestor_masks = dict.fromkeys((entry.id for entry in chain), 0)
    descendant_masks = {**ancestor_masks, **bits}
    for entry in chain:
        for parent in entry.parents:
            ancestor_masks[entry.id] |= ancestor_masks[parent] | bits.get(parent, 0)
    for entry in reversed(chain):
        for parent in entry.parents:
            descendant_masks[parent] |= descendant_masks[entry.id]
    return ancestor_masks, descendant_masks
