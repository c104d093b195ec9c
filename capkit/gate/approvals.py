"""Require a second person for each decision once two or more people have the admit role."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from capkit.admission.approvals import needs_second_person
from capkit.errors import Finding
from capkit.gate.diff import LibraryDiff, MergeContext
from capkit.git.repository import iter_commits
from capkit.ledger.entry import Entry
from capkit.library.capability import Capability
from capkit.library.coverage import get_coverage_claims

_RETAINING_OPERATIONS = ("admit", "amend", "confirm", "inherit")
_REMOVING_OPERATIONS = ("quarantine", "retire", "supersede")


def check_second_person(
    merge: MergeContext, diff: LibraryDiff, manual_removals: Iterable[Capability]
) -> Iterator[Finding]:
    """Report unapproved changes in `diff` and unapproved `manual_removals`, which have no proof that the gate can
    replay.
    """
    if not needs_second_person(merge.base.ledger, merge.config):
        return
    for change in diff.changes:
        subject, previous = change.subject, change.previous
        if merge.result.is_unrecorded(subject.id):
            continue
        was_commitment = previous is not None and previous.is_commitment and subject not in diff.imports
        if change.adds_text:
            yield from _check_approved(merge, subject, "the admission")
        elif change.raises_authority:
            yield from _check_approved(merge, subject, "the rise in authority")
        elif subject.is_commitment and not was_commitment:
            yield from _check_approved(merge, subject, "the switch to a commitment")
        elif change.review_reasons:
            yield from _check_approved(merge, subject, f"the amendment ({', '.join(change.review_reasons)})")
        elif subject in diff.imports and get_coverage_claims(subject):
            yield from _check_approved(merge, subject, "the `covers` list")
    for removed in manual_removals:
        yield from _check_approved(merge, merge.result.library.capabilities.get(removed.id, removed), "the removal")


def _check_approved(merge: MergeContext, capability: Capability, description: str) -> Iterator[Finding]:
    ledger, recorded = merge.result.ledger, merge.result.recorded_states.get(capability.id)
    digest = recorded.digest if recorded else capability.digest
    entries = _list_supporting_entries(merge, capability.id)
    addresses: dict[str, set[str]] = defaultdict(set)
    for entry in (entry for entry in entries if _get_signed_digest(entry, capability.id) in (digest, None)):
        person = ledger.get_signer_name(entry).casefold()
        addresses[person] |= {person, entry.email.casefold()}
    author = _find_last_author(merge, capability)
    if len(addresses) > 1 or (
        author and any(author not in signer_addresses for signer_addresses in addresses.values())
    ):
        return
    problem = f"{description} of {capability.id} is signed by nobody but its author"
    fix = f"another person with the admit role runs `capkit approve {capability.id}` on this branch"
    yield Finding(capability.path, 1, "second-person", problem, fix, needs_signature=True)


def _get_signed_digest(entry: Entry, name: str) -> str | None:
    """Return the digest of the version of the capability `name` that `entry` signs, if it names one."""
    body = entry.body
    return body["capabilities"][name] if body["operation"] == "inherit" else body.get("digest")


def _list_supporting_entries(merge: MergeContext, name: str) -> list[Entry]:
    """Return the branch's entries that support the final state of `name`. A signature for retaining a capability
    does not count for its removal, or the reverse.
    """
    entries = merge.list_new_entries(name, "approve", *_RETAINING_OPERATIONS, *_REMOVING_OPERATIONS)
    removals = [index for index, entry in enumerate(entries) if entry.operation in _REMOVING_OPERATIONS]
    if not removals:
        return entries
    removal, *later_entries = entries[removals[-1] :]
    is_restored = any(entry.operation in _RETAINING_OPERATIONS for entry in later_entries)
    return later_entries if is_restored else [removal, *later_entries]


def _find_last_author(merge: MergeContext, capability: Capability) -> str | None:
    """Return the e-mail address of the last non-merge commit that changed `capability` on this branch."""
    revisions = f"{merge.base_commit}..{merge.head_commit}"
    history = iter_commits(merge.repo, revisions, capability.directory, *capability.task_files)
    return next((commit.email.casefold() for commit in history if len(commit.parents) < 2), None)
