"""Libraries for the tests of merge, promote and adopt."""

from tests.support.forging import forge_entry
from tests.support.rules import RULE

REVIEWED = "known_failure_modes: [Make is not installed]\npermissions: []\nside_effects: []\n"


def create_active_capability(project, name, text, *expected, contract=""):
    """An active capability with a guard for each expected text. It skips the replay, which other tests cover."""
    project.write_rule(name, text, contract=contract)
    for number, expected_text in enumerate(expected):
        project.write_guard(name, f"case-{number}", expected_text)
    _record_admission(project, name)


def create_reviewed_capability(project, contract=REVIEWED, text=RULE):
    """Create the active capability `tests`, which meets the requirements of organization scope."""
    project.write_rule("tests", text, "make check", contract=contract)
    project.write_guard("tests", "docs", "sphinx", check="not_contains", kind="counterexample")
    _record_admission(project, "tests")


def add_to_contract(project, name, line):
    path = f"capabilities/{name}/CAPABILITY.md"
    project.write(path, project.read(path).replace("---\n", f"---\n{line}\n", 1))


def _record_admission(project, name):
    receipts = project.snapshot().get_capability(name).inline_receipts
    fields = ("kind", "source", "note", "pattern")
    forge_entry(
        project, "admit", name, receipts=[{key: getattr(receipt, key) for key in fields} for receipt in receipts]
    )
