"""Store the latest verdict on each version of a capability, for the report. No decision reads these records."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from capkit.git.repository import Repository
from capkit.replay.comparison import ComparisonResult, Verdict, combine_verdicts, serialize_result
from capkit.storage import CorruptRecordError, decode_record, hash_json, write_atomically
lazy from capkit.ledger.bodies import ResultRecord


class LatestVerdict(TypedDict):
    # The Unix time at which these results were first seen.
    time: float
    verdict: Verdict
    results: list[ResultRecord]
    # The answers of the with arm and the without arm, by `get_sample_key`.
    samples: dict[str, list[str]]


def get_sample_key(result: ResultRecord) -> str:
    return f"{result['guard']} {result['agent']} {result['verdict']}"


def save_comparison_verdicts(repo: Repository, results: Iterable[ComparisonResult]) -> None:
    """Store the verdict of each subject that `results` compare with its absence."""
    results_by_subject = defaultdict(list)
    for result in results:
        if not result.comparison.previous and result.failure_kind != "cap":
            results_by_subject[result.comparison.subject].append(result)
    for subject, subject_results in results_by_subject.items():
        guard_results = [result for result in subject_results if result.comparison.guard.capability == subject.id]
        if any(result.comparison.question == "gain" for result in guard_results):
            records = list(map(serialize_result, guard_results))
            samples = {
                get_sample_key(record): [result.with_arm.sample, result.without_arm.sample]
                for record, result in zip(records, guard_results, strict=True)
            }
            save_verdict(repo, subject.id, subject.digest, combine_verdicts(subject_results), records, samples)


def save_verdict(
    repo: Repository,
    name: str,
    digest: str,
    verdict: Verdict | None,
    results: Sequence[ResultRecord],
    samples: Mapping[str, list[str]] = frozendict(),
) -> None:
    """Store `verdict` for version `digest` of `name`, unless it is invalid or repeats the stored `results`."""
    previous = load_verdict(repo, name, digest)
    if verdict in (None, "invalid") or not results or (previous and previous["results"] == list(results)):
        return
    all_samples = {**(previous["samples"] if previous else {}), **samples}
    record = {"time": time.time(), "verdict": verdict, "results": list(results), "samples": all_samples}
    write_atomically(_get_record_path(repo, name, digest), json.dumps(record).encode())


def load_verdict(repo: Repository, name: str, digest: str) -> LatestVerdict | None:
    try:
        return decode_record(_get_record_path(repo, name, digest).read_bytes(), LatestVerdict)
    except FileNotFoundError, CorruptRecordError:
        return None


def _get_record_path(repo: Repository, name: str, digest: str) -> Path:
    return repo.state_directory / "verdicts" / f"{hash_json([name, digest])}.json"
