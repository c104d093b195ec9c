"""SQLite and the file system do not detect corruption inside a record, so each reader must validate it."""

import contextlib
import functools
import json
import shutil
import sqlite3

import pytest

from capkit.economics.telemetry import read_occurrences
from capkit.errors import CapkitError
from capkit.inbox.store import Filing, InboxStore
from capkit.motif_runtime.journal import read_run
from capkit.replay.store import iter_stored_trials
from tests.support.motifs import admit_motif, approve_step, resume_motif, start_motif, write_motif

# Trials that earlier releases stored lack these keys.
OPTIONAL_TRIAL_KEYS = (
    "assumed_cost",
    "grader_version",
    "grades",
    "evidence",
    "ended_early",
    "is_applicable",
    "rejected_by_judge",
    "commands",
    "commands_from_answer",
)


def corrupt_store(project, store, text):
    path = project.repo.state_directory / store
    path.write_bytes(path.read_bytes().replace(text, b"?" * len(text)))


@pytest.mark.parametrize("text", [b'{"', b'baseline": "10', b'"family":'])
def test_report_corrupt_occurrence_is_reported(populated_project, text):
    corrupt_store(populated_project, "telemetry.sqlite", text)
    assert populated_project.run_capkit("report", "--json", status=2).rules == {"telemetry-store"}


def test_run_list_corrupt_event_is_reported(populated_project):
    write_motif(populated_project)
    start_motif(populated_project, {}, "tally", "--try")
    corrupt_store(populated_project, "runs.sqlite", b'{"')
    assert populated_project.run_capkit("run", "--list", "--json", status=2).rules == {"bad-journal"}


def execute_sql(project, store, *statement):
    with contextlib.closing(sqlite3.connect(project.repo.state_directory / store)) as database, database:
        return database.execute(*statement).fetchall()


def generate_corrupt_records(text, untyped=()):
    """Yield the JSON record `text` truncated, empty, nested too deeply, and with each key renamed or mistyped."""
    record = json.loads(text)
    yield from (text[:-2], "", "[" * 100_000, "[]")
    # Older journals lack these two, and a signature check rejects a damaged one.
    for key in record.keys() - {"signature", "request"}:
        if key not in OPTIONAL_TRIAL_KEYS:
            yield json.dumps({f"{name}_" if name == key else name: value for name, value in record.items()})
        if key not in untyped:
            yield json.dumps(record | {key: [7]})


def assert_corrupt_records_raise(project, store, table, column, read, untyped=()):
    path = project.repo.state_directory / store
    original_bytes = path.read_bytes()
    rows = execute_sql(project, store, f"SELECT rowid, {column} FROM {table}")
    shapes = {tuple(json.loads(text)): (row, text) for row, text in rows}
    assert shapes
    for row, text in shapes.values():
        for change in generate_corrupt_records(text, untyped):
            path.write_bytes(original_bytes)
            execute_sql(project, store, f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (change, row))
            with pytest.raises(CapkitError) as refusal:
                read()
            [finding] = refusal.value.findings
            assert str(path.parent) in finding.path + finding.problem


def test_read_run_malformed_event_raises(populated_project):
    admit_motif(populated_project)
    run = approve_step(populated_project, start_motif(populated_project), 0)
    resume_motif(populated_project, run, "--fault", "It miscounted", status=0)
    read = functools.partial(read_run, populated_project.repo, run["run"])
    assert_corrupt_records_raise(
        populated_project, "runs.sqlite", "events", "data", read, ("input", "output", "value", "result")
    )


@pytest.mark.parametrize("change", ["kind = 'begum'", "kind = NULL", "run = 'other'", "step = NULL"])
def test_run_list_corrupt_side_effect_column_is_reported(populated_project, change):
    write_motif(populated_project)
    approve_step(populated_project, start_motif(populated_project, {}, "tally", "--try"), 0)
    execute_sql(populated_project, "runs.sqlite", f"UPDATE events SET {change} WHERE kind = 'begun'")
    assert populated_project.run_capkit("run", "--list", "--json", status=2).rules == {"bad-journal"}


