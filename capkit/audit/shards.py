"""Run one phase of an audit on a share of its tasks (`audit --shard`), and combine the outputs (`audit --combine`).

CI publishes shard files, so they contain pass counts but not the agent's answers. Nothing is run until the files of the
earlier rounds are complete and consistent.
"""

import codecs
import heapq
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_DOWN, Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from capkit.audit.apply import fingerprint_library
from capkit.audit.auditor import Confirmation, Selection, group_by_capability
from capkit.audit.budget import estimate_confirmation_runs, estimate_measurement_runs, save_checkpoint
from capkit.audit.measurement import Measurement
from capkit.audit.queries import ReplayAbortedError, group_by_task, report_aborted_results
from capkit.audit.report import AuditReport
from capkit.audit.session import AuditSession, describe_environment, has_same_models, hash_tracked_files
from capkit.errors import Finding, InputError, UndecidedError, raise_if_blocking
from capkit.redaction import redact
from capkit.replay.comparison import Comparison, SpendingCaps, Verdict
from capkit.replay.runner import Replayer
from capkit.state.snapshot import Snapshot
from capkit.state.staleness import SECONDS_PER_DAY
from capkit.storage import hash_bytes, hash_json

SHARD_FORMAT = 3
# Each round runs one phase: measure effects, select removals, confirm removals.
TEST_ROUND, REMOVAL_ROUND, CONFIRMATION_ROUND = 1, 2, 3
MAX_SHARDS = 256
_MAX_FILE_BYTES = 256 * 1024 * 1024
_COST_PRECISION = Decimal("0.000001")
_MISMATCH_FIX = "run every shard and --combine on one commit, with the same capkit, agent and number of shards"

_ShardNumber = Annotated[int, Meta(ge=1, le=MAX_SHARDS)]

type _ShardFiles = Sequence[tuple[str, Shard]]


class Shard(Struct, frozen=True, omit_defaults=True):
    index: _ShardNumber
    count: _ShardNumber
    # See `_describe_basis`.
    basis: dict[str, str]
    # Unix time.
    started: float
    round: Annotated[int, Meta(ge=TEST_ROUND, le=CONFIRMATION_ROUND)] = TEST_ROUND
    # The digest of the earlier rounds' shards.
    follows: str = ""
    # The model names that each agent reported.
    models: dict[str, list[str | None]] = field(default_factory=dict)
    # The reasons that the shard was aborted. Empty if it finished.
    stopped: list[str] = field(default_factory=list)
    # The output of the round's phase.
    measurements: list[Measurement] = field(default_factory=list)
    selection: Selection | None = None
    confirmations: list[Confirmation] = field(default_factory=list)
    # The runs of the command that wrote the shard, and the amount that they count toward `policy.max_cost`.
    runs: Annotated[int, Meta(ge=0, le=2**31)] = 0
    cost: Decimal = Decimal()

    @property
    def name(self) -> str:
        return format_shard_name(self.index, self.count, self.round)


class _Envelope(Struct):
    format: int
    # A checksum that detects corruption. It does not authenticate the writer.
    digest: str
    shard: msgspec.Raw


def format_shard_name(index: int, count: int, round_number: int) -> str:
    return f"{index}/{count}" + ("" if round_number == TEST_ROUND else f" of round {round_number}")


def hash_shards(shards: Sequence[Shard]) -> str:
    return hash_bytes(msgspec.json.encode(shards))


def encode_shard(shard: Shard) -> bytes:
    body = msgspec.json.encode(shard)
    return msgspec.json.encode(_Envelope(SHARD_FORMAT, hash_bytes(body), msgspec.Raw(body))) + b"\n"


def read_shard(file: Path) -> Shard:
    fix = "run that shard again, and pass the file that its --output wrote"
    try:
        return _decode_shard(file)
    except OSError as error:
        raise UndecidedError(
            "shard-missing", f"cannot read this shard: {error.strerror}", fix, path=str(file)
        ) from error
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UndecidedError("shard-damaged", f"this shard file is corrupt: {error}", fix, path=str(file)) from error


def _decode_shard(file: Path) -> Shard:
    if file.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {_MAX_FILE_BYTES >> 20} MiB")
    envelope = msgspec.json.decode(file.read_bytes().removeprefix(codecs.BOM_UTF8), type=_Envelope)
    if envelope.format != SHARD_FORMAT:
        raise UndecidedError(
            "shard-mismatch",
            f"this shard has format {envelope.format}, not {SHARD_FORMAT}",
            "run every shard with the same capkit version",
            path=str(file),
        )
    shard = msgspec.json.decode(envelope.shard, type=Shard)
    if hash_bytes(msgspec.json.encode(shard)) != envelope.digest or shard.index > shard.count:
        raise ValueError("it was changed after it was written")
    return shard


