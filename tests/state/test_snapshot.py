import dataclasses

import pytest

from capkit.git.tree import FILE, Blob, Tree
from tests.support.ledgers import record_admission, record_note


def test_tree_source_mapping_mutated_keeps_files(git_repository):
    files = {"a": Blob(FILE, "1")}
    tree = Tree(git_repository.repo, files)

    files.clear()

    assert list(tree.files) == ["a"]


def test_snapshot_mutation_raises(project):
    snapshot = project.snapshot()

    for mapping in (snapshot.tree.files, snapshot.library.capabilities, snapshot.states):
        with pytest.raises(TypeError):
            mapping["name"] = None
    with pytest.raises(dataclasses.FrozenInstanceError):
        snapshot.library = None


def test_reuse_from_shares_only_unchanged_parts(project):
    record_admission(project, "tests")
    first = project.snapshot()
    project.write_rule("style", "Use tabs.", "tabs")

    second = project.snapshot().reuse_from(first)

    assert second.summary is first.summary
    assert second.states == {"style": "candidate", "tests": "active"}

    record_note(project)
    third = project.snapshot().reuse_from(second)

    assert third.library is second.library
    assert third.summary is not second.summary
