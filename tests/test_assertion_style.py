"""A non-zero exit status has many causes, so a test that expects one must also check the cause."""

import ast
from pathlib import Path

TESTS_DIRECTORY = Path(__file__).parent


def find_unchecked_failures(source):
    """Return the lines of calls that expect a non-zero `status`, discard the result and pass no `rule` or `message`."""
    line_numbers = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            keywords = {keyword.arg: keyword.value for keyword in node.value.keywords}
            status = keywords.get("status")
            expects_failure = isinstance(status, ast.Constant) and isinstance(status.value, int) and status.value != 0
            if expects_failure and not keywords.keys() & {"rule", "message"}:
                line_numbers.append(node.lineno)
    return line_numbers


def test_find_unchecked_failures_reports_only_discarded_results():
    source = "run(status=1)\nrun(status=0)\nrun(status=1, rule='a')\nresult = run(status=2)\n"

    assert find_unchecked_failures(source) == [1]


def test_expected_failures_check_their_cause():
    locations = [
        f"{path.relative_to(TESTS_DIRECTORY)}:{line_number}"
        for path in sorted(TESTS_DIRECTORY.rglob("*.py"))
        for line_number in find_unchecked_failures(path.read_bytes())
    ]

    assert not locations, f"pass rule= or message=, or assert on the result, at {', '.join(locations)}"
