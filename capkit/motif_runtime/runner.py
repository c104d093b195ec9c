"""Start, resume, review and abandon motif runs, and install the motifs that ship with capkit."""

import contextlib
import secrets
import shlex
import sys
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

from capkit.admission.candidate import require_unused_id
from capkit.admission.invalidation import run_command_triggers
from capkit.checks.motif import check_unbound_steps, lint_motif
from capkit.checks.snapshot import check_config_signed
from capkit.economics.telemetry import Occurrence, log_occurrences
from capkit.errors import Finding, InputError, RefusedError, UndecidedError, raise_if_blocking
from capkit.git.export import export_tree
from capkit.git.remote import TemporaryRepository
from capkit.git.repository import Repository
from capkit.git.tree import Tree
from capkit.library.capability import Capability, parse_contract
from capkit.library.layout import CONTRACT_FILE, get_capability_directory
from capkit.library.motif import ExpressionError, MotifPlan, read_motif_plan
from capkit.motif_runtime.autonomy import (
    REVIEWING_LEVELS,
    get_autonomy,
    list_autonomy_entry_ids,
    record_error,
    require_approver,
    sign_acceptance,
    sign_completion,
)
from capkit.motif_runtime.interpreter import MotifSession, StateMachineInterpreter
from capkit.motif_runtime.journal import (
    FINAL_STATUSES,
    MotifRun,
    Operator,
    OperatorAnswer,
    OperatorQuestion,
    PendingAnswer,
    RunFailedError,
    RunWaitingError,
    StepError,
    find_runs_with_effects,
    lock_run,
    read_run,
)
from capkit.motif_runtime.steps import ToolRunner, find_contract_error, parse_run_input
from capkit.routing.eligibility import RouteRequest, RoutingCatalog
from capkit.state.snapshot import Snapshot
from capkit.state.staleness import find_stale_capabilities
from capkit.storage import get_resource_directory
from capkit.transaction import write_contents

SAMPLE_DIRECTORY = "sample"
_SAMPLE_INPUT_PATH = f"{SAMPLE_DIRECTORY}/input.json"


def read_valid_plan(snapshot: Snapshot, name: str) -> MotifPlan:
    _ = snapshot.config
    snapshot.require_valid_ledger()
    subject, capabilities = snapshot.get_capability(name), snapshot.library.capabilities
    plan = read_motif_plan(snapshot.tree, capabilities, subject)
    for owner in {layer.owner for subplan in plan.all_plans for layer in subplan.layers}:
        if not snapshot.library.is_motif(owner):
            raise RefusedError("no-motif", f"{owner.id} is not a motif", "write `form: motif`", path=owner.path)
    motifs = filter(snapshot.library.is_motif, plan.used_capabilities.values())
    raise_if_blocking(dict.fromkeys(finding for used in motifs for finding in lint_motif(snapshot, used)))
    if next(check_unbound_steps(plan), None):
        adapters = [other.id for other in capabilities.values() if subject.id in other.get_edges("specializes")]
        fix = f"run one of its adapters: {', '.join(adapters)}" if adapters else "write an adapter that specializes it"
        raise RefusedError("unbound-step", f"{subject.id} binds no steps", fix, path=subject.path)
    return plan


def require_permissions(plan: MotifPlan, allow: Sequence[str]) -> None:
    if missing := [name for name in plan.permissions if name not in allow]:
        subject, options = plan.subject, shlex.join(word for name in missing for word in ("--allow", name))
        problem = f"{subject.id} needs permission for {', '.join(missing)}"
        raise RefusedError(
            "not-allowed", problem, f"add {options}", path=subject.path, line=subject.get_line("permissions")
        )


def require_admitted(snapshot: Snapshot, plan: MotifPlan) -> None:
    raise_if_blocking([*check_config_signed(snapshot), *_check_admitted_states(snapshot, plan)])
    evidence = frozenset(
        name for name, capability in snapshot.library.capabilities.items() if not capability.reaches_agents
    )
    stale = find_stale_capabilities(snapshot, run_command_triggers(snapshot))
    files = sorted(snapshot.tree.files.keys() | snapshot.tree.excluded_paths)
    catalog = RoutingCatalog({capability.id: capability for capability in snapshot.built}, stale, evidence, files=files)
    request = RouteRequest("", tuple(files), tuple(plan.permissions), sys.maxsize)
    for name, used in plan.used_capabilities.items():
        if problem := catalog.find_request_blocker(name, request):
            rule, fix = (
                ("stale", f"run `capkit reverify {name}`") if name in stale else ("not-ready", "resolve that and retry")
            )
            raise RefusedError(rule, f"{name} cannot run: {problem}", fix, path=used.path)


def _check_admitted_states(snapshot: Snapshot, plan: MotifPlan) -> Iterator[Finding]:
    for name, used in plan.used_capabilities.items():
        state = snapshot.states[name] if used.reaches_agents else "evidence, which no guard proves"
        if state != "active":
            fix = f"run `capkit admit {name}`; until then, `--try` runs it on its sample"
            yield Finding(used.path, 1, "not-admitted", f"{name} is not admitted as it stands: it is {state}", fix)