def _describe_basis(snapshot: Snapshot, replayer: Replayer) -> dict[str, str]:
    """Return the versions and digests that must be equal in all shards of one audit."""
    return describe_environment(snapshot, replayer) | {
        "commit": snapshot.repo.find_commit("HEAD") or "",
        "library": hash_json(fingerprint_library(snapshot)),
        "tracked files": hash_tracked_files(snapshot),
    }


def _read_rounds(files: Sequence[Path], basis: Mapping[str, str]) -> list[Shard]:
    """Read and validate the shard `files`, and return the shards sorted by round and index."""
    shard_files = sorted(
        ((str(file), read_shard(file)) for file in files), key=lambda pair: (pair[1].round, pair[1].index)
    )
    rounds = [
        [pair for pair in shard_files if pair[1].round == number]
        for number in range(TEST_ROUND, shard_files[-1][1].round + 1)
    ]
    raise_if_blocking(
        finding for number, group in enumerate(rounds, TEST_ROUND) for finding in _validate_round(number, group, basis)
    )
    raise_if_blocking(_validate_round_order(rounds))
    return [shard for _, shard in shard_files]


def report_missing_round(number: int) -> Finding:
    fix = "give the files of every round" if number == TEST_ROUND else "run it with `capkit audit --shard I/N --after`"
    return Finding("", 1, "shard-missing", f"no file is given for round {number}", fix, "undecided")


def _validate_round(number: int, shard_files: _ShardFiles, basis: Mapping[str, str]) -> Iterator[Finding]:
    if not shard_files:
        yield report_missing_round(number)
        return
    count, seen = shard_files[0][1].count, set()
    for path, shard in shard_files:
        if mismatched_parts := [part for part in basis if shard.basis.get(part) != basis[part]]:
            problem = f"shard {shard.name} differs from this checkout in its {' and '.join(mismatched_parts)}"
            yield Finding(path, 1, "shard-mismatch", problem, _MISMATCH_FIX, "undecided")
        if shard.count != count:
            problem = f"this is shard {shard.name}, and {shard_files[0][0]} is one of {count}"
            yield Finding(path, 1, "shard-mismatch", problem, _MISMATCH_FIX, "undecided")
        elif shard.name in seen:
            yield Finding(path, 1, "shard-twice", f"shard {shard.name} is given twice", "give each once", "undecided")
        if shard.stopped:
            problem = f"shard {shard.name} did not finish: {shard.stopped[0]}"
            yield Finding(path, 1, "shard-unfinished", problem, "run that shard again", "undecided")
        seen.add(shard.name)
    if missing := [index for index in range(1, count + 1) if format_shard_name(index, count, number) not in seen]:
        after = "" if number == TEST_ROUND else " --after EARLIER_FILES"
        fix = f"run `capkit audit --shard {missing[0]}/{count} --output FILE{after}`, and give that file too"
        names = ", ".join(format_shard_name(index, count, number) for index in missing)
        yield Finding("", 1, "shard-missing", f"no file is given for shard {names}", fix, "undecided")


def _validate_round_order(rounds: Sequence[_ShardFiles]) -> Iterator[Finding]:
    for round_index in range(1, len(rounds)):
        earlier = hash_shards([shard for group in rounds[:round_index] for _, shard in group])
        for path, shard in rounds[round_index]:
            if shard.follows != earlier:
                problem = f"shard {shard.name} followed other files of the earlier rounds than these"
                yield Finding(path, 1, "shard-mismatch", problem, "run it again after these", "undecided")


def partition_by_weight[Key: tuple[str, ...]](weights: Mapping[Key, float], shard_count: int) -> list[list[Key]]:
    """Split the keys of `weights` into `shard_count` lists of near-equal total weight, the same on every machine."""
    partitions: list[list[Key]] = [[] for _ in range(shard_count)]
    loads = [(0.0, index) for index in range(shard_count)]
    for key in sorted(weights, key=lambda key: (-weights[key], key)):
        load, index = loads[0]
        partitions[index].append(key)
        heapq.heapreplace(loads, (load + weights[key], index))
    return partitions


def _assign_tasks(shard: Shard, comparisons: Sequence[Comparison]) -> tuple[list[Comparison], Fraction]:
    """Return the `comparisons` on the tasks of `shard`, and their estimated fraction of the round's runs."""
    estimate_runs = estimate_measurement_runs if shard.round == TEST_ROUND else estimate_confirmation_runs
    groups = group_by_task(comparisons)
    weights = {task: round(estimate_runs(len(group))) for task, group in groups.items()}
    tasks = partition_by_weight(weights, shard.count)[shard.index - 1]
    fraction = Fraction(sum(weights[task] for task in tasks), sum(weights.values()) or 1)
    return [*groups[task] for task in tasks], fraction


