import subprocess
import sys

import pytest

from capkit.git.objects import store_blobs
from capkit.git.tree import Tree
from capkit.ledger.entry import EMPTY_TREE, compute_entry_id, encode_signed_commit
from capkit.ledger.reader import get_entry_path, read_entries
from tests.support.ledgers import SampleSigner

BACKGROUND_READER_SCRIPT = """
import threading
from pathlib import Path
from capkit.git.repository import Repository
from capkit.git.tree import read_head_tree
from capkit.ledger.reader import read_entries

def read():
    threading.main_thread().join()
    print(len(read_entries(read_head_tree(Repository.discover(Path())))[0]))

threading.Thread(target=read).start()
"""


def store_and_read_entries(project, encoded_entries):
    files = store_blobs(project.repo, {get_entry_path(compute_entry_id(data)): data for data in encoded_entries})
    return read_entries(Tree(project.repo, files))


def test_read_entries_multiple_batches_verifies_every_signature(git_repository):
    signer = SampleSigner("maintainer")
    encoded_entries = [signer.write() for _ in range(450)]
    forged = {0, 199, 200, 399, 400, 449}
    encoded_entries = [
        data.replace(b"A decision", b"A forgery") if n in forged else data for n, data in enumerate(encoded_entries)
    ]
    ids = list(map(compute_entry_id, encoded_entries))
    entries, findings = store_and_read_entries(git_repository, encoded_entries)
    assert list(entries) == [name for index, name in enumerate(ids) if index not in forged]
    assert {(finding.path, finding.rule) for finding in findings} == {
        (get_entry_path(ids[n]), "bad-entry") for n in forged
    }


@pytest.mark.parametrize("other_count", [0, 250])
def test_read_entries_depth_limit_is_independent_of_entry_count(git_repository, other_count):
    signer, identity = SampleSigner("maintainer"), "Someone <someone@example.com> 1 +0000"

    def make_nested_entry(levels, opening="[", closing="]"):
        body = f'{{"format": 2, "operation": "x", "a": {opening * (levels - 1)}"[[["{closing * (levels - 1)}}}'
        return encode_signed_commit(EMPTY_TREE, [], identity, identity, f"Deep\n\n{body}\n", signer.sign)

    valid = [
        *(signer.write() for _ in range(other_count)),
        make_nested_entry(100),
        make_nested_entry(100, '{"a":', "}"),
    ]
    too_deep = [
        make_nested_entry(101),
        make_nested_entry(101, '{"a":', "}"),
        *map(make_nested_entry, range(900, 1000, 10)),
        make_nested_entry(100_000),
    ]
    entries, findings = store_and_read_entries(git_repository, valid + too_deep)
    assert list(entries) == list(map(compute_entry_id, valid))
    assert ["deeper than 100 levels" in finding.problem for finding in findings] == [True] * len(too_deep)


def test_read_entries_after_main_thread_exit_succeeds(git_repository):
    signer = SampleSigner("maintainer")
    for data in [signer.write() for _ in range(250)]:
        git_repository.write(get_entry_path(compute_entry_id(data)), data)
    git_repository.commit()
    result = subprocess.run(
        [sys.executable, "-c", BACKGROUND_READER_SCRIPT], cwd=git_repository.root, capture_output=True, text=True
    )
    assert result.stdout == "250\n", result.stderr
