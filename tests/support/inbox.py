"""Run `observe`, `mine` and `inbox` through the CLI."""

from tests.support.transcripts import build_claude_session, encode_json_lines


def run_observe(project, note, source, pattern=None):
    named = ("--pattern", pattern) if pattern else ()
    return project.run_capkit(
        "observe", note, "--kind", "correction", "--source", source, *named, "--json", status=0
    ).json


def list_patterns(project, *options):
    listed = project.run_capkit("inbox", *options, "--json", status=0).json["patterns"]
    return {row["pattern"]: (row["sightings"], row["state"]) for row in listed}


def run_mine(project, *paths, status=0):
    return project.run_capkit("mine", *paths, "--json", status=status).json


def mine_session(project, session, *steps):
    project.write(f"logs/{session}.jsonl", encode_json_lines(build_claude_session(session, steps)))
    return run_mine(project, f"logs/{session}.jsonl")


def list_notes(mined):
    return [(receipt["kind"], receipt["note"]) for receipt in mined["receipts"]]