def _allocate_budget(replayer: Replayer, earlier: Sequence[Shard], fraction: Fraction = Fraction(1)) -> None:
    """Limit this command to `fraction` of what the `earlier` shards left, since the caps apply to the whole audit."""
    policy = replayer.config.policy
    runs = int(max(policy.max_runs - sum(shard.runs for shard in earlier), 0) * fraction)
    remaining_cost = max(policy.max_cost - sum(shard.cost for shard in earlier), Decimal())
    cost = (remaining_cost * fraction.numerator / fraction.denominator).quantize(_COST_PRECISION, ROUND_DOWN)
    advice = "; a rerun of the earlier rounds spends little, and so leaves it more" if earlier else ""
    note = f" (this command's part of the whole audit's{advice})"
    replayer.budget.caps = SpendingCaps(runs, Decimal(f"{cost.normalize():f}"), note)


@dataclass(frozen=True, slots=True)
class ShardRun:
    shard: Shard
    # Round 1 only, by capability id, for this shard's tasks. None if not reached.
    verdicts: dict[str, Verdict | None]
    findings: list[Finding]


def run_shard(snapshot: Snapshot, replayer: Replayer, index: int, count: int, after: Sequence[Path] = ()) -> ShardRun:
    """Run shard `index` of `count` in the round that follows the shard files in `after`."""
    session = AuditSession(snapshot, (), replayer)
    session.discard_progress()
    shard = Shard(index, count, _describe_basis(snapshot, replayer), time.time())
    earlier = _read_rounds(after, shard.basis) if after else []
    if earlier:
        shard = replace(shard, round=earlier[-1].round + 1, follows=hash_shards(earlier))
    if shard.round > CONFIRMATION_ROUND:
        raise InputError("no-round", "these files hold the last round", "give them to `capkit audit --combine`")
    if shard.round == REMOVAL_ROUND and count != 1:
        raise InputError("no-round", "round 2 tries the removals, and that takes one machine", "write --shard 1/1")
    selection = _get_selection(earlier)
    planned = session.create_auditor().plan_confirmations(selection) if selection else session.comparisons
    comparisons, fraction = _assign_tasks(shard, planned)
    _allocate_budget(replayer, earlier, fraction)
    if comparisons and session.run_controls(comparisons):
        try:
            shard = _run_phase(session, shard, comparisons, earlier)
        except ReplayAbortedError as error:
            session.aborted += error.results
        save_checkpoint(snapshot.repo, session.checkpoint)
    findings, budget = list(report_aborted_results(session.aborted)), replayer.budget
    stopped = [redact(finding.problem).encode(errors="replace").decode() for finding in findings]
    shard = replace(
        shard, models=session.models, stopped=stopped, runs=budget.runs, cost=budget.cost + budget.assumed_cost
    )
    advice = session.create_auditor().derive_advice(group_by_capability(shard.measurements))
    names = [item.subject.id for item in comparisons] if shard.round == TEST_ROUND else []
    return ShardRun(shard, {name: advice[name].verdict if name in advice else None for name in names}, findings)


def _run_phase(
    session: AuditSession, shard: Shard, comparisons: Sequence[Comparison], earlier: Sequence[Shard]
) -> Shard:
    """Return `shard` with the output of its round's phase on `comparisons`."""
    auditor = session.create_auditor()
    if shard.round == REMOVAL_ROUND:
        return replace(shard, selection=auditor.select_removals(_list_measurements(earlier)))
    if shard.round == CONFIRMATION_ROUND:
        return replace(shard, confirmations=auditor.confirm_removals(comparisons))
    outcome = auditor.measure_effects(comparisons)
    session.aborted += outcome.aborted
    measurements = [replace(item, guard_defect=redact(item.guard_defect)) for item in outcome.measurements]
    return replace(shard, measurements=measurements)


def _list_measurements(shards: Sequence[Shard]) -> list[Measurement]:
    return [*shard.measurements for shard in shards]


def _get_selection(shards: Sequence[Shard]) -> Selection | None:
    return next((shard.selection for shard in shards if shard.selection), None)


def combine_shards(snapshot: Snapshot, replayer: Replayer, files: Sequence[Path]) -> AuditReport:
    """Finish the audit in `files`, which must contain round 1 or all three rounds.

    If their results have expired or came from another model, run all phases again.
    """
    session = AuditSession(snapshot, (), replayer)
    shards = _read_rounds(files, _describe_basis(snapshot, replayer))
    if shards[-1].round == REMOVAL_ROUND:
        raise_if_blocking([report_missing_round(CONFIRMATION_ROUND)])
    _allocate_budget(replayer, shards)
    session.discard_progress()
    if session.run_controls(session.comparisons):
        oldest = time.time() - snapshot.config.policy.evidence_days * SECONDS_PER_DAY
        if all(shard.started >= oldest and has_same_models(shard.models, session.models) for shard in shards):
            selection, confirmations = _get_selection(shards), [*shard.confirmations for shard in shards]
            session.settle_batch(
                session.create_auditor(), _list_measurements(shards), selection, confirmations if selection else None
            )
        session.audit_batches()
    return session.build_report()
