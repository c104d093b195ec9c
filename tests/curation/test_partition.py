from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from capkit.curation.partition import Partitioner
from capkit.library.capability import Guard
from tests.support.capabilities import make_capability

# Each statement is (lesson, wording variant, whether it has a guard).
STATEMENTS = st.lists(st.tuples(st.sampled_from("ABCDE"), st.integers(0, 1), st.booleans()), min_size=1, max_size=5)


class SubstringProbe:
    """A probe for which a guard passes if any text of the library contains its prompt."""

    def filter_passing_guards(self, owner, guards, library):
        return [guard for guard in guards if any(guard.prompt in capability.text for capability in library)]


def make_original(name, statements):
    text = "".join(f"<{lesson}> in wording {number}.\n" for lesson, number, _ in statements)
    lessons = sorted({lesson for lesson, _, guarded in statements if guarded})
    guards = tuple(Guard(name, lesson, "", lesson, f"<{lesson}>", ()) for lesson in lessons)
    return replace(make_capability(name, "A goal", text), guards=guards)


@given(st.lists(STATEMENTS, min_size=2, max_size=4))
def test_partition_preserves_lines_and_assigns_guards(texts):
    originals = [make_original(f"rule-{number}", statements) for number, statements in enumerate(texts)]

    partitions = Partitioner(originals, (), SubstringProbe()).partition_capabilities()

    if not any(partition.shared_guards for partition in partitions):
        return
    parts = {partition.original.id: "".join(partition.adapter_statements) for partition in partitions}
    parts["core"] = "".join(statement for partition in partitions for statement in partition.core_statements)
    assert set("".join(parts.values()).splitlines()) == {
        line for original in originals for line in original.text.splitlines()
    }
    for partition in partitions:
        assert bool(partition.adapter_statements) == bool(partition.adapter_guards)
        for guard in partition.original.guards:
            owner = partition.original.id if guard in partition.adapter_guards else "core"
            assert {name for name, text in parts.items() if guard.prompt in text} == {owner}
