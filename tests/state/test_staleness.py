"""Staleness of in-memory snapshots. tests/admission/test_reverify.py tests the commands."""

from dataclasses import dataclass, field, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.git.tree import FILE, Blob, Tree
from capkit.ledger.chain import Ledger
from capkit.ledger.entry import Entry
from capkit.library.config import Config
from capkit.library.loader import Library
from capkit.state.snapshot import Snapshot, summarize_ledger
from capkit.state.staleness import StalenessChecker, find_stale_capabilities, trace_staleness
from tests.support.capabilities import index_by_id, make_capability


@dataclass
class InMemoryProject:
    capabilities: dict
    files: dict = field(default_factory=dict)
    agents: tuple = ("local",)
    entries: list = field(default_factory=list)

    @property
    def snapshot(self):
        return Snapshot(
            Tree(None, {path: Blob(FILE, content) for path, content in self.files.items()}),
            preloaded_config=Config(self.agents),
            preloaded_library=Library(self.capabilities, {}),
            preloaded_summary=summarize_ledger(Ledger(entries=tuple(self.entries))),
        )

    def add_entries(self, operation, *names, commands=None, **fields):
        checker = StalenessChecker(self.snapshot, commands)
        for capability in map(self.capabilities.get, names or self.capabilities):
            body = {
                "capability": capability.id,
                "digest": capability.digest,
                "relies_on": checker.hash_dependencies(capability),
                **fields,
            }
            self.entries.append(Entry("", (), "", 0, "", {"operation": operation, "receipts": [], **body}, operation))
        return self

    def find_stale(self, commands=None):
        return find_stale_capabilities(self.snapshot, commands)


def make_capability_with_trigger(name, **trigger):
    return make_capability(name, invalidation_triggers=[trigger])


@pytest.fixture
def chain():
    library = index_by_id(
        make_capability_with_trigger("summary", file="Makefile"),
        make_capability("release", dependencies=["summary"]),
        make_capability("x"),
    )
    return InMemoryProject(library, {"Makefile": "1"}).add_entries("admit")


def test_staleness_file_change_is_traced_until_reverted(chain):
    chain.files["Makefile"] = "2"
    assert trace_staleness(chain.find_stale(), "release") == ["Makefile", "summary", "release"]
    chain.files["Makefile"] = "1"
    assert chain.find_stale() == {}


def test_staleness_confirmed_dependency_leaves_dependent_stale(chain):
    chain.files["Makefile"] = "2"
    assert list(chain.add_entries("confirm", "summary").find_stale()) == ["release"]
    assert chain.add_entries("confirm", "release").find_stale() == {}


def test_staleness_repeated_amend_does_not_clear(chain):
    chain.files["Makefile"] = "2"
    assert list(chain.add_entries("amend", "summary", relies_on={}).add_entries("amend").find_stale()) == [
        "summary",
        "release",
    ]


def test_staleness_amend_adding_trigger_is_not_stale(chain):
    chain.capabilities["x"] = make_capability_with_trigger("x", file="Makefile")
    assert chain.add_entries("amend", "x").find_stale() == {}


@pytest.mark.parametrize("trigger", [{"file": "Makefile"}, {"command": "make -v"}, {"model": "any"}])
def test_staleness_missing_recorded_hash_is_stale(trigger):
    stale = (
        InMemoryProject(index_by_id(make_capability_with_trigger("a", **trigger)))
        .add_entries("admit", relies_on={})
        .find_stale()
    )
    assert "no hash" in stale["a"].reason


def test_staleness_dependency_metadata_change_does_not_propagate(chain):
    summary = chain.capabilities["summary"]
    guarded = {"guards/main.yaml": Blob(FILE, "new")}
    chain.capabilities["summary"] = replace(
        summary, digest="2", files=guarded, contract={**summary.contract, "owner": "ops"}
    )
    assert chain.add_entries("amend", "summary").find_stale() == {}
    for change in ({"text": "Other words."}, {"files": {"run.sh": Blob(FILE, "new")}}):
        chain.capabilities["summary"] = replace(summary, digest="3", **change)
        assert list(chain.add_entries("amend", "summary").find_stale()) == ["release"]


def test_staleness_command_without_output_is_unchanged():
    library = index_by_id(make_capability_with_trigger("a", command="node -v"), make_capability("b", specializes=["a"]))
    project = InMemoryProject(library).add_entries("admit", commands={"node -v": "20"})
    assert project.find_stale() == project.find_stale({"node -v": "20"}) == {}
    assert list(project.find_stale({"node -v": "22"})) == ["a", "b"]
    assert list(project.add_entries("confirm", "a", commands={"node -v": "22"}).find_stale()) == ["b"]


