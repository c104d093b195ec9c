"""Plan a decision: classify what changed in each capability, and compute the library that results.

The kind of a change determines the evidence that it needs. `admit`, `amend`, `reverify` and the gate share these steps:

1. `plan_changes` (this module) builds a `ChangeSet`.
2. `requirements.check_requirements` applies the evidence rules, with no model call.
3. `evaluation.evaluate_changes` replays the guards.
4. `admit.commit_decisions` signs and commits the ledger entries. The gate omits this step.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from capkit.instructions.front_matter import get_agent_visible_fields
from capkit.library.capability import AUTHORITIES, Capability, Guard, Receipt
from capkit.library.config import Config
from capkit.library.coverage import get_coverage_claims
from capkit.state.queries import get_cited_receipts
from capkit.state.snapshot import Snapshot, exclude_removed, make_version_missing_error
from capkit.state.versions import classify_bundled_files
from capkit.text.canonical import canonicalize_markdown
from capkit.text.edits import Edit, EditKind, RenamePredicate, classify_markdown_edit

_MAX_PHRASE_WORDS = 6
# The front matter lines that hold only globs. Changing them changes the reach, and adds no instruction.
_GLOB_LINE = re.compile(r"(?:paths|globs|applyTo):.*|\s*- \S+\s*")
# An allow-list: a change to any other contract field needs a second person. `scope` and `supersedes` have their own
# checks, and `goal` counts where it selects the capability.
_INFORMATIONAL_FIELDS = frozenset(
    {"goal", "owner", "status", "mechanism", "rationale", "evidence", "counterexamples", "environment_fingerprint"}
    | {"derived_from", "adopted_from", "scope", "supersedes"}
)
_REACH_FIELDS = ("load", "authority", "origin", "dependencies", "section")


@dataclass(frozen=True, slots=True)
class Addition:
    path: str
    sentence: str


@dataclass(frozen=True, slots=True, eq=False)
class CapabilityChange:
    subject: Capability
    # The version that agents had. None when the capability is new to them.
    previous: Capability | None = None
    # The sentences that `previous` lacks. If there are any, one guard must pass more often than with `previous`.
    additions: tuple[Addition, ...] = ()
    # Whether agents get different content than before. A correction does not count.
    reaches_agents: bool = True
    # The guards that must fail without the capability and pass with it.
    must_help: tuple[Guard, ...] = ()
    # Whether it leaves quarantine. The library may have changed in the meantime.
    returns: bool = False
    # The differences from `previous`, other than `additions`, that need a second person.
    review_reasons: tuple[str, ...] = ()
    # False only for an inherited capability whose text for agents is at most corrected or shortened.
    requires_guard: bool = True

    @property
    def alters_library(self) -> bool:
        return self.reaches_agents or self.returns

    @property
    def replaced_version(self) -> Capability | None:
        """The version that agents get until this change is recorded, if any."""
        return None if self.returns else self.previous

    @property
    def dropped_guards(self) -> list[Guard]:
        """The guards of the previous version that were changed or removed."""
        current_digests = {guard.digest for guard in self.subject.guards}
        return [
            guard for guard in (self.previous.guards if self.previous else ()) if guard.digest not in current_digests
        ]

    @property
    def adds_text(self) -> bool:
        return self.subject.reaches_agents and (self.previous is None or bool(self.additions))

    @property
    def raises_authority(self) -> bool:
        return self.previous is not None and _has_higher_authority(self.subject, self.previous)


def describe_renewal(subject: Capability, *, returns: bool = False) -> CapabilityChange:
    """Return the change that proves the unchanged `subject` again. `returns` means that it leaves quarantine."""
    return CapabilityChange(
        subject, subject, reaches_agents=False, must_help=subject.get_guards("guard"), returns=returns
    )


def get_recorded_version(snapshot: Snapshot, name: str) -> Capability | None:
    """Return the version of `name` that the ledger of `snapshot` last recorded, or the current correction of it."""
    recorded = exclude_removed(snapshot.recorded_states.get(name))
    if recorded is None:
        return None
    current = snapshot.library.capabilities.get(name)
    if current and current.digest == recorded.digest:
        return current
    if version := snapshot.find_recorded_versions([name]).get(name):
        return version
    raise make_version_missing_error(name)


def describe_change(
    snapshot: Snapshot,
    subject: Capability,
    previous: Capability | None,
    *,
    active: bool,
    renews: bool,
    returns: bool = False,
) -> CapabilityChange:
    """Compare `subject`, which is in `snapshot`, with `previous`, the version that was recorded before it.

    With `active`, each new guard must help; with `renews`, every guard must.
    """
    guards = subject.get_guards("guard")
    if not subject.reaches_agents:
        return CapabilityChange(subject, previous, reaches_agents=False)
    if previous is None or not previous.reaches_agents:
        return CapabilityChange(subject, must_help=guards)
    edits = list(_classify_edits(snapshot, previous, subject, snapshot.get_rename_predicate(subject)))
    additions = tuple(Addition(path, sentence) for path, edit in edits for sentence in edit.added_sentences)
    has_removal = any(edit.kind == EditKind.REMOVAL for _, edit in edits)
    if not (renews or additions or _has_higher_authority(subject, previous)):
        proven = {guard.digest for guard in previous.guards}
        guards = tuple(guard for guard in guards if active and guard.digest not in proven)
    review_reasons = (*(["deleted text"] if has_removal else []), *_list_review_reasons(previous, subject))
    changes_reach = _get_reach(previous) != _get_reach(subject)
    recorded = snapshot.recorded_states.get(subject.id)
    is_proven = active and (renews or recorded is None or recorded.state != "inherited")
    return CapabilityChange(
        subject,
        previous,
        additions,
        reaches_agents=bool(additions) or has_removal or changes_reach,
        must_help=guards,
        returns=returns,
        review_reasons=review_reasons,
        requires_guard=is_proven or bool(additions) or changes_reach,
    )


def _has_higher_authority(subject: Capability, previous: Capability) -> bool:
    return AUTHORITIES.index(subject.authority) > AUTHORITIES.index(previous.authority)


def _get_reach(version: Capability) -> object:
    """Return a comparable value of when and where agents get `version`."""
    fields = _get_effective_fields(version)
    # The description is the goal, which is classified as text, and the triggers.
    visible = get_agent_visible_fields(version)
    triggers = fields.get("triggers") if "description" in visible else None
    return visible.keys(), triggers, version.paths, [fields.get(key) for key in _REACH_FIELDS]


def _extract_prose(version: Capability) -> dict[str, str]:
    """Return the texts that agents get of `version`, by field. A glob or trigger phrase counts only if it is as long
    as a sentence.
    """
    visible = get_agent_visible_fields(version)
    phrases = [*version.paths, *version.contract.get("triggers", ())]
    prose = {key: text for key, text in visible.items() if key.startswith("origin.")}
    if front_matter := prose.get("origin.front_matter"):
        lines = (line for line in front_matter.splitlines() if not _GLOB_LINE.fullmatch(line))
        prose["origin.front_matter"] = "\n\n".join(line.strip() for line in lines)
    if "description" in visible:
        prose["goal"] = version.goal
    sentences = "\n\n".join(phrase for phrase in phrases if len(phrase.split()) > _MAX_PHRASE_WORDS)
    return {"text": version.text, "phrases": sentences if visible else "", **prose}


def _classify_edits(
    snapshot: Snapshot, previous: Capability, subject: Capability, is_renamed: RenamePredicate
) -> Iterator[tuple[str, Edit]]:
    """Yield a path and an edit for each text and bundled file that agents get of either version."""
    before, after = _extract_prose(previous), _extract_prose(subject)
    front_matters = (version.contract.get("origin", {}).get("front_matter", "") for version in (previous, subject))
    if len(set(map(canonicalize_markdown, front_matters))) == 1 and "origin.front_matter" in before.keys() & after:
        del before["origin.front_matter"], after["origin.front_matter"]
    for key in before | after:
        old_text = previous.goal if key == "goal" else before.get(key, "")
        yield subject.path, classify_markdown_edit(old_text, after.get(key, ""), is_renamed)
    for name, edit in classify_bundled_files(snapshot.repo, previous, subject, is_renamed).items():
        yield f"{subject.directory}/{name}", edit


def _list_review_reasons(previous: Capability, subject: Capability) -> Iterator[str]:
    before, after = _get_effective_fields(previous), _get_effective_fields(subject)
    yield from (f"changed `{key}`" for key in before | after if before.get(key) != after.get(key))
    kept_digests = {guard.digest for guard in subject.guards if not guard.is_draft}
    if any(not guard.is_draft and guard.digest not in kept_digests for guard in previous.guards):
        yield "changed or deleted guard"
    if get_coverage_claims(subject) - get_coverage_claims(previous):
        yield "new `covers`"


def _get_effective_fields(version: Capability) -> dict[str, object]:
    """Return the contract fields that decide who gets the text, when, and for how long, with defaults filled in."""
    fields = {key: value for key, value in version.contract.items() if value and key not in _INFORMATIONAL_FIELDS}
    fields |= {"load": version.load, "authority": version.authority, "form": version.form}
    fields["retention"] = version.is_commitment
    if version.load != "always":
        fields["goal"] = version.goal.split()
    if origin := version.contract.get("origin"):
        # The text of the headings is classified as Markdown.
        headings = tuple(origin.get("headings", {}))
        front_matter = canonicalize_markdown(origin.get("front_matter", ""))
        fields["origin"] = {**origin, "gap": None, "headings": headings, "front_matter": front_matter}
    return fields


@dataclass(frozen=True, slots=True)
class Supersession:
    """The replacement of one capability by the capabilities that list it under `supersedes`."""

    superseded: Capability
    successors: tuple[Capability, ...]


@dataclass(frozen=True, slots=True, eq=False)
class ChangeSet:
    snapshot: Snapshot
    # The policy and agents that apply. The gate takes them from the base branch, not from `snapshot`.
    config: Config
    changes: tuple[CapabilityChange, ...]
    supersessions: tuple[Supersession, ...]
    # The capabilities that agents get once all changes and supersessions are recorded.
    library: tuple[Capability, ...]
    # Receipts that count although the ledger does not contain them yet.
    local_receipts: Sequence[Receipt]

    @property
    def subjects(self) -> list[Capability]:
        return [change.subject for change in self.changes]

    def get_receipts(self, subject: Capability) -> Sequence[Receipt]:
        return get_cited_receipts(self.snapshot, subject, self.local_receipts)


def plan_changes(
    snapshot: Snapshot,
    changes: Sequence[CapabilityChange],
    *,
    local_receipts: Sequence[Receipt] = (),
    config: Config | None = None,
    supersessions: Sequence[Supersession] | None = None,
    lifts_quarantine: bool = True,
) -> ChangeSet:
    """Combine `changes` with the library of `snapshot`.

    `config` defaults to that of `snapshot`, and `supersessions` to those that `changes` declare. Without
    `lifts_quarantine`, a changed capability that is quarantined stays out of the resulting library.
    """
    if supersessions is None:
        supersessions = find_declared_supersessions(snapshot, changes)
    library = {capability.id: capability for capability in snapshot.built}
    for subject in (change.subject for change in changes):
        if subject.reaches_agents and (lifts_quarantine or snapshot.states[subject.id] != "quarantined"):
            library[subject.id] = subject
    names = sorted(library.keys() - {supersession.superseded.id for supersession in supersessions})
    return ChangeSet(
        snapshot=snapshot,
        config=config or snapshot.config,
        changes=tuple(changes),
        supersessions=tuple(supersessions),
        library=tuple(library[name] for name in names),
        local_receipts=local_receipts,
    )


def find_declared_supersessions(snapshot: Snapshot, changes: Iterable[CapabilityChange]) -> list[Supersession]:
    """Return the supersessions for the `supersedes` edges that `changes` add.

    An existing edge to a capability in the library means that its target was restored, so it is ignored.
    """
    successors = defaultdict(list)
    for change in changes:
        previous_edges = change.previous.get_edges("supersedes") if change.previous else ()
        for name in change.subject.get_edges("supersedes"):
            if name not in previous_edges and exclude_removed(snapshot.recorded_states.get(name)):
                successors[name].append(change.subject)
    return [
        Supersession(version, tuple(subjects))
        for name, subjects in successors.items()
        if (version := get_recorded_version(snapshot, name))
    ]
