import pytest

from capkit.library.graph import EDGE_KINDS, check_graph, find_dependents, sort_topologically
from capkit.library.layout import filter_by_glob, matches_any_glob
from tests.support.capabilities import index_by_id, make_capability


def list_graph_findings(*capabilities, built=None, **options):
    library = index_by_id(*capabilities)
    return [
        (finding.rule, finding.level)
        for finding in check_graph(library, library if built is None else built, **options)
    ]


@pytest.mark.parametrize("kind", EDGE_KINDS)
def test_check_graph_misspelled_target_suggests_id(kind):
    library = index_by_id(make_capability("a", **{kind: ["relase"]}), make_capability("release"))
    [finding] = check_graph(library, [])
    assert (finding.rule, finding.level, finding.fix) == ("dangling-edge", "error", 'write "release"')


@pytest.mark.parametrize(
    ("kind", "levels"),
    [("supersedes", []), ("derived_from", []), ("composes_with", ["note"]), ("dependencies", ["error"])],
)
def test_check_graph_removed_target_level_depends_on_edge_kind(kind, levels):
    assert [
        level for _, level in list_graph_findings(make_capability("a", **{kind: ["old"]}), removed={"old"})
    ] == levels


def test_check_graph_unreadable_target_is_not_reported():
    assert list_graph_findings(make_capability("a", dependencies=["b"]), unreadable={"b"}) == []


def test_check_graph_unbuilt_dependency_is_error_unless_evidence():
    dependent = make_capability("a", dependencies=["b"])
    assert list_graph_findings(dependent, make_capability("b"), built=["a"]) == [("unbuilt-dependency", "error")]
    assert list_graph_findings(dependent, make_capability("b", authority="evidence"), built=["a"]) == []
    assert list_graph_findings(dependent, make_capability("b"), built=[]) == []


def test_check_graph_mixed_edge_kinds_reports_every_cycle():
    library = index_by_id(
        make_capability("a", dependencies=["b"]),
        make_capability("b", specializes=["a"]),
        make_capability("c", supersedes=["c"]),
    )
    assert [finding.problem.split(": ")[1] for finding in check_graph(library, library)] == ["a -> b -> a", "c -> c"]


def test_check_graph_diamond_reports_no_cycle():
    sides = [make_capability(name, dependencies=["top"]) for name in ("left", "right")]
    library = index_by_id(
        make_capability("end", dependencies=["left", "right"]), *sides, make_capability("top"), make_capability("other")
    )
    assert check_graph(library, library) == []
    assert find_dependents(library, "top") == ["left", "right", "end"]
    assert sort_topologically(library, ["end"]) == ["top", "left", "right", "end"]


def test_check_graph_chain_beyond_recursion_limit_reports_cycle():
    chain = [make_capability(f"c{n}", dependencies=[f"c{(n + 1) % 5000}"]) for n in range(5000)]
    assert list_graph_findings(*chain) == [("cycle", "error")]
    assert len(find_dependents(index_by_id(*chain), "c0")) == 4999


def make_path_contract(*paths):
    return {"load": "paths", "preconditions": {"paths": list(paths)}}


@pytest.mark.parametrize(
    ("first", "second", "conflict"),
    [
        ({}, {}, True),
        ({}, {"load": "on-demand"}, True),
        ({"load": "on-demand"}, {"load": "on-demand"}, False),
        (make_path_contract("src/**"), make_path_contract("docs/**"), False),
        (make_path_contract("src/**"), make_path_contract("src-old/**"), False),
        (make_path_contract("src/**"), make_path_contract("src/api/*.py"), True),
        (make_path_contract("**/*.py"), make_path_contract("**/*.ts"), False),
        (make_path_contract("**/*.py"), make_path_contract("src/**"), True),
    ],
)
def test_check_graph_conflict_requires_both_loaded(first, second, conflict):
    pair = make_capability("a", conflicts_with=["b"], **first), make_capability("b", conflicts_with=["a"], **second)
    assert list_graph_findings(*pair) == [("conflict", "error")] * conflict
    assert list_graph_findings(*pair, built=["a"]) == []


def test_check_graph_transitive_conflict_is_reported():
    conflicting = make_capability("a", load="on-demand", conflicts_with=["b"]), make_capability("b", load="on-demand")
    dependents = make_capability("c", dependencies=["a"]), make_capability("d", dependencies=["b", "c"])
    [finding] = check_graph(index_by_id(*conflicting, *dependents), "abcd")
    assert finding.problem == "loading d loads both a and b, which conflict"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.py", ["a.py"]),
        ("./**/*.py", [".ci/b.py", "a.py", "src/c.py"]),
        ("src/", ["src/[id].tsx", "src/c.py"]),
        ("src\\*.{py,rs}", ["src/c.py"]),
        ("src/[id].tsx", ["src/[id].tsx"]),
    ],
)
def test_filter_by_glob_agrees_with_matches_any_glob(pattern, expected):
    paths = [".ci/b.py", "a.py", "src-old/d.txt", "src/[id].tsx", "src/c.py"]
    assert filter_by_glob(pattern, paths) == [path for path in paths if matches_any_glob(path, [pattern])] == expected