def test_stores_malformed_occurrence_or_trial_raises(populated_project):
    repo = populated_project.repo
    assert_corrupt_records_raise(
        populated_project, "telemetry.sqlite", "occurrences", "record", lambda: read_occurrences(repo)
    )
    assert_corrupt_records_raise(
        populated_project, "trials/trials.sqlite", "trials", "body", lambda: list(iter_stored_trials(repo))
    )


@pytest.mark.parametrize(
    ("change", "arguments"),
    [
        ("trials SET body = json_remove(body, '$.failed_check')", ["test", "tests"]),
        ("attempts SET spoiled = 'x'", ["test", "tests"]),
        ("series SET given = '{'", ["trials", "1"]),
        ("texts SET digest = NULL", ["trials", "1"]),
    ],
)
def test_trial_store_corrupt_is_backed_up_without_verdict(populated_project, change, arguments):
    execute_sql(populated_project, "trials/trials.sqlite", f"UPDATE {change}")
    assert populated_project.run_capkit(*arguments, "--json", status=3).rules == {"trial-store"}
    assert len(list(populated_project.root.glob(".git/capkit/trials/damaged-*.sqlite"))) == 1
    populated_project.run_capkit("test", "tests", status=0)


def test_save_trials_corrupt_store_fails(populated_project, tmp_path, monkeypatch):
    monkeypatch.setenv("CAPKIT_CACHE_KEY", "dummy")
    populated_project.write(".git/capkit/trials/trials.sqlite", "no database")
    assert "trial-store" in populated_project.run_capkit("ci", "save-trials", tmp_path / "kept", status=3).output


def test_inbox_malformed_receipt_is_excluded(populated_project):
    [file], records = populated_project.root.glob(".git/capkit/inbox/receipts/*"), InboxStore(populated_project.repo)
    text = file.read_text()
    for change in (*generate_corrupt_records(text), text.replace("revert", "rever")):
        file.write_text(change)
        assert records.list_records(Filing) == [] and records.damaged.pop(file).rule == "damaged-record"
    shutil.rmtree(file.parent)
    file.parent.touch()
    assert "damaged-record" in populated_project.run_capkit("inbox").output


@pytest.mark.parametrize("heads", ['"abc"', "[7]", "[" * 100_000], ids=["text", "number", "deep"])
def test_verify_corrupt_heads_reports_bad_witness(populated_project, heads):
    populated_project.write(".git/capkit/witness.json", f'{{"format": 1, "heads": {{"refs/heads/main": {heads}}}}}')
    assert populated_project.run_capkit("verify", "--json", status=2).rules == {"bad-witness"}


def test_personal_capability_invalid_reports_parse_error(populated_project):
    populated_project.write(".git/capkit/capabilities/mine/CAPABILITY.md", "---\ngaol: Be brief\n---\nBe brief.\n")
    for command in ("show", "promote"):
        assert "unknown-key" in populated_project.run_capkit(command, "mine", "--json", status=1).rules


def test_audit_from_unknown_verdict_is_rejected(populated_project):
    report = populated_project.run_capkit("audit", "--offline", "--json").json
    report["results"][0]["verdict"] = "helsp"
    populated_project.write("audit.json", json.dumps(report))
    assert 'write "helps"' in populated_project.run_capkit("audit", "--from", "audit.json", "--apply", status=2).output


def test_verify_directory_at_store_path_is_reported_and_kept(populated_project):
    (populated_project.repo.state_directory / "witness.json").unlink()
    populated_project.write(".git/capkit/witness.json/notes", "Keep this.")
    [finding] = populated_project.run_capkit("verify", "--json", status=2, rule="file-system").json["findings"]
    assert finding["path"].endswith("witness.json") and "move the file" in finding["fix"]
    assert populated_project.read(".git/capkit/witness.json/notes") == "Keep this."


def test_trial_store_constraint_error_keeps_stored_trials(project):
    project.write_rule("tests", "Run make check.", "make check")
    project.run_capkit("test", "tests", status=0)
    [path] = project.root.glob(".git/capkit/**/trials.sqlite")
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("CREATE TRIGGER reject BEFORE INSERT ON trials BEGIN SELECT RAISE(ABORT, 'rejected'); END")

    project.run_capkit("test", "tests", "--fresh", status=3, rule="trial-store", message="rejected")

    assert list(path.parent.glob("damaged-*")) == []
    project.run_capkit("trials", "tests", status=0, message="without")
