import random

import pytest

from capkit.git.tree import derive_head_tree, read_head_tree, read_staged_tree

NAMES = ("a", "b c", "d/e", "d/f", "d", "é\n:1")


def stage_random_entry(project, generator):
    name, blob = generator.choice(NAMES), project.repo.run("hash-object", "-w", "--stdin", stdin=generator.randbytes(1))
    mode = generator.choice(("100644", "100755", "120000", "160000", "0"))
    # Stages other than 0 are a conflict.
    stages = (0,) if mode == "0" else generator.choice(((0,), (0,), (1, 2, 3), (1, 3)))
    lines = [f"0 {'0' * 40}\t{name}\0", *(f"{mode} {blob.decode().strip()} {stage}\t{name}\0" for stage in stages)]
    project.repo.run("update-index", "-z", "--index-info", stdin="".join(lines).encode())


@pytest.mark.parametrize("seed", range(3))
def test_derive_head_tree_random_index_equals_read_head_tree(git_repository, seed):
    generator, repo = random.Random(seed), git_repository.repo
    git_repository.run_git("config", "diff.ignoreSubmodules", "all")
    git_repository.write("intent", "text")
    for _ in range(25):
        stage_random_entry(git_repository, generator)
        if generator.random() < 0.2:
            git_repository.run_git("add", "--intent-to-add", "intent")
        assert derive_head_tree(read_staged_tree(repo)).files == read_head_tree(repo).files
        if not git_repository.run_git("ls-files", "--unmerged"):
            git_repository.run_git("commit", "--allow-empty", "-qm", "More")
