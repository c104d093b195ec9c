"""Render the library report as HTML, Markdown, JSON or CSV. Every template value is redacted and escaped."""

import base64
import functools
import hashlib
import io
import re
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
lazy import csv

from markupsafe import Markup, escape
lazy from jinja2 import Environment, FileSystemLoader, StrictUndefined, Undefined

from capkit import __version__
from capkit.economics.accounts import TeamTotal
from capkit.economics.metrics import Family, Payback
from capkit.economics.telemetry import format_amount, format_percent
from capkit.redaction import escape_controls, redact, redact_and_truncate
from capkit.reports import charts
from capkit.reports.graph import COLUMN_GAP, NODE_HEIGHT, lay_out_diagrams
from capkit.reports.model import Concern, LibraryReport
from capkit.reports.profiles import CapabilityProfile
from capkit.state.snapshot import REMOVED_STATES
lazy from capkit.scan.scanner import ScanReport

_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
_MAX_SUMMARY_LENGTH = 200
_MAX_EXCERPT_LENGTH = 4000
_CSV_COLUMNS = (
    *("family", "occurrences", "priced", "unit", "baseline", "cost", "lcr", "lcr_low", "lcr_high", "baseline_source"),
    *("compounding", "failed", "saved", "upkeep", "yield", "factory_tax", "break_even", "depreciation"),
)
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_{}\[\]<>()#+!|~&$:@]|(?<=www)\.|^-|(?<=\d)\.(?= )")


def render_html(report: LibraryReport) -> str:
    style, script = ((_TEMPLATE_DIRECTORY / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    capabilities = {
        profile.id: profile.capability
        for profile in report.profiles
        if profile.capability and profile.state not in REMOVED_STATES
    }
    return _render_template(
        "page.html",
        report,
        style=Markup(style),
        script=Markup(script),
        style_hash=_compute_csp_hash(style),
        script_hash=_compute_csp_hash(script),
        diagrams=lay_out_diagrams(capabilities),
    )


def render_markdown(report: LibraryReport) -> str:
    return _render_template("summary.md", report)


def render_scan_html(report: ScanReport) -> str:
    style = (_TEMPLATE_DIRECTORY / "page.css").read_text(encoding="utf-8")
    return _render_template("scan.html", report, style=Markup(style), style_hash=_compute_csp_hash(style))


def render_scan_markdown(report: ScanReport) -> str:
    return _render_template("scan.md", report)


def escape_markdown(text: str) -> str:
    """Return `text` as one line that Markdown renders literally, with no link, mention, table cell or tag."""
    line = " ".join(text.split())
    # GitHub detects mentions after unescaping, so insert a word joiner.
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", line).replace("@", "@\u2060")


def sanitize_text(text: str) -> str:
    return escape_controls(redact(text))


def _render_template(name: str, report: LibraryReport | ScanReport, **values: object) -> str:
    is_html = name.endswith(".html")
    sanitize_cached = functools.cache(sanitize_text)

    def sanitize_value(value: Any) -> Any:
        if isinstance(value, Markup | Undefined | int | float):
            return value
        return sanitize_cached(str(value)) if is_html else escape_markdown(sanitize_cached(str(value)))

    environment = Environment(
        loader=FileSystemLoader(_TEMPLATE_DIRECTORY),
        autoescape=is_html,
        finalize=sanitize_value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "amount": format_amount,
        "percent": format_percent,
        "date": _format_date,
        "summary": lambda text: redact_and_truncate(text.removeprefix("- "), _MAX_SUMMARY_LENGTH),
        "text": lambda text: escape(sanitize_cached(text.strip())),
        "excerpt": functools.cache(_format_excerpt),
    }
    environment.globals |= {
        "report": report,
        "states": {profile.id: profile.state for profile in report.profiles}
        if isinstance(report, LibraryReport)
        else {},
        "version": __version__,
        "charts": charts,
        "node_height": NODE_HEIGHT,
        "column_gap": COLUMN_GAP,
    }
    return environment.get_template(name).render(values)


def _format_excerpt(text: str, max_length: int = _MAX_EXCERPT_LENGTH) -> Markup:
    return escape(escape_controls(redact_and_truncate(text.strip(), max_length)))


def _format_date(time: datetime | int) -> Markup:
    return escape(f"{datetime.fromtimestamp(time, UTC) if isinstance(time, int) else time:%Y-%m-%d}")


def _compute_csp_hash(text: str) -> Markup:
    return Markup(base64.b64encode(hashlib.sha256(text.encode()).digest()).decode())


def serialize_report(report: LibraryReport) -> dict[str, Any]:
    growth, entropy = report.growth, report.entropy
    return {
        "unit": report.accounts.unit,
        "families": [_serialize_family(family) for family in report.accounts.families],
        "team": [_serialize_team_total(total) for total in report.team],
        "capabilities": [_serialize_profile(profile) for profile in report.profiles],
        "library": {
            "capabilities": entropy.size,
            "tasks": growth.task_count,
            "tokens": report.max_request_tokens,
            "agent_tokens": report.request_tokens,
            "entropy": entropy.score,
            **entropy.shares,
        },
        "attention": [_serialize_concern(concern) for concern in report.concerns],
    }


def render_csv(report: LibraryReport) -> str:
    """Return one CSV row per task family, after a byte-order mark so that Excel decodes it as UTF-8."""
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(_CSV_COLUMNS)
    for family in report.accounts.families:
        low, high = family.interval or (None, None)
        extra = {"unit": report.accounts.unit, "lcr_low": low, "lcr_high": high, "failed": " ".join(family.failed)}
        row = _serialize_family(family) | extra
        writer.writerow(_escape_csv_cell(row[column]) for column in _CSV_COLUMNS)
    return f"\ufeff{output.getvalue()}"


def _escape_csv_cell(value: object) -> object:
    """Quote text that a spreadsheet would evaluate as a formula, also after `;` or a tab, where it may split a cell."""
    if not isinstance(value, str):
        return value
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])", r"\1'", value)


