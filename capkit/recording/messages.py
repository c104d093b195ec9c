"""Format ledger entries as text for commit messages and `capkit log`."""

from collections.abc import Iterator, Sequence

from capkit.ledger.entry import Entry, is_supported_body
from capkit.ledger.trust import TrustedKey
lazy from capkit.ledger.bodies import EntryBody, ResultRecord

_LABELS = {
    "reason": "Reason",
    "basis": "Basis",
    "expires": "Expires",
    "fingerprint": "Key removed",
    "entry": "Undoes",
    "replaces": "Replaces",
    "by": "Superseded by",
    "capabilities": "Capabilities",
    "entries": "Entries set aside",
    "commits": "Commits",
}


def format_commit_message(entries: Sequence[Entry]) -> str:
    if len(entries) == 1:
        return "\n".join([entries[0].subject, "", *_format_entry_section(entries[0]), ""])
    subject = "; ".join(entry.subject for entry in entries)
    if len(subject) > 72:
        subject = f"{entries[0].subject}, and {len(entries) - 1} more"
    return (
        "\n\n".join([subject, *("\n".join([entry.subject, *_format_entry_section(entry)]) for entry in entries)]) + "\n"
    )


def format_entry_details(entry: Entry) -> list[str]:
    """Return the reason and evidence of `entry`. Each line is printable and starts with a label, so no value can
    forge another line.
    """
    lines = _iter_detail_lines(entry.body) if is_supported_body(entry.body) else ()
    return [" ".join("".join(char if char.isprintable() else " " for char in line).split()) for line in lines]


def _format_entry_section(entry: Entry) -> list[str]:
    return [*format_entry_details(entry), f"Ledger-Entry: {entry.id}"]


def _iter_detail_lines(body: EntryBody) -> Iterator[str]:
    for name, label in _LABELS.items():
        if value := body.get(name):
            yield f"{label}: {', '.join(value) if isinstance(value, list | dict) else value}"
    if "key" in body:
        key = TrustedKey.from_record(body["key"])
        yield f"Key: {key.name} {key.fingerprint} ({', '.join(key.roles)})"
    for label, receipts in (("Receipt", body.get("receipts", ())), ("Receipt withdrawn", body.get("withdrawn", ()))):
        for receipt in receipts:
            yield f"{label}: {receipt['kind']} at {receipt['source']}: {receipt['note']}"
    for summary in body.get("summaries", ()):
        costs = f", cost {summary['cost']} {summary['unit']} against {summary['baseline']}" if summary["cost"] else ""
        yield f"Family: {summary['family']}: {summary['occurrences']} occurrences{costs}"
    yield from map(_format_result, body.get("results", ()))


def _format_result(result: ResultRecord) -> str:
    model_name, with_counts, without_counts = result.get("model"), result.get("with"), result.get("without")
    model = f" ({model_name})" if model_name and model_name not in result["agent"] else ""
    counts = ""
    if result.get("question") == "confirm" and without_counts:
        counts = ", passed {}/{} in the confirming run without it".format(*without_counts)
    elif with_counts and without_counts:
        other = "with the previous version" if result.get("against") == "previous" else "without"
        counts = ", passed {}/{} with and {}/{} {}".format(*with_counts, *without_counts, other)
    earlier = result.get("earlier_attempts")
    attempts = f", after {earlier} earlier attempt{'' if earlier == 1 else 's'}" if earlier else ""
    return f"Result: {result['guard']}: {result['verdict']}{counts}{attempts}, on {result['agent']}{model}"
