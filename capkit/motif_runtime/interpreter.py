"""Interpret a motif's state machine.

A resumed run restarts at the initial state, and reads completed steps' results from the journal.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from typing import Any

lazy from transitions import Machine

from capkit.errors import RefusedError, UndecidedError
from capkit.inbox.intake import queue_draft
from capkit.library.motif import (
    BUILTIN_NAMES,
    END_STATE,
    OUTPUT_NAME,
    ContractAssertion,
    MotifPlan,
    MotifStep,
    evaluate_condition,
    evaluate_expression,
    find_referenced_names,
)
from capkit.motif_runtime.autonomy import (
    AUTONOMY_LEVELS,
    CONFIRMING_LEVELS,
    digest_request,
    find_answer,
    get_autonomy,
    record_error,
    sign_answer,
)
from capkit.motif_runtime.journal import (
    MotifRun,
    Operator,
    OperatorAnswer,
    OperatorQuestion,
    PendingAnswer,
    RunFailedError,
    RunWaitingError,
    StepError,
)
from capkit.motif_runtime.steps import ToolRunner, find_contract_error, find_result_error, run_agent_step
from capkit.redaction import redact
from capkit.state.snapshot import Snapshot

_MAX_NOTE_LENGTH = 500
_EXCERPT = "A motif's work was rejected."


@dataclass(frozen=True, slots=True)
class MotifSession:
    """One process's access to a run: its journal, its operator and its tools."""

    snapshot: Snapshot
    plan: MotifPlan
    run: MotifRun
    operator: Operator
    tools: ToolRunner
    # Whether only exceptions are reported.
    quiet: bool
    pending: PendingAnswer | None = None

    @property
    def level(self) -> str:
        """The autonomy level, recomputed on each access so that an error in any run takes effect immediately."""
        return AUTONOMY_LEVELS[0] if self.run.is_trial else get_autonomy(self.snapshot, self.plan).level

    def run_once(self, key: str, text: str, compute: Callable[[], Any]) -> Any:
        if not self.run.get_last_data("result", key):
            started = time.monotonic()
            value = compute()
            self.run.append_event("result", key, value=value, seconds=time.monotonic() - started)
            if text and not self.quiet:
                self.operator.show_progress(key, text)
        return self.run.get_last_data("result", key)["value"]

    def prompt_operator(self, question: OperatorQuestion, arguments: Any) -> OperatorAnswer:
        """Return the answer to `question`. An approval counts only if a trusted key signed it for `arguments`."""
        step, request = question.step, digest_request(question, arguments)
        if recorded := find_answer(self.snapshot, self.run, step, request):
            return recorded
        pending = self.pending if self.pending and self.pending.question.step == step else None
        if pending and (
            pending.answer.choice == "reject" or (pending.question == question and pending.request in (None, request))
        ):
            answer: OperatorAnswer | None = pending.answer
        else:
            if self._has_answer(step):
                self.operator.show_progress(
                    step, "has no approval by a trusted key for its current arguments, so it asks again"
                )
            answer = self.operator.prompt_for_answer(question)
        if answer is None:
            raise RunWaitingError(question, request)
        try:
            self.run.append_event("answer", step, **sign_answer(self.snapshot, self.run, step, request, answer))
        except RefusedError as error:
            self.operator.show_progress(step, f"is not approved: {error}; {error.findings[0].fix}")
            raise RunWaitingError(question, request) from error
        return answer

    def _has_answer(self, step: str) -> bool:
        """Return whether `step` has any answer, valid or not."""
        return bool(self.run.get_last_data("answer", step) or (self.pending and self.pending.question.step == step))

    def require_approval(self, question: OperatorQuestion, arguments: Any, rule: str = "rejected") -> OperatorAnswer:
        answer = self.prompt_operator(question, arguments)
        if answer.choice == "reject":
            raise RunFailedError(rule, f"{question.step} was rejected: {answer.reason}")
        return answer

    def record_error(self, key: str, problem: str) -> None:
        if not self.run.list_events("error", key):
            record_error(self.snapshot, self.run, key, problem)

    def file_receipt(self, key: str, kind: str, note: str) -> None:
        """Queue a draft receipt. Its source is the whole run, so one run cannot supply both required receipts."""
        if not self.run.is_trial:
            source, text = f"capkit run {self.run.id}", "filed a draft receipt in the inbox"
            draft = (redact(note)[:_MAX_NOTE_LENGTH], kind, source, _EXCERPT)
            self.run_once(f"{key}.receipt", text, lambda: queue_draft(self.run.repo, *draft).id)

    def run_step(self, plan: MotifPlan, state: str, key: str, data: Any) -> Any:
        step = plan.steps[state]
        value = self.tools.run_tool(step, step.fields["tool"], key, data, writes=bool(step.effect))
        return _validate_result(plan, state, value)

    def run_side_effect(
        self, plan: MotifPlan, state: str, question: OperatorQuestion, data: Any, *, approved: bool
    ) -> Any:
        """Run the side effect of `state`, asking `question` first if the level requires it and `approved` is false."""
        key = question.step
        if self.run.list_events("begun", key) and (recovered := self._recover_side_effect(plan, state, question, data)):
            return recovered.result
        # A question that was already asked needs an answer, even if the level has been raised since.
        was_prompted = self.run.get_last_data("answer", key) or any(
            event.data.get("question", {}).get("step") == key for event in self.run.list_events("status")
        )
        if not approved and (was_prompted or self.level in CONFIRMING_LEVELS):
            self.require_approval(question, data)
        self.run.begin_side_effect(key, plan.steps[state].effect)
        return self.run_step(plan, state, key, data)

    def _recover_side_effect(
        self, plan: MotifPlan, state: str, question: OperatorQuestion, data: Any
    ) -> OperatorAnswer | None:
        """Return the outcome of an interrupted side effect, or None if it must be run again."""
        step, key = plan.steps[state], question.step
        if pid := self.tools.find_orphan_pid(key):
            raise UndecidedError(
                "step-running", f"{key} is still running, as process {pid}", "wait for it, then resume"
            )
        retry_key = f"{key}.again-{len(self.run.list_events('begun', key))}"
        uncertainty = "it has no probe"
        if "probe" in step.fields and not self._has_answer(retry_key):
            try:
                value = self.tools.run_tool(step, step.fields["probe"], key, data)
                recovered = (
                    None if value is None else OperatorAnswer("done", result=_validate_result(plan, state, value))
                )
            except StepError as error:
                uncertainty = f"its probe failed: {error}"
            else:
                outcome = "it had happened, so it is not repeated" if recovered else "it had not happened"
                self.operator.show_progress(key, f"was interrupted; its probe shows that {outcome}")
                return recovered
        text = f'"{step.effect}" was begun and may have happened; {uncertainty}. Do it again?'
        answer = self.require_approval(OperatorQuestion(retry_key, "uncertain", text, question.display_value), data)
        while answer.choice == "done" and (problem := find_result_error(plan, state, answer.result)):
            retry_key += ".retry"
            answer = self.require_approval(
                OperatorQuestion(retry_key, "uncertain", f"That result does not fit: {problem}. {text}"), data
            )
        return answer if answer.choice == "done" else None


