import errno
import random
import subprocess
import sys
from typing import Any

import pytest
from msgspec import structs

from capkit import cache
from capkit.checks.snapshot import check_work_in_progress
from capkit.git.objects import store_blobs
from capkit.instructions.lint import check_generated_files
from capkit.ledger import chain
from capkit.ledger.entry import Entry, compute_entry_id, decode_entry
from capkit.ledger.reader import get_entry_path
from capkit.replay import stopping
from capkit.replay.boundaries import SequentialTestDesign
from capkit.routing.eligibility import RouteRequest
from capkit.routing.router import Router
from tests.support.ledgers import record_admission, record_note


def clear_memory_caches():
    for cached_function in (cache._open_namespace, chain._read_ledger_files, stopping.get_thresholds):
        cached_function.cache_clear()


def list_segments(repo, namespace="squares"):
    return sorted((repo.state_directory / "cache" / namespace).iterdir())


def list_cache_misses(repo, numbers, padding=0):
    """Square `numbers` as a new process would, check the results, and return the numbers that were not cached."""
    misses = []

    def compute_squares(names):
        misses.extend(map(int, names))
        return {name: f"{int(name) ** 2:{padding}}" for name in names}

    clear_memory_caches()
    results = cache.get_or_compute_many(
        repo, "squares", str, {str(number): str(number) for number in numbers}, compute_squares
    )
    assert list(map(int, results.values())) == [number**2 for number in numbers]
    return misses


def test_cache_computes_only_missing_keys(git_repository):
    assert list_cache_misses(git_repository.repo, [1, 2]) == [1, 2]
    assert list_cache_misses(git_repository.repo, [3, 2, 1]) == [3]
    assert list_cache_misses(git_repository.repo, [1, 2, 3]) == []


def test_cache_corrupt_or_truncated_segment_is_ignored(git_repository):
    repo = git_repository.repo
    list_cache_misses(repo, [11, 12])
    [file] = list_segments(repo)
    original = file.read_bytes()
    for index in range(len(original)):
        for damaged in (original[:index], original[:index] + bytes([original[index] ^ 1]) + original[index + 1 :]):
            file.write_bytes(damaged)
            assert list_cache_misses(repo, [11, 12]) == [11, 12]
    assert list_cache_misses(repo, [11, 12]) == []


@pytest.mark.parametrize("value", [10**30, "half \ud83d"], ids=["huge number", "lone surrogate"])
def test_cache_unencodable_result_is_returned(git_repository, value):
    for _ in range(2):
        clear_memory_caches()
        assert cache.get_or_compute(git_repository.repo, "odd", list, "key", lambda: [value]) == [value]


def test_cache_code_change_discards_segments(git_repository, monkeypatch):
    list_cache_misses(git_repository.repo, [1, 2])
    monkeypatch.setattr(cache, "_get_code_version", lambda: "other")
    assert list_cache_misses(git_repository.repo, [1]) == [1]
    assert len(list_segments(git_repository.repo)) == 1


def test_cache_directory_is_file_recomputes(git_repository):
    git_repository.write(".git/capkit/cache", "not a directory")
    assert list_cache_misses(git_repository.repo, [1]) == list_cache_misses(git_repository.repo, [1]) == [1]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_cache_write_error_recomputes(git_repository, monkeypatch, code):
    def raise_os_error(*_):
        raise OSError(code, "refused")

    list_cache_misses(git_repository.repo, [1])
    monkeypatch.setattr(cache, "write_atomically", raise_os_error)
    assert list_cache_misses(git_repository.repo, [1, 2]) == list_cache_misses(git_repository.repo, [1, 2]) == [2]


