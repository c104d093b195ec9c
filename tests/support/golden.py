"""Collects the keys of capkit's JSON output and stored files, and compares them with tests/golden/keys.

Only the command line and raw files are used here, so that renaming anything inside capkit leaves this valid.
"""

import contextlib
import json
import os
import re
import sqlite3
from collections import defaultdict
from pathlib import Path

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden" / "keys"
# Read on import, before a fixture clears the environment.
UPDATE_GOLDEN = bool(os.environ.get("UPDATE_GOLDEN"))
COMMAND_GROUPS = ("inbox", "keys", "policy", "ledger", "hook", "ci")
STATE_FILE_PATTERNS = (
    "inbox/receipts/*",
    "inbox/drafts/*",
    "inbox/drops/*",
    "inbox/episodes/*",
    "inbox/discoveries/*",
    "witness.json",
    "libraries.json",
    "readings/*.json",
    "uncommitted/*.json",
)
DATABASE_PATHS = ("trials/trials.sqlite", "telemetry.sqlite", "runs.sqlite")
# Any other key is data, such as a path, a digest or a fingerprint.
FIELD_NAME = re.compile(r"(?![0-9a-f]{12})[A-Za-z_][A-Za-z0-9_-]*")


def collect_key_paths(value, prefix=""):
    """Yield `a`, `a.b` and `a[].c` for nested keys, and `a[][0]:int` for each field of a positional record."""
    if isinstance(value, dict):
        for key, child in value.items():
            path = f"{prefix}.{key if FIELD_NAME.fullmatch(key) else '*'}".removeprefix(".")
            yield path
            yield from collect_key_paths(child, path)
    elif isinstance(value, list):
        for index, child in enumerate(value):
            if prefix.endswith("[]"):
                yield f"{prefix}[{index}]:{type(child).__name__}"
            yield from collect_key_paths(child, f"{prefix}[]")


def read_golden_file(path):
    """Return the key paths by label. A label starts a line, and its key paths follow on indented lines."""
    blocks = (block.partition("\n") for block in path.read_text().split("\n\n"))
    return {label: set(key_paths.split()) for label, _, key_paths in blocks}


class KeyRecorder:
    def __init__(self, project):
        self.project = project
        self.key_paths = defaultdict(set)

    def record(self, label, value):
        self.key_paths[label].update(collect_key_paths(value))

    def run(self, *arguments, status=0, rule=None, stdin=None, project=None):
        """Run a command with `--json`, record its keys under its name, options and exit status, and return them."""
        outcome = (project or self.project).run_capkit(*arguments, "--json", status=status, rule=rule, stdin=stdin)
        words = list(map(str, arguments))
        command = words[: 2 if words[0] in COMMAND_GROUPS else 1]
        options = [word for word in words[len(command) :] if word.startswith("--")]
        self.record(f"capkit {' '.join(command + options)} (exit {status})", outcome.json)
        return outcome.json

    def record_stored_fields(self):
        state_directory = self.project.root / ".git" / "capkit"
        for path in self.project.root.glob("ledger/*.commit"):
            text = path.read_text()
            body = json.loads(text[text.index("\n{") :])
            self.record(f"ledger entry {body['operation']}", body)
        for pattern in STATE_FILE_PATTERNS:
            for path in state_directory.glob(pattern):
                self.record(f"file {pattern}", json.loads(path.read_bytes()))
        for name in DATABASE_PATHS:
            if (state_directory / name).exists():
                self._record_database(state_directory / name)

    def _record_database(self, path):
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.row_factory = sqlite3.Row
            for (table,) in database.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall():
                for row in map(dict, database.execute(f"SELECT * FROM {table}")):
                    row_kind = f" {row['kind']}" if "kind" in row else ""
                    columns = {name: json.loads(cell) if str(cell)[:2] == '{"' else cell for name, cell in row.items()}
                    self.record(f"table {path.name} {table}{row_kind}", columns)

    def assert_keys_present(self, name):
        """Fail if a key in the golden file `name` was not recorded. With UPDATE_GOLDEN=1, add new keys to it."""
        path = GOLDEN_DIRECTORY / f"{name}.txt"
        expected = read_golden_file(path) if path.exists() or not UPDATE_GOLDEN else {}
        missing = {label: sorted(keys - self.key_paths[label]) for label, keys in expected.items()}
        missing = {label: keys for label, keys in missing.items() if keys}
        assert not missing, f"keys in {path.name} are missing: {json.dumps(missing, indent=1)}"
        if UPDATE_GOLDEN:
            blocks = ["\n  ".join([label, *sorted(keys)]) for label, keys in sorted(self.key_paths.items())]
            path.write_text("\n\n".join(blocks) + "\n")
