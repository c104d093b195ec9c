"""Split overlapping capabilities into statements, and use replays to decide which statements and guards they share."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from capkit.curation.overlaps import GuardProbe, find_sufficient_subset
from capkit.instructions.render import render_with_headings
from capkit.library.capability import Capability, Guard

_FENCE = re.compile(r"\s*(`{3,}|~{3,})")
_STARTS_BLOCK = re.compile(r"([-*+]|\d+[.)]|#+)\s")
_ENDS_SENTENCE = re.compile(r"[.!?。！？][\"')*_`]*\s*\Z")


def split_statements(text: str) -> list[str]:
    """Split `text` into statements that can move independently and whose concatenation is `text`.

    A heading or lead-in stays with the following line. Code and indented lines stay with the preceding line.
    """
    statements: list[str] = []
    fence = ""
    for line in re.findall(r".*\n", text.strip("\n") + "\n"):
        fence_match = _FENCE.match(line)
        if statements and (fence or fence_match or not _starts_statement(statements[-1], line)):
            statements[-1] += line
        else:
            statements.append(line)
        if fence_match and not fence:
            fence = fence_match[1]
        elif fence and line.strip().startswith(fence):
            fence = ""
    return statements


def normalize_statement(statement: str) -> str:
    return statement.strip()


def join_statements(*texts: Sequence[str]) -> str:
    """Concatenate `texts`, omitting statements that an earlier text has. Repeats within one text are preserved."""
    joined: list[str] = []
    for statements in texts:
        remaining_counts = Counter(map(normalize_statement, joined))
        for statement in statements:
            remaining_counts[normalize_statement(statement)] -= 1
            if remaining_counts[normalize_statement(statement)] < 0:
                joined.append(statement)
    return "".join(joined).rstrip("\n") + "\n"


def _starts_statement(before: str, line: str) -> bool:
    last = before.rstrip().rpartition("\n")[2]
    if line[0].isspace() or line[0] == "|" or last.endswith(":") or re.match(r"#+\s", last):
        return False
    return bool(before.endswith("\n\n") or _STARTS_BLOCK.match(line) or _ENDS_SENTENCE.search(last))


@dataclass(frozen=True, slots=True)
class CapabilityPartition:
    """The division of one original between core and adapter. Without `adapter_guards`, all of it goes to the core."""

    original: Capability
    statements: tuple[str, ...]
    adapter_statements: tuple[str, ...] = ()
    adapter_guards: tuple[Guard, ...] = ()
    # The guards that pass with another original, and those that pass without any original.
    shared_guards: tuple[Guard, ...] = ()
    ineffective_guards: tuple[Guard, ...] = ()

    @property
    def core_statements(self) -> list[str]:
        return [statement for statement in self.statements if statement not in self.adapter_statements]

    def without_adapter(self) -> CapabilityPartition:
        return replace(self, adapter_statements=(), adapter_guards=())


class Partitioner:
    def __init__(self, originals: Sequence[Capability], background: Sequence[Capability], probe: GuardProbe) -> None:
        """Prepare to partition `originals`. `background` is the library without them."""
        self._originals, self._background, self._probe = originals, background, probe
        self._statements = {original: split_statements(render_with_headings(original)) for original in originals}
        self._owners = {guard: original for original in originals for guard in original.guards}
        used_ids = {original.id for original in (*originals, *background)}
        self._unused_id = next(
            name for number in range(len(used_ids) + 1) if (name := f"merged-{number}") not in used_ids
        )

    def partition_capabilities(self) -> list[CapabilityPartition]:
        partitions = [self._classify_guards(original) for original in self._originals]
        shared = [guard for partition in partitions for guard in partition.shared_guards]
        if not shared:
            return partitions
        partitions = [
            replace(partition, adapter_statements=self._find_adapter_statements(partition, shared))
            for partition in partitions
        ]
        # An original without an adapter enlarges the core, which can make another adapter redundant.
        while (pruned := self._prune_adapters(partitions)) != partitions:
            partitions = pruned
        return partitions

    def _classify_guards(self, original: Capability) -> CapabilityPartition:
        guards = original.get_guards("guard")
        ineffective = self._probe.filter_passing_guards(original, guards, self._background)
        effective = [guard for guard in guards if guard not in ineffective]
        others = [line for other in self._originals if other is not original for line in self._statements[other]]
        shared = [guard for guard in effective if self._passes_guard(guard, others)]
        adapter_guards = tuple(guard for guard in effective if guard not in shared)
        return CapabilityPartition(
            original, tuple(self._statements[original]), (), adapter_guards, tuple(shared), tuple(ineffective)
        )

    def _find_adapter_statements(self, partition: CapabilityPartition, shared: Sequence[Guard]) -> tuple[str, ...]:
        """Return the statements of `partition` that make no `shared` guard pass, so that the core can show an
        effect.
        """
        if not partition.adapter_guards:
            return ()
        common_statements = set.intersection(
            *(set(map(normalize_statement, statements)) for statements in self._statements.values())
        )
        remaining = [
            statement for statement in partition.statements if normalize_statement(statement) not in common_statements
        ]
        for guard in shared:
            while remaining and self._passes_guard(guard, remaining):
                required = self._find_required_statements(guard, remaining)
                remaining = [statement for statement in remaining if statement not in required]
        return tuple(remaining)

    def _prune_adapters(self, partitions: Sequence[CapabilityPartition]) -> list[CapabilityPartition]:
        core = [statement for partition in partitions for statement in partition.core_statements]
        pruned = []
        for partition in partitions:
            adapter_guards = tuple(
                guard
                for guard in partition.adapter_guards
                if partition.adapter_statements and not self._passes_guard(guard, core)
            )
            pruned.append(
                replace(partition, adapter_guards=adapter_guards) if adapter_guards else partition.without_adapter()
            )
        return pruned

    def _find_required_statements(self, guard: Guard, statements: Sequence[str]) -> list[str]:
        return find_sufficient_subset(statements, lambda subset: self._passes_guard(guard, subset))

    def _passes_guard(self, guard: Guard, statements: Sequence[str]) -> bool:
        files = {name: blob for original in self._originals for name, blob in original.bundled_files.items()}
        merged = Capability(self._unused_id, "", {"goal": "Merged"}, join_statements(statements), files=files)
        return bool(self._probe.filter_passing_guards(self._owners[guard], [guard], [*self._background, merged]))