def _validate_result(plan: MotifPlan, state: str, value: Any) -> Any:
    if problem := find_result_error(plan, state, value):
        raise StepError(f'the result of "{state}" does not fit its schema: {problem}')
    return value


class StateMachineInterpreter:
    def __init__(self, session: MotifSession, plan: MotifPlan, input_value: Any, prefix: str = "") -> None:
        self._session, self._plan, self._input, self._prefix = session, plan, input_value, prefix
        self._results: dict[str, Any] = {}
        # The results as they were before the latest return to an earlier state.
        self._previous: dict[str, Any] = {}
        self._loops = 0
        # The state whose side effect the latest approval covers.
        self._approved: str | None = None

    def run_to_completion(self) -> Any:
        plan, machine = self._plan, self._build_machine()
        if problem := find_contract_error(plan, "inputs", self._input):
            raise RunFailedError("bad-input", f"{plan.subject.id} cannot take its input: {problem}")
        self._check_assertions(f"{self._prefix}start", None)
        for number in count(1):
            name = str(machine.state)
            if name == END_STATE:
                break
            key = f"{self._prefix}{number}-{name}"
            self._results[name] = self._run_state(name, key)
            self._check_assertions(key, name)
            rejection = self._find_rejection_reason(name)
            if rejection is not None:
                self._record_rejection(name, key, rejection)
            machine.dispatch("advance" if rejection is None else "fall_back")
            self._handle_loop(str(machine.state), rejection)
        output = self._results[OUTPUT_NAME] = (
            evaluate_expression(plan.output, self._data) if plan.output else self._latest_result
        )
        if problem := find_contract_error(plan, "outputs", output):
            raise RunFailedError("bad-output", f"the output of {plan.subject.id} does not fit its contract: {problem}")
        self._check_assertions(f"{self._prefix}{END_STATE}", OUTPUT_NAME)
        return output

    @property
    def _data(self) -> dict[str, Any]:
        return {"input": self._input, "previous": self._previous, **self._results}

    @property
    def _latest_result(self) -> Any:
        return next(reversed(self._results.values()), self._input)

    def _build_machine(self) -> Machine:
        states = self._plan.states
        machine = Machine(states=[*states, END_STATE], initial=next(iter(states)), auto_transitions=False)
        for name, state in states.items():
            for branch in state.get("branches", ()):
                machine.add_transition(
                    "advance", name, branch["next"], conditions=partial(self._evaluate_condition, branch["if"])
                )
            machine.add_transition("advance", name, state["next"])
            if "otherwise" in state:
                machine.add_transition("fall_back", name, state["otherwise"])
        return machine

    def _evaluate_condition(self, expression: str) -> bool:
        return evaluate_condition(expression, self._data)

    def _run_state(self, name: str, key: str) -> Any:
        session, plan, state = self._session, self._plan, self._plan.states[name]
        approved, self._approved = self._approved == name, None
        if state.get("approval"):
            return self._run_approval_state(state, key)
        step, called, description = plan.steps[name], plan.calls.get(name), state.get("does", "done")
        data = evaluate_expression(step.fields["with"], self._data) if "with" in step.fields else self._data
        if isinstance(called, MotifPlan):
            value = StateMachineInterpreter(
                session, called, data if "with" in step.fields else self._input, f"{key}/"
            ).run_to_completion()
            if problem := find_result_error(plan, name, value):
                raise RunFailedError("bad-result", f'the result of "{name}" does not fit its schema: {problem}')
            return value
        if step.effect:
            question = OperatorQuestion(key, "approval", f"{step.effect}?", self._get_display_value(state))
            return session.run_once(
                key, step.effect, lambda: session.run_side_effect(plan, name, question, data, approved=approved)
            )
        if "tool" in step.fields:
            return session.run_once(key, description, lambda: session.run_step(plan, name, key, data))
        return session.run_once(
            key, description, lambda: run_agent_step(session.snapshot, session.run, plan, name, data)
        )

    def _run_approval_state(self, state: Mapping[str, Any], key: str) -> dict[str, Any]:
        """Ask for approval. It also covers a side effect in the next state, because the question names that effect."""
        next_step = self._plan.steps.get(state["next"])
        effect = next_step.effect if next_step else None
        question = OperatorQuestion(
            key, "approval", f"{effect or state.get('does', 'Go on')}?", self._get_display_value(state)
        )
        # The arguments of the following step are a function of this data and the answer, and both are signed.
        answer = self._session.prompt_operator(question, self._data)
        if effect and answer.choice == "approve":
            self._approved = state["next"]
        return {"approved": answer.choice == "approve", "reason": answer.reason}

    def _get_display_value(self, state: Mapping[str, Any]) -> Any:
        return evaluate_expression(state["shows"], self._data) if "shows" in state else self._latest_result

    def _find_rejection_reason(self, name: str) -> str | None:
        """Return why state `name` failed verification or was rejected, or None if it passed."""
        state, result = self._plan.states[name], self._results[name]
        if (not state.get("approval") or result["approved"]) and (
            "verify" not in state or self._evaluate_condition(state["verify"])
        ):
            return None
        reason = result.get("reason") if isinstance(result, dict) else None
        return str(reason or "").strip() or f"{name} did not pass"

    def _record_rejection(self, name: str, key: str, rejection: str) -> None:
        session, state = self._session, self._plan.states[name]
        session.run_once(f"{key}.no", f"did not pass: {rejection}", lambda: rejection)
        if "receipt" in state:
            session.file_receipt(key, state["receipt"], rejection)
        # A failed verification before any side effect is normal operation, and does not count as an error.
        rejection_position = session.run.list_events("result", f"{key}.no")[0].position
        if state.get("approval") or any(
            event.position < rejection_position for event in session.run.list_events("begun")
        ):
            session.record_error(key, rejection)
        if "otherwise" not in state:
            raise RunFailedError("rejected" if state.get("approval") else "not-verified", f"{key}: {rejection}")

    def _handle_loop(self, name: str, rejection: str | None) -> None:
        if name not in self._results:
            return
        self._loops += 1
        if self._loops > self._plan.loops:
            detail = f"; the last objection was: {rejection}" if rejection else ""
            raise RunFailedError(
                "loop-bound", f'the run would return to "{name}" past its limit of {self._plan.loops}{detail}'
            )
        self._previous = self._previous | self._results
        self._results = dict(takewhile(lambda item: item[0] != name, self._results.items()))

    def _check_assertions(self, key: str, after: str | None) -> None:
        for number, assertion in enumerate(self._plan.assertions, 1):
            if not self._is_due(assertion, after):
                continue
            check_key = f"{key}.check-{number}"
            is_true = self._evaluate_assertion(assertion, check_key)
            if assertion.kind in ("invariant", "acceptance") and not is_true:
                raise RunFailedError(assertion.kind, f'at {key} this does not hold: "{assertion.sentence}"')
            if assertion.kind == "abort" and is_true:
                raise RunFailedError("aborted", f'at {key} it met a known failure: "{assertion.sentence}"')
            if assertion.kind == "escalate" and is_true:
                text = f'Known failure: "{assertion.sentence}". Go on anyway?'
                self._session.require_approval(
                    OperatorQuestion(check_key, "escalation", text, self._latest_result), self._data, "aborted"
                )

    def _is_due(self, assertion: ContractAssertion, after: str | None) -> bool:
        """Return whether to check `assertion` after state `after`, which is None at the start and OUTPUT_NAME at the
        end.
        """
        if assertion.kind == "acceptance":
            return after == OUTPUT_NAME
        _, definition = self._plan.checks[assertion.sentence]
        if not isinstance(definition, str):
            return after is None or after in self._plan.calls or self._has_effect(after)
        names = find_referenced_names(definition)
        states = names.difference(BUILTIN_NAMES)
        if not states:
            return after is None or "previous" in names
        return after in states and states <= self._results.keys()

    def _has_effect(self, state: str) -> bool:
        return state in self._plan.steps and bool(self._plan.steps[state].effect)

    def _evaluate_assertion(self, assertion: ContractAssertion, check_key: str) -> bool:
        layer, definition = self._plan.checks[assertion.sentence]
        if isinstance(definition, str):
            return self._evaluate_condition(definition)

        def run_check() -> bool:
            value = self._session.tools.run_tool(MotifStep(layer, {}), definition, check_key, self._data)
            if not isinstance(value, bool):
                raise StepError(f'the check of "{assertion.sentence}" printed neither true nor false')
            return value

        return bool(self._session.run_once(check_key, "", run_check))
