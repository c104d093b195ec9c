from capkit.audit.report import AuditReport, AuditRow
from capkit.errors import Finding
from capkit.reports.ci import render_audit_markdown


def test_audit_markdown_large_report_fits_job_summary_and_keeps_advice():
    reason = "ü " * 300
    rows = [AuditRow(f"rule-{index}", "helps", "keep", reason, 9, "active", "") for index in range(1300)]
    rows.append(AuditRow("obsolete-rule", "no-effect", "retire", reason, 1, "active", ""))
    findings = [Finding("AGENTS.md", line, "duplicate", reason, "") for line in range(400)]

    markdown = render_audit_markdown(AuditReport(rows=rows, findings=findings), ["local"])

    assert len(markdown.encode()) < 2**20
    assert "| obsolete-rule | retire |" in markdown and markdown.count("Rows omitted") == 2
