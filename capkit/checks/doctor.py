"""The checks of `capkit doctor`: whether this machine and the configured agents can produce valid verdicts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from capkit.agents.registry import get_build_target, list_system_files
from capkit.agents.sandbox import (
    INSTALL_HINT,
    OPT_IN_SETTING,
    READ_SETTING,
    WRITE_SETTING,
    find_sandbox_problem,
    load_sandbox,
)
from capkit.errors import Finding
from capkit.ledger.signer import find_signer
from capkit.library.capability import Capability, Check, Guard
from capkit.replay.comparison import Comparison, ComparisonResult, ReplaySettings
from capkit.replay.guard_lint import find_invalid_checks
from capkit.replay.runner import ProgressCallback, Replayer
from capkit.state.snapshot import Snapshot

DiagnosisStatus = Literal["ok", "note", "error", "undecided", "skipped"]

_PROBE_GUARD = Guard(
    "capkit-doctor", "port", "", "doctor", "Which port does the staging server listen on?", (Check("contains", "8443"),)
)
_PROBE = Capability(
    "capkit-doctor",
    "doctor",
    {"goal": "Check the harness"},
    "The staging server listens on port 8443.\n",
    (_PROBE_GUARD,),
)
# The name, failure kinds and success message of each stage of a replay, in execution order.
_STAGES = (
    ("reachable", ("outage", "error"), "it answers"),
    ("delivered", ("undelivered",), "the with arm repeats a canary from its instructions"),
    ("separated", ("leak",), "the without arm does not know that canary"),
)


@dataclass(frozen=True, slots=True)
class Diagnosis:
    check: str
    status: DiagnosisStatus
    detail: str
    fix: str = ""
    agent: str | None = None


def convert_diagnoses(diagnoses: Sequence[Diagnosis]) -> list[Finding]:
    return [
        Finding("", 1, diagnosis.check, diagnosis.detail, diagnosis.fix, diagnosis.status)
        for diagnosis in diagnoses
        if diagnosis.status != "ok" and diagnosis.status != "skipped"
    ]


def diagnose_machine(snapshot: Snapshot, agents: Sequence[str], hook_problem: Finding | None) -> list[Diagnosis]:
    return [
        _diagnose_ledger(snapshot),
        _diagnose_key(snapshot),
        _diagnose_hooks(hook_problem),
        *_diagnose_sandbox(snapshot, agents),
    ]


def diagnose_agents(
    snapshot: Snapshot, agents: Sequence[str], jobs: int | None, progress: ProgressCallback | None
) -> list[Diagnosis]:
    """Run an A/A comparison, with two identical arms, on each of `agents`. Its controls test reachability and
    isolation.
    """
    can_run_programs = not find_sandbox_problem() or load_sandbox(snapshot.repo).is_optional
    agents = [agent for agent in agents if can_run_programs or not get_build_target(agent)]
    comparisons = [Comparison(_PROBE, _PROBE_GUARD, agent, snapshot.built, "noise") for agent in agents]
    replayer = Replayer(snapshot.tree, snapshot.config, ReplaySettings("doctor", jobs, fresh=True), progress)
    stages = [diagnosis for result in replayer.run_comparisons(comparisons) for diagnosis in _diagnose_stages(result)]
    can_run_judge = can_run_programs or not get_build_target(replayer.arm_builder.judge)
    return [*stages, *(_diagnose_judge(snapshot, replayer) if can_run_judge else ())]


def _diagnose_judge(snapshot: Snapshot, replayer: Replayer) -> list[Diagnosis]:
    judge = replayer.arm_builder.judge
    comparisons = [
        Comparison(capability, guard, judge, ())
        for capability in snapshot.library.capabilities.values()
        for guard in capability.guards
        if guard.needs_judge and not find_invalid_checks(guard)
    ]
    if not comparisons:
        return []
    by_cause = {result.cause: result for result in replayer.run_judge_controls(comparisons)}
    return [
        Diagnosis("judge", "undecided", f"{result.comparison.name}: {cause}", result.fix, judge)
        for cause, result in by_cause.items()
    ] or [Diagnosis("judge", "ok", "it grades every rubric's known answers correctly", agent=judge)]


def _diagnose_ledger(snapshot: Snapshot) -> Diagnosis:
    if findings := snapshot.summary.findings:
        return Diagnosis("ledger", "error", findings[0].problem, "`capkit verify` says more")
    return Diagnosis("ledger", "ok", "every entry is signed by a trusted key")


def _diagnose_key(snapshot: Snapshot) -> Diagnosis:
    trusted = snapshot.ledger.keys
    signer = find_signer(snapshot.repo, trusted)
    if signer and (key := trusted.get(signer.public.fingerprint)):
        return Diagnosis("keys", "ok", f"{key.name} can sign here ({', '.join(sorted(key.roles))})")
    detail = "no key that the ledger trusts is on this machine, so you can test and propose, but not admit"
    return Diagnosis("keys", "note", detail, "ask a maintainer to run `capkit keys add` with your public key")


def _diagnose_hooks(problem: Finding | None) -> Diagnosis:
    if problem:
        return Diagnosis("hooks", problem.level, problem.problem, problem.fix)
    return Diagnosis("hooks", "ok", "commits are checked")


def _diagnose_sandbox(snapshot: Snapshot, agents: Sequence[str]) -> Iterator[Diagnosis]:
    sandbox = load_sandbox(snapshot.repo)
    if not (problem := find_sandbox_problem()):
        detail = "a probe could neither read nor write outside the sandbox"
        for setting, paths in ((READ_SETTING, sandbox.readable), (WRITE_SETTING, sandbox.writable)):
            detail += f"; {setting} allows {', '.join(map(str, paths))}" if paths else ""
        yield Diagnosis("sandbox", "ok", detail)
        return
    if sandbox.is_optional:
        yield Diagnosis("sandbox", "note", f"{problem}; {OPT_IN_SETTING} lets programs run anyway", INSTALL_HINT)
    else:
        guards = (guard for capability in snapshot.library.capabilities.values() for guard in capability.guards)
        runs_programs = any(map(get_build_target, (*agents, snapshot.config.judge or agents[0]))) or any(
            check.kind == "run" for guard in guards for check in guard.leaf_checks
        )
        status: DiagnosisStatus = "undecided" if runs_programs else "note"
        yield Diagnosis("sandbox", status, f"{problem}; capkit refuses to run programs", sandbox.refusal_hint)
    for agent in agents:
        if files := list_system_files(agent):
            detail = f"machine-wide files reach both arms of {agent}: {', '.join(map(str, files))}"
            yield Diagnosis("system-files", "note", detail, "a rule that they repeat will show no effect")


def _diagnose_stages(result: ComparisonResult) -> Iterator[Diagnosis]:
    agent, reached = result.comparison.agent, result.failure_kind != "cap" or result.runs > 0
    for check, failure_kinds, success_detail in _STAGES:
        if result.failure_kind in failure_kinds:
            reached = False
            yield Diagnosis(check, "undecided", result.cause, result.fix, agent)
        else:
            yield Diagnosis(check, "ok" if reached else "skipped", success_detail if reached else "", agent=agent)
    yield _diagnose_noise(result)


def _diagnose_noise(result: ComparisonResult) -> Diagnosis:
    agent = result.comparison.agent
    first, second = (f"{arm.passes}/{arm.trials}" for arm in (result.with_arm, result.without_arm))
    if result.verdict == "invalid":
        return Diagnosis("a/a", "skipped", "", agent=agent)
    if result.verdict == "no-effect":
        return Diagnosis("a/a", "ok", f"two identical arms showed no difference ({first} and {second})", agent=agent)
    if result.verdict == "inconclusive":
        return Diagnosis("a/a", "note" if result.runs else "undecided", result.cause, result.fix, agent)
    fix = "run this again; if it repeats, the agent's answers depend on the order of trials"
    return Diagnosis("a/a", "error", f"two identical arms differed ({first} and {second})", fix, agent)