@pytest.mark.parametrize("padding", [0, cache.MIN_COMPACTION_BYTES // 4])
def test_cache_repeated_edits_keep_size_bounded(git_repository, padding):
    repo = git_repository.repo
    for edit in range(3, 60):
        list_cache_misses(repo, [1, 2, edit], padding)
        assert len(list_segments(repo)) <= cache.MAX_SEGMENT_FILES
        assert sum(file.stat().st_size for file in list_segments(repo)) < 7 * padding + 1000
    assert list_cache_misses(repo, [1, 2, 59], padding) == []


def test_cache_concurrent_writers_return_correct_results(git_repository):
    writer = """
import sys
from capkit import cache
from capkit.git.repository import Repository
repo = Repository.discover()
for step in range(100):
    cache._open_namespace.cache_clear()
    keys = {name: name for name in ("7", str(step), sys.argv[1] + str(step))}
    compute = lambda names: {name: str(int(name) ** 2) for name in names}
    assert cache.get_or_compute_many(repo, "squares", str, keys, compute) == compute(keys)
"""
    writers = [
        subprocess.Popen([sys.executable, "-c", writer, str(number)], cwd=git_repository.root) for number in (1, 2, 3)
    ]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    list_cache_misses(git_repository.repo, range(100))


def test_get_thresholds_second_process_uses_cache(git_repository, monkeypatch):
    design = SequentialTestDesign(margin=0.4, budget=12)
    clear_memory_caches()
    first = stopping.get_thresholds(design, git_repository.repo)
    clear_memory_caches()
    monkeypatch.delattr(stopping, "calibrate_thresholds")
    assert stopping.get_thresholds(design, git_repository.repo) == first


def test_verify_gate_and_audit_ignore_cached_signatures(project):
    project.run_git("switch", "-qc", "topic")
    real = project.root / record_note(project, commit=False).path
    genuine = real.read_bytes()
    forged = genuine.replace(b"\nNote ", b"\nFake ")
    real.unlink()
    path = get_entry_path(compute_entry_id(forged))
    project.write(path, forged)
    project.commit()
    blob = store_blobs(project.repo, {path: forged})[path]
    cached_entry = structs.replace(decode_entry(genuine), id=compute_entry_id(forged))
    cache.get_or_compute(project.repo, "entries", Entry, blob.id, lambda: cached_entry)
    clear_memory_caches()

    assert not project.snapshot().ledger.findings
    assert "bad-entry" in project.run_capkit("verify", "--json", status=1).rules
    assert "bad-entry" in project.run_capkit("gate", "--base", "main", "--json", status=1).rules
    assert "bad-entry" in project.run_capkit("audit", "--offline", "--json", status=1).rules


def test_configure_signs_file_not_cached_config(git_repository):
    for target, command in (("agents-md", "init --no-hooks"), ("cursor", "configure --reason Cursor")):
        git_repository.write("capkit.yaml", f"format: 1\nagents: [local]\ntargets: [{target}]\n")
        key = git_repository.snapshot().tree.files["capkit.yaml"].id
        cache.get_or_compute(git_repository.repo, "config", dict[str, Any], key, lambda: {"policy": {"receipts": 1}})
        clear_memory_caches()
        git_repository.run_capkit(*command.split(), status=0)
        genuine = git_repository.snapshot().without_cache()
        assert genuine.summary.config_digest == genuine.config.digest


_CONTRACTS = (
    "",
    "load: on-demand\n",
    "load: on-demand\ntriggers: [deploy the app]\n",
    "load: paths\npreconditions: {paths: ['src/**']}\n",
    "margin: 0.2\n",
    "inputs: {schema: {maximum: 99999999999999999999999}}\n",
    "unknown: key\n",
)
_TEXTS = ("Deploy with care.", "Déployez.\r\nSee @notes.md", "Run the tests.")
_FILES = ("AGENTS.md", "notes.md", "src/AGENTS.md", ".agents/skills/a/SKILL.md", "capabilities/a/notes.md")


def apply_random_change(project, generator):
    name, file = generator.choice("ab"), project.root / generator.choice(_FILES)
    step = generator.randrange(10)
    if step < 2:
        project.write_rule(name, generator.choice(_TEXTS), "care", contract=generator.choice(_CONTRACTS))
    elif step == 2:
        guard = f"prompt: How?\ntimeout: {generator.choice([30, 30.0, 2.5])}\nexpect: [{{max_tokens: 9}}]\n"
        project.write(f"capabilities/{name}/guards/other.yaml", guard)
    elif step == 3:
        project.write(file, (file.read_bytes() if file.exists() else b"") + generator.choice(_TEXTS).encode())
    elif step == 4:
        file.unlink(missing_ok=True)
    elif step == 5:
        agents = project.root / "AGENTS.md"
        project.write(agents, agents.read_bytes().replace(b".\n", b"!\n") if agents.exists() else b"")
    elif step == 6:
        project.run_capkit("build", "--force")
    elif step == 7:
        project.run_capkit("quarantine", name, "--reason", "In doubt")
    elif step == 8:
        stray = project.root / "ledger" / "notes.txt"
        stray.unlink() if stray.exists() else project.write(stray, "")
    else:
        project.commit()


def render_query_results(snapshot):
    results = [
        snapshot.config,
        snapshot.library,
        snapshot.ledger.recorded,
        snapshot.summary,
        check_work_in_progress(snapshot),
    ]
    if not snapshot.library.unreadable and not snapshot.summary.findings:
        results += [
            check_generated_files(snapshot, strict=True),
            Router.from_snapshot(snapshot).explain(RouteRequest("deploy the app")),
        ]
    return repr(results)


@pytest.mark.parametrize("seed", range(3))
def test_cache_random_changes_match_uncached_results(project, seed):
    generator = random.Random(seed)
    for name in "ab":
        record_admission(project, name)
    for _ in range(25):
        clear_memory_caches()
        expected = render_query_results(project.snapshot().without_cache())
        # The first time fills the cache, and the second reads it back.
        for _ in range(2):
            clear_memory_caches()
            assert render_query_results(project.snapshot()) == expected
        apply_random_change(project, generator)
    assert {"capabilities", "entries", "index", "settled-files", "summary"} <= {
        namespace.name for namespace in list_segments(project.repo, "")
    }
