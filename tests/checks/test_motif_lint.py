import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.checks import motif as motif_lint
from capkit.documents.yaml_parser import ParsedDocument
from capkit.library.motif import MotifLayer, find_referenced_names
from tests.support.capabilities import make_capability
from tests.support.motifs import ACT, STATES, STEPS, list_run_rules, start_motif, write_motif

LOOK = STEPS["look"]
FAULTS = [
    ("unreachable-state", {"states": STATES | {"lost": {"approval": True, "next": "end"}}}),
    ("unknown-state", {"states": STATES | {"look": {"next": "act", "verify": "look.ok", "otherwise": "lok"}}}),
    ("unknown-state", {"steps": STEPS | {"other": LOOK}}),
    ("no-end", {"states": STATES | {"act": {"next": "look"}}}),
    ("reserved-name", {"states": {"input": {"approval": True, "next": "look"}} | STATES}),
    ("unused-key", {"states": STATES | {"look": {"next": "act", "otherwise": "look"}}}),
    ("unknown-key", {"stats": {}}),
    ("no-states", {"states": None}),
    ("unbound-step", {"steps": {"act": ACT}}),
    ("undeclared-permission", {"contract": {"permissions": []}}),
    ("undeclared-effect", {"contract": {"side_effects": []}}),
    ("unchecked-promise", {"contract": {"invariants": ["Nothing is lost"]}}),
    ("unchecked-promise", {"contract": {"outputs": {"acceptance": "It is right"}}}),
    ("unchecked-promise", {"contract": {"known_failure_modes": [{"when": "It rains", "then": "abort"}]}}),
    ("unused-check", {"checks": {"Nothing is lost": "look.ok"}}),
    ("bad-expression", {"output": "look.["}),
    ("bad-expression", {"output": "lok.ok"}),
    ("bad-expression", {"output": "look.ok == true"}),
    ("bad-expression", {"output": "!look.ok"}),
    ("bad-schema", {"contract": {"inputs": {"schema": {"$ref": "other.json"}}}}),
    ("bad-tool", {"steps": STEPS | {"look": {"tool": ["../other/tool.py"]}}}),
    ("bad-tool", {"steps": STEPS | {"look": {"tool": ["motif.yaml"]}}}),
    ("bad-step", {"steps": STEPS | {"act": LOOK}}),
    ("bad-step", {"steps": STEPS | {"look": LOOK | {"agent": "Look"}}}),
    ("bad-step", {"steps": STEPS | {"act": {"agent": "Act", "effect": "Add a line"}}}),
    ("motif-cycle", {"steps": STEPS | {"look": {"capability": "tally"}}}),
    ("unknown-capability", {"steps": STEPS | {"look": {"capability": "nothing"}}}),
]


def test_lint_motif_invalid_document_fails_check_and_run(project):
    write_motif(project)
    project.run_capkit("check", status=0)
    for rule, fault in FAULTS:
        write_motif(project, **fault)
        assert project.run_capkit("check", "--json", status=1).rules == {rule}, fault
        assert list_run_rules(start_motif(project, {}, "tally", "--try", status=None)) == {rule}, fault


def test_lint_adapter_unbound_step_or_overridden_check_fails(project):
    write_motif(project, "base", steps=None, contract={"invariants": ["Fine"]}, checks={"Fine": "look.ok"})
    project.run_capkit("check", status=0)
    write_motif(project, states=None, steps={"act": ACT}, contract={"specializes": ["base"]}, checks={"Fine": "`true`"})

    assert project.run_capkit("check", "--json", status=1).rules == {"unbound-step", "unused-check"}


def test_lint_motif_missing_file_fails(project):
    project.write_rule("bare", "Run it.", "Run it", contract="form: motif\n")

    assert project.run_capkit("admit", "bare", "--json", status=1).rules == {"no-motif"}


@pytest.mark.parametrize(
    ("expression", "names"),
    [
        ("a.b[?c > `1`].d | e", {"a"}),
        ("{x: a.b, y: length(c[0:2])}", {"a", "c"}),
        ("sort_by(a[].b, &c) || !(d.e)", {"a", "d"}),
    ],
)
def test_find_referenced_names_returns_root_names(expression, names):
    assert find_referenced_names(expression) == names


def test_check_imports_no_motif_runtime():
    code = "import sys, capkit.checks.snapshot; sys.exit('transitions' in sys.modules or 'jmespath' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=3), min_size=5, max_size=5))
def test_lint_states_reports_states_off_every_path(edges):
    names = ["a", "b", "c", "d", "e", "end"]
    states = {
        name: {"next": names[first], "branches": [{"if": "`true`", "next": names[other]} for other in others]}
        for name, (first, *others) in zip(names, edges, strict=False)
    }
    paths = {(source, target) for source, targets in enumerate(edges) for target in (source, *targets)}
    for middle in range(6):
        paths |= {(a, b) for a in range(6) for b in range(6) if {(a, middle), (middle, b)} <= paths}

    faults = motif_lint._lint_states(
        MotifLayer(make_capability("m", "Goal", "Text"), ParsedDocument({"states": states}, {}))
    )

    assert [location[1] for location, *_ in faults] == [names[n] for n in range(5) if not {(0, n), (n, 5)} <= paths]