def install_motif(snapshot: Snapshot, name: str) -> list[str]:
    """Copy a shipped motif in as a candidate, after any that it specializes and the library lacks."""
    _ = snapshot.config
    source = get_resource_directory("motifs")
    available = sorted(file.parent.name for file in source.glob(f"*/{CONTRACT_FILE}"))
    if name not in available:
        raise InputError("unknown-motif", f'capkit ships no motif "{name}"', f"use one of: {', '.join(available)}")
    parents = _read_bundled_contract(name).get("specializes", ())
    names = [*(parent for parent in parents if parent not in snapshot.library.capabilities), name]
    for motif_id in names:
        require_unused_id(snapshot.repo, motif_id)
    contents = {
        f"{get_capability_directory(motif_id)}/{file.relative_to(source / motif_id).as_posix()}": file.read_bytes()
        for motif_id in names
        for file in (source / motif_id).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    write_contents(snapshot.repo, contents)
    return names


def format_trial_command(name: str) -> str | None:
    """Return the command that runs the bundled motif `name` on its sample, or None if it has no sample."""
    if not (get_resource_directory("motifs") / name / SAMPLE_DIRECTORY).is_dir():
        return None
    allowed = (f"--allow {permission}" for permission in _read_bundled_contract(name).get("permissions", ()))
    return " ".join(["capkit run", name, "--try", *allowed])


def _read_bundled_contract(name: str) -> Any:
    contract, _text, _line = parse_contract(
        (get_resource_directory("motifs") / name / CONTRACT_FILE).read_bytes(), name
    )
    return contract.value


def read_sample_input(tree: Tree, subject: Capability) -> Any:
    path = f"{subject.directory}/{_SAMPLE_INPUT_PATH}"
    return parse_run_input(tree.read(path), path) if _SAMPLE_INPUT_PATH in subject.files else {}


def create_sample_repository(tree: Tree, subject: Capability, directory: Path) -> None:
    """Export the sample of `subject` to `directory` as a Git repository, so that `git diff` shows a trial's changes."""
    files = {
        name.partition("/")[2]: blob for name, blob in subject.files.items() if name.startswith(f"{SAMPLE_DIRECTORY}/")
    }
    directory.mkdir(parents=True, exist_ok=True)
    export_tree(Tree(tree.repo, files), directory)
    TemporaryRepository(directory).initialize_sample()


def start_run(
    snapshot: Snapshot, name: str, input_value: Any, allow: Sequence[str], operator: Operator, *, trial: bool
) -> MotifRun:
    """Start the motif `name`. If `input_value` is None, a trial uses the sample input and a real run uses `{}`."""
    repo, plan = snapshot.repo, read_valid_plan(snapshot, name)
    subject = plan.subject
    require_permissions(plan, allow)
    if not trial:
        require_admitted(snapshot, plan)
    if input_value is None:
        input_value = read_sample_input(snapshot.tree, subject) if trial else {}
    if problem := find_contract_error(plan, "inputs", input_value):
        problem, fix = f"{subject.id} cannot take this input: {problem}", "give one that fits, with --input FILE"
        raise InputError("bad-input", problem, fix, path=subject.path, line=subject.get_line("inputs"))
    if not trial:
        _reject_duplicate_run(repo, subject.id, input_value)
    run = MotifRun(repo, f"{datetime.now(UTC):%Y%m%d}-{secrets.token_hex(4)}", subject.id)
    with lock_run(repo, run.id):
        if trial:
            create_sample_repository(snapshot.tree, subject, run.sample_directory)
        details = {"motif": plan.layers[0].owner.id, "digests": plan.digests, "worktree": _get_worktree_name(repo)}
        run.append_event(
            "start", input=input_value, trial=trial, entries=list_autonomy_entry_ids(snapshot, subject.id), **details
        )
        operator.show_progress("run", run.id)
        _execute_run(snapshot, plan, run, operator)
    return run


def resume_run(
    snapshot: Snapshot, name: str, operator: Operator, answer: tuple[str, OperatorAnswer] | None = None
) -> MotifRun:
    """Resume run `name`. `answer` is the step that it is waiting on, and the answer to that step."""
    with _open_locked_run(snapshot.repo, name) as run:
        if answer:
            _require_pending_question(run, *answer)
        if run.status in FINAL_STATUSES:
            return run
        plan = _load_unchanged_plan(snapshot, run)
        pending = None
        if answer and run.question:
            if answer[1].choice != "reject":
                require_approver(snapshot).check_usable()
            pending = PendingAnswer(
                answer[1], OperatorQuestion.from_json(run.question), run.get_last_data("status").get("request")
            )
        run.append_event("status", status="unfinished")
        _execute_run(snapshot, plan, run, operator, pending)
        return run


def review_run(snapshot: Snapshot, name: str, rejection_reason: str | None) -> MotifRun:
    """Accept the finished run `name`, or reject it with `rejection_reason`, which counts as an error at any level."""
    with _open_locked_run(snapshot.repo, name) as run:
        if run.status != "done":
            raise RefusedError("not-done", f"run {name} is {run.status}", "only a run that is done can be reviewed")
        if rejection_reason:
            record_error(snapshot, run, "review", rejection_reason)
        run.append_event(
            "review", accepted=not rejection_reason, **({} if rejection_reason else sign_acceptance(snapshot, run))
        )
        _log_occurrence(run)
        return run


def abandon_run(repo: Repository, name: str) -> MotifRun:
    with _open_locked_run(repo, name) as run:
        if run.status not in FINAL_STATUSES:
            run.append_event("status", status="abandoned")
            _log_occurrence(run)
        return run


@contextlib.contextmanager
def _open_locked_run(repo: Repository, name: str) -> Iterator[MotifRun]:
    # The first read validates `name` before it is used in a path. The second reads the run under the lock.
    with lock_run(repo, read_run(repo, name).id):
        yield read_run(repo, name)


def _execute_run(
    snapshot: Snapshot, plan: MotifPlan, run: MotifRun, operator: Operator, pending: PendingAnswer | None = None
) -> None:
    quiet = not run.is_trial and get_autonomy(snapshot, plan).level == "silent"
    session = MotifSession(snapshot, plan, run, operator, ToolRunner(snapshot, run), quiet, pending)
    try:
        output = StateMachineInterpreter(session, plan, run.start["input"]).run_to_completion()
    except RunWaitingError as error:
        run.append_event("status", status="waiting", question=error.question.to_json(), request=error.request)
    except StepError as error:
        session.record_error(f"stop-{len(run.events)}", str(error))
        run.append_event("status", status="stopped", rule="step-failed", problem=str(error))
    except UndecidedError as error:
        run.append_event("status", status="stopped", rule=error.findings[0].rule, problem=str(error))
    except (RunFailedError, ExpressionError) as error:
        session.record_error("end", str(error))
        rule = error.rule if isinstance(error, RunFailedError) else "bad-expression"
        run.append_event("status", status="failed", rule=rule, problem=str(error))
    else:
        level = session.level
        # At `confirm` nobody reviews the run, so its completion is what a key signs.
        signature = sign_completion(snapshot, run) if level == "confirm" else {}
        run.append_event(
            "status", status="done", output=output, review=level in REVIEWING_LEVELS and not run.is_trial, **signature
        )
    _log_occurrence(run)


def _require_pending_question(run: MotifRun, step: str, answer: OperatorAnswer) -> None:
    question = run.question
    if question is None or question["step"] != step:
        state = f"it waits on {question['step']}" if question else f"it is {run.status}"
        problem = f'run {run.id} is not waiting on "{step}": {state}'
        raise RefusedError("wrong-step", problem, f"run `capkit run --resume {run.id}` to see its status")
    if answer.choice == "done" and question["kind"] != "uncertain":
        raise RefusedError("wrong-step", f"{step} has not been begun", "use --approve or --reject")


def _load_unchanged_plan(snapshot: Snapshot, run: MotifRun) -> MotifPlan:
    capabilities, alternative = snapshot.library.capabilities, f"or `capkit run --resume {run.id} --abandon`"
    if run.start["worktree"] != _get_worktree_name(snapshot.repo):
        raise RefusedError(
            "other-worktree", f"run {run.id} began in another worktree", f"resume it there, {alternative}"
        )
    for name, digest in run.start["digests"].items():
        if name not in capabilities or capabilities[name].digest != digest:
            raise RefusedError("changed", f"{name} has changed since run {run.id} began", f"revert it, {alternative}")
    plan = read_valid_plan(snapshot, run.capability)
    if not run.is_trial:
        require_admitted(snapshot, plan)
    return plan


def _reject_duplicate_run(repo: Repository, name: str, input_value: Any) -> None:
    """Raise if an unfinished run on `input_value` has begun a side effect, which a new run would repeat."""
    for run in find_runs_with_effects(repo, name, input_value):
        if run.status not in FINAL_STATUSES:
            problem = f"run {run.id} has the same input, has begun a side effect, and is not finished"
            raise RefusedError(
                "unfinished-run", problem, f"run `capkit run --resume {run.id}`, with --abandon to cancel it"
            )


def _get_worktree_name(repo: Repository) -> str:
    return "" if repo.git_dir == repo.common_dir else repo.git_dir.name


def _log_occurrence(run: MotifRun) -> None:
    """Create or update the telemetry occurrence of `run`."""
    if run.is_trial:
        return
    tokens, dollars = ([event.data[unit] for event in run.list_events("spent")] for unit in ("tokens", "dollars"))
    occurrence = Occurrence(
        family=run.start["motif"],
        source="run",
        id=run.id,
        time=datetime.fromtimestamp(run.events[0].time, UTC),
        capabilities=tuple(run.start["digests"]),
        tokens=None if None in tokens else sum(tokens),
        dollars=None if None in dollars else sum(map(Decimal, dollars), Decimal()),
        interventions=len(run.list_events("answer")) + len(run.list_events("review")),
        error=1 if run.list_events("error") else 0 if run.status == "done" else None,
        seconds=sum(event.data["seconds"] for event in run.list_events("result")),
    )
    log_occurrences(run.repo, [occurrence])