def test_staleness_named_model_ignores_other_agents():
    project = InMemoryProject(
        index_by_id(
            make_capability_with_trigger("any", model="any"), make_capability_with_trigger("named", model="m1")
        ),
        agents=("openai:m1",),
    ).add_entries("admit")
    project.agents = ("openai:m1", "codex")
    assert list(project.find_stale()) == ["any"]
    project.agents = ("openai:m2",)
    assert list(project.find_stale()) == ["any", "named"]


def test_staleness_expiry_date_is_inclusive(monkeypatch):
    project = InMemoryProject(
        index_by_id(make_capability_with_trigger("a", expires="2030-06-30"), make_capability("b", dependencies=["a"]))
    ).add_entries("admit")
    monkeypatch.setattr("capkit.state.staleness.get_current_date", lambda: "2030-06-30")
    assert project.find_stale() == {}
    monkeypatch.setattr("capkit.state.staleness.get_current_date", lambda: "2030-07-01")
    assert list(project.add_entries("confirm").find_stale()) == ["a", "b"]


def test_staleness_glob_excludes_managed_files():
    project = InMemoryProject(
        index_by_id(make_capability_with_trigger("a", file="**")), {"docs/a.md": "1"}
    ).add_entries("admit")
    project.files |= dict.fromkeys(
        ["AGENTS.md", "ledger/1.commit", "capabilities/b/x", ".claude/skills/b/SKILL.md"], "1"
    )
    assert project.find_stale() == {}


def test_trace_staleness_long_chain_returns_full_path():
    dependents = [make_capability(f"c{n + 1}", dependencies=[f"c{n}"]) for n in range(2000)]
    project = InMemoryProject(
        index_by_id(make_capability_with_trigger("c0", file="Makefile"), *dependents)
    ).add_entries("admit")
    project.files["Makefile"] = "1"
    assert len(trace_staleness(project.find_stale(), "c2000")) == 2002


GLOB_MATCHES = {
    "Makefile": {"Makefile"},
    "src/*.py": {"src/a.py", "src/new.py"},
    "src": {"src/a.py", "src/new.py", "src/deep/b.py"},
    "**/*.{md,txt}": {"docs/c.md"},
}
FILES = ["Makefile", "src/a.py", "src/deep/b.py", "docs/c.md", "other"]


@given(st.data())
def test_staleness_random_change_marks_exactly_dependents(data):
    capabilities = []
    for index in range(data.draw(st.integers(1, 10))):
        earlier = (
            st.lists(st.sampled_from([capability.id for capability in capabilities]), max_size=2, unique=True)
            if capabilities
            else st.just([])
        )
        edges = {kind: data.draw(earlier) for kind in ("dependencies", "specializes", "composes_with", "derived_from")}
        triggers = [
            {"file": pattern} for pattern in data.draw(st.lists(st.sampled_from(list(GLOB_MATCHES)), max_size=2))
        ]
        capabilities.append(make_capability(f"c{index}", invalidation_triggers=triggers, **edges))
    project = InMemoryProject(
        index_by_id(*data.draw(st.permutations(capabilities))), dict.fromkeys(FILES, "1")
    ).add_entries("admit")
    assert project.find_stale() == {}

    changed_paths = data.draw(st.sets(st.sampled_from([*FILES, "src/new.py"]), max_size=2))
    for path in sorted(changed_paths):
        if project.files.pop(path, None) is None or data.draw(st.booleans()):
            project.files[path] = "2"
    reworded = data.draw(st.sets(st.sampled_from(capabilities), max_size=1))
    for capability in reworded:
        project.capabilities[capability.id] = replace(capability, digest="2", text="Other words.")
        project.add_entries("amend", capability.id)

    expected, changed = set(), {capability.id for capability in reworded}
    for capability in capabilities:
        covered = set().union(
            *(GLOB_MATCHES[trigger["file"]] for trigger in capability.contract["invalidation_triggers"])
        )
        if covered & changed_paths or {*capability.get_edges("dependencies"), *capability.get_edges("specializes")} & (
            expected | changed
        ):
            expected.add(capability.id)
    stale = project.find_stale()
    assert stale.keys() == expected
    for name in stale:
        cause, *path = trace_staleness(stale, name)
        assert cause in changed or GLOB_MATCHES[cause] & changed_paths
        assert path[-1] == name
    assert project.add_entries("confirm", *stale).find_stale() == {}
