"""Select the comparisons that `capkit test` replays, and derive its exit code from the results."""

from collections import defaultdict
from collections.abc import Sequence

from capkit.agents.registry import get_build_target, validate_agent_spec
from capkit.agents.sandbox import INSTALL_HINT, find_sandbox_problem
from capkit.errors import ExitCode, Finding, raise_if_blocking
from capkit.library.capability import Capability
from capkit.library.graph import sort_topologically
from capkit.replay.comparison import (
    BENEFICIAL_VERDICTS,
    Comparison,
    ComparisonResult,
    combine_verdicts,
    plan_guard_comparisons,
)
from capkit.replay.graders import needs_workspace
from capkit.replay.guard_lint import find_invalid_checks, lint_guards
from capkit.state.snapshot import Snapshot


def select_comparisons(
    snapshot: Snapshot, ids: Sequence[str], agent: str | None
) -> tuple[list[Comparison], list[Finding]]:
    """Return the comparisons for `ids`, or for all capabilities, and notes on skipped capabilities and weak guards."""
    agents = [agent] if agent is not None else snapshot.config.agents
    for spec in agents:
        validate_agent_spec(spec)
    snapshot.require_valid_ledger()
    if not ids:
        raise_if_blocking(snapshot.library.findings, ExitCode.INPUT_ERROR)
    all_capabilities = (item for item in snapshot.library.capabilities.values() if item.reaches_agents)
    requested = snapshot.get_capabilities(ids) if ids else list(all_capabilities)
    if ids:
        raise_if_blocking(finding for capability in requested for finding in _check_testable(capability))
    subjects = [capability for capability in requested if not _check_testable(capability)]
    guards = [guard for subject in subjects for guard in subject.guards]
    raise_if_blocking((finding for guard in guards for finding in find_invalid_checks(guard)), ExitCode.INPUT_ERROR)
    findings = list(dict.fromkeys(item for subject in subjects for item in lint_guards(subject, snapshot.config)))
    raise_if_blocking(findings)
    if unguarded := [capability.id for capability in requested if _check_testable(capability)]:
        problem = f"not tested, because they have no guard: {', '.join(unguarded)}"
        findings.append(Finding("", 1, "no-guard", problem, "add capabilities/ID/guards/NAME.yaml", "note"))
    if (any(map(get_build_target, agents)) or any(map(needs_workspace, guards))) and (risk := find_sandbox_problem()):
        findings.append(Finding("", 1, "no-sandbox", risk, INSTALL_HINT, "note"))
    return [
        item
        for subject in subjects
        for item in plan_guard_comparisons(subject, _get_test_library(snapshot, subject), agents)
    ], findings


def get_results_exit_code(results: Sequence[ComparisonResult]) -> ExitCode:
    by_subject = defaultdict(list)
    for result in results:
        by_subject[result.comparison.subject].append(result)
    verdicts = set(map(combine_verdicts, by_subject.values()))
    if verdicts & {"invalid", "inconclusive"}:
        return ExitCode.UNDECIDED
    return ExitCode.REFUSED if verdicts.difference(BENEFICIAL_VERDICTS) else ExitCode.OK


def _get_test_library(snapshot: Snapshot, subject: Capability) -> Sequence[Capability]:
    """Return the library that results from admitting `subject` and its unrecorded dependencies."""
    capabilities = snapshot.library.capabilities
    dependency_ids = sort_topologically(capabilities, [subject.id])
    unrecorded = [capabilities[name] for name in dependency_ids if snapshot.is_unrecorded(name)]
    superseded_ids = {name for capability in unrecorded for name in capability.get_edges("supersedes")}
    if not superseded_ids:
        return snapshot.built
    return list(
        dict.fromkeys(
            capability for capability in (*snapshot.built, *unrecorded) if capability.id not in superseded_ids
        )
    )


def _check_testable(capability: Capability) -> list[Finding]:
    if not capability.reaches_agents:
        problem = f"{capability.id} is evidence, which never reaches an agent"
        return [Finding(capability.path, capability.get_line("authority"), "not-testable", problem, "omit it")]
    if not capability.get_guards("guard"):
        fix = f"add {capability.directory}/guards/NAME.yaml with a `prompt` and what to `expect`"
        return [Finding(capability.path, 1, "no-guard", f"{capability.id} has no guard", fix)]
    return []