def _serialize_family(family: Family) -> dict[str, Any]:
    return {
        "family": redact(family.name),
        "lcr": family.lcr,
        "compounding": family.compounding,
        "verdict": family.verdict,
        "failed": family.failed,
        "interval": family.interval,
        "occurrences": len(family.rows),
        "priced": family.priced,
        "enough_data": family.enough_data,
        "baseline": family.baseline,
        "cost": family.cost,
        "baseline_source": family.baseline_source,
        **{name: value for name, value in _serialize_payback(family.payback).items() if name != "uses"},
        "conditions": [
            {"name": condition.name, "claim": condition.claim, "holds": condition.holds, "evidence": condition.evidence}
            for condition in family.conditions
        ],
        "notes": family.notes,
    }


def _serialize_profile(profile: CapabilityProfile) -> dict[str, Any]:
    counts = profile.scanned.counts if profile.scanned else Counter()
    return {
        "id": profile.id,
        "state": profile.state,
        "stale": profile.stale_reason is not None,
        "latest_verdict": profile.latest["verdict"] if profile.latest else None,
        "gain": profile.gain,
        "tokens": profile.tokens,
        "followed": counts["followed"],
        "violated": counts["violated"],
        **_serialize_payback(profile.payback),
    }


def _serialize_payback(payback: Payback | None) -> dict[str, Any]:
    payback = payback or Payback(0, None, None)
    return {
        "uses": payback.uses,
        "saved": payback.saved,
        "upkeep": payback.upkeep,
        "yield": payback.yield_,
        "factory_tax": payback.factory_tax,
        "break_even": payback.break_even,
        "depreciation": payback.depreciation,
    }


def _serialize_team_total(total: TeamTotal) -> dict[str, Any]:
    return {
        "family": total.family,
        "unit": total.unit,
        "people": total.people,
        "occurrences": total.occurrences,
        "lcr": total.lcr,
        "compounding": total.compounding,
    }


def _serialize_concern(concern: Concern) -> dict[str, Any]:
    items = [{"name": redact(item.name), "detail": redact(item.detail)} for item in concern.items]
    return {"urgency": concern.urgency, "title": concern.title, "fix": concern.fix, "items": items}
