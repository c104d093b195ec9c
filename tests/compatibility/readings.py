"""Read a repository through the CLI, omitting the fields that depend on the date, the path or message wording."""

from pathlib import Path

RELEASES = Path(__file__).parent / "releases"

# A command, the list in its JSON document, and the keys to keep of each row.
_QUERIES = (
    ("list", "capabilities", ("id", "state", "goal", "guards")),
    ("log", "entries", ("id", "operation", "signer", "in_force")),
    ("keys list", "keys", ("fingerprint", "name", "roles")),
    ("trials --limit 1000", "trials", ("id", "guard", "arm", "outcome")),
    ("inbox --all", "patterns", ("pattern", "sightings")),
    ("inbox --all", "drafts", ("id", "kind", "note")),
    ("run --list", "runs", ("run", "capability", "status")),
    ("report", "families", ("family", "occurrences", "baseline", "cost")),
)


def read_all_outputs(project):
    readings = {}
    for command, name, keys in _QUERIES:
        rows = project.run_capkit(*command.split(), "--json", status=0).json[name]
        assert rows, f"`capkit {command}` shows no {name}"
        readings[name] = [" | ".join(str(row[key]) for key in keys) for row in rows]
    return readings | {"personal": project.run_capkit("route", "be brief", "--json", status=0).json["selected"]}
