from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from capkit.errors import Finding
from capkit.reports.ci import render_annotations, render_job_summary, render_junit
from tests.support.rules import RULE

TEXT = st.lists(st.text(max_size=4) | st.sampled_from([*"\n\r|`%,\udcff\uffff", "::", "<b>", "[a](b)"])).map("".join)


@pytest.fixture
def summary(project, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    project.run_git("switch", "-qc", "change")
    return tmp_path / "summary.md"


def run_gate(project, *options, status):
    report = project.root.parent / "reports/gate.xml"
    result = project.run_capkit("gate", "--junit", report, *options, status=status)
    return result, ElementTree.parse(report).find("testsuite")


def test_gate_refusal_writes_annotation_summary_and_junit(project, summary):
    project.write_rule("tests", RULE, "make check")
    project.commit()

    result, suite = run_gate(project, "--base", "main", status=1)

    assert "::error file=capabilities/tests/CAPABILITY.md,line=1,title=capkit not-admitted::tests has" in result.stdout
    assert summary.read_text().startswith("## capkit gate: refused") and "| helps |" in summary.read_text()
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("2", "1", "0")


def test_gate_json_writes_annotations_to_stderr(project, summary, agent):
    project.admit_rule("tests", RULE, "make check")
    agent.behave(fails=True)

    result, suite = run_gate(project, "--base", "main", "--json", status=3)

    assert result.rules == {"invalid"} and "::error " in result.stderr
    assert (suite.get("failures"), suite.get("errors")) == ("0", "1")
    assert "could not decide" in summary.read_text()


@pytest.mark.parametrize(("base", "status", "failures"), [("main", 0, "0"), ("nowhere", 2, "1")])
def test_gate_without_results_writes_junit(project, summary, base, status, failures):
    _, suite = run_gate(project, "--base", base, status=status)
    assert (suite.get("tests"), suite.get("failures")) == ("1", failures)


def test_render_annotations_escapes_special_characters():
    [line] = render_annotations([Finding("a,b:c.md", 3, "rule", "100%0A\n::stop-commands::x", "", "note")])
    assert line == "::notice file=a%2Cb%3Ac.md,line=3,title=capkit rule::100%250A%0A::stop-commands::x"
    assert unquote(line.split("::", 2)[2]) == "100%0A\n::stop-commands::x"


@settings(max_examples=40)
@given(path=TEXT, problem=TEXT)
def test_ci_reports_escape_arbitrary_text(path, problem):
    findings = [Finding(path, 1, "rule", problem, problem)]

    [line] = render_annotations(findings)
    assert "\n" not in line and "\r" not in line and line.split("::")[1].endswith("title=capkit rule")
    assert len(ElementTree.fromstring(render_junit(findings, [])).findall(".//failure")) == 1
    tokens = MarkdownIt().enable("table").parse(render_job_summary(findings, []))
    assert sum(token.type == "td_open" for token in tokens) == 4
    assert {child.type for token in tokens for child in token.children or ()} == {"text"}


def test_render_job_summary_truncates_long_output():
    page = render_job_summary([Finding("a.md", 1, "rule", "word " * 2000, "")] * 120, [])
    assert len(page.encode()) < 1 << 20 and "Rows omitted" in page


def test_gate_secret_in_answer_is_redacted_in_ci_output(project, summary, agent):
    secret = "Zq7vK2mXw9Lp"
    project.admit_rule("tests", RULE, "make check")
    # The canary control fails, and its finding quotes the answer.
    agent.behave(ignores=" ", knows=f"DB_PASSWORD_PROD={secret}")

    result, suite = run_gate(project, "--base", "main", status=3)

    [annotation] = [line for line in result.stdout.splitlines() if line.startswith("::error ")]
    for output in (result.output, annotation, summary.read_text(), ElementTree.tostring(suite, "unicode")):
        assert "PROD" in output
        assert secret not in output
