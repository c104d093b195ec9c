"""Documents that jsonschema-rs rejects and jsonschema accepts."""

import pytest

from capkit.documents import schema
from capkit.documents.yaml_parser import parse_yaml


@pytest.mark.parametrize("date", ['"2027-01-08\\n"', '"٢٠٢٧-01-08"'], ids=["final-newline", "non-ascii-digits"])
def test_validate_regex_dialects_disagree_reports_line(date):
    text = f"goal: 'Test'\ninvalidation_triggers:\n  - expires: {date}\n"
    document = parse_yaml(text, "CAPABILITY.md")
    assert schema._get_diagnostic_validator("capability").is_valid(document.value)

    findings = schema.validate_document(document, "capability", "CAPABILITY.md")

    assert [(finding.rule, finding.line) for finding in findings] == [("bad-value", 3)]
