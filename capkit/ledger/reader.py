"""Read the files in ledger/, and check the name, size, encoding and signature of each."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
lazy from concurrent.futures import ThreadPoolExecutor

from capkit.cache import get_or_compute_many
from capkit.errors import Finding
from capkit.git.tree import FILE, Tree
from capkit.ledger.entry import MAX_ENTRY_BYTES, Entry, compute_entry_id, decode_entry

ENTRY_DIRECTORY = "ledger"
MAX_ENTRIES = 1_000_000
MAX_LEDGER_BYTES = 2 * 1024**3

# Signature verification takes two thirds of the time to read an entry, and releases the GIL.
_MAX_THREADS = 3
_BATCH_SIZE = 200
_ENTRY_PATH = re.compile(rf"{ENTRY_DIRECTORY}/([0-9a-f]{{64}})\.commit")


def get_entry_path(entry_id: str) -> str:
    return f"{ENTRY_DIRECTORY}/{entry_id}.commit"


def parse_entry_id(path: str) -> str | None:
    match = _ENTRY_PATH.fullmatch(path)
    return match[1] if match else None


def format_restore_fix(path: str) -> str:
    return f"restore it: `git restore {path}`, or if the change is committed, from a commit in `git log -- {path}`"


def read_entries(tree: Tree) -> tuple[dict[str, Entry], list[Finding]]:
    """Return the well-formed entries of `tree` by id, and a finding for every other file in ledger/."""
    files = tree.list_files_under(ENTRY_DIRECTORY)
    if len(files) > MAX_ENTRIES:
        return {}, [_report_ledger_limit(f"{MAX_ENTRIES:,} files")]
    names = {path: name for path, blob in files.items() if blob.mode == FILE and (name := parse_entry_id(path))}
    findings = [_report_stray_file(path) for path in files if path not in names]
    blobs = {path: files[path].id for path in names}
    decoded = get_or_compute_many(
        tree.repo, "entries", Entry, blobs, lambda paths: _decode_files(tree, paths, findings)
    )
    findings += [_report_altered_entry(path) for path, entry in decoded.items() if entry.id != names[path]]
    entries = {entry.id: entry for path, entry in decoded.items() if entry.id == names[path]}
    # Cached entries count towards the limit too.
    if exceeds_ledger_limit(findings) or sum(entry.size for entry in decoded.values()) > MAX_LEDGER_BYTES:
        return {}, [_report_byte_limit()]
    return entries, sorted(findings, key=lambda finding: finding.path)


def exceeds_ledger_limit(findings: Iterable[Finding]) -> bool:
    """Return whether `findings` report an oversized ledger. Loading a second revision could then exhaust memory."""
    return any(finding.rule == "ledger-too-large" for finding in findings)


def _decode_files(tree: Tree, paths: list[str], findings: list[Finding]) -> dict[str, Entry]:
    """Return the valid entries among `paths`, and append a finding to `findings` for each other file."""
    sizes = tree.get_sizes(paths)
    readable = [path for path, size in sizes.items() if size <= MAX_ENTRY_BYTES]
    if sum(sizes[path] for path in readable) > MAX_LEDGER_BYTES:
        findings.append(_report_byte_limit())
        return {}
    results = _decode_in_parallel(paths, tree.read_many(readable))
    findings += [result for result in results.values() if isinstance(result, Finding)]
    return {path: result for path, result in results.items() if isinstance(result, Entry)}


def _decode_in_parallel(paths: list[str], contents: Mapping[str, bytes]) -> dict[str, Entry | Finding]:
    def decode_batch(batch: list[str]) -> dict[str, Entry | Finding]:
        return {path: _decode_file(path, contents.get(path)) for path in batch}

    if len(paths) > _BATCH_SIZE:
        # Decode one entry first, so that libraries are loaded before the threads' heaps reach a memory limit.
        results = decode_batch(paths[:1])
        batches = (paths[start : start + _BATCH_SIZE] for start in range(1, len(paths), _BATCH_SIZE))
        # The pool raises RuntimeError after the main thread has exited.
        with (
            contextlib.suppress(RuntimeError),
            ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_THREADS)) as pool,
        ):
            return results | {**batch for batch in pool.map(decode_batch, batches)}
    return decode_batch(paths)


def _decode_file(path: str, data: bytes | None) -> Entry | Finding:
    fix = "remove the file; only capkit writes entries"
    if data is None:
        return Finding(path, 1, "bad-entry", f"an entry cannot be larger than {MAX_ENTRY_BYTES >> 20} MiB", fix)
    try:
        return decode_entry(data)
    except ValueError as error:
        if compute_entry_id(data) == parse_entry_id(path):
            return Finding(path, 1, "bad-entry", f"this is not a valid entry: {error}", fix)
        if compute_entry_id(data.replace(b"\r\n", b"\n")) == parse_entry_id(path):
            fix = f"convert it to LF, and keep `{ENTRY_DIRECTORY}/** -text` in .gitattributes"
            return Finding(path, 1, "entry-altered", "this entry's line endings were changed to CRLF", fix)
        return _report_altered_entry(path)


def _report_altered_entry(path: str) -> Finding:
    problem = "this entry was changed after it was signed: its content no longer matches its name"
    return Finding(path, 1, "entry-altered", problem, format_restore_fix(path))


def _report_stray_file(path: str) -> Finding:
    if parse_entry_id(path):
        fix = "make it a regular file again, with no execute permission"
        return Finding(path, 1, "stray-file", "an entry cannot be a symlink or an executable", fix)
    return Finding(path, 1, "stray-file", f"only entries belong in {ENTRY_DIRECTORY}/", "move or remove the file")


def _report_byte_limit() -> Finding:
    return _report_ledger_limit(f"{MAX_LEDGER_BYTES >> 30} GiB")


def _report_ledger_limit(limit: str) -> Finding:
    return Finding(
        ENTRY_DIRECTORY, 1, "ledger-too-large", f"the ledger contains more than {limit}", "remove what is not an entry"
    )
