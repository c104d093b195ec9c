"""Verify a guard with no model, so that no trial is paid for a task that cannot run or cannot be decided."""

from dataclasses import dataclass

from capkit.agents.protocol import CheckError
from capkit.errors import InputError
from capkit.git.export import apply_patch
from capkit.grading.evaluator import CheckResult, RuleResult, evaluate_rule
from capkit.grading.run import AgentRun
from capkit.library.capability import Guard
from capkit.replay.comparison import ReplayFailure
from capkit.replay.graders import WORKSPACE_CHECKS, CheckSet, describe_result, find_workspace_failure
from capkit.replay.workspace_checks import CheckTimeoutError, compute_workspace_diff, filter_ignored_globs
from capkit.replay.workspace_pool import Workspace


@dataclass(frozen=True, slots=True)
class Verification:
    check_set: CheckSet
    solution: bytes = b""
    # Whether the untouched workspace must not pass.
    needs_change: bool = False

    @classmethod
    def from_guard(cls, guard: Guard, check_set: CheckSet) -> Verification:
        # Doing nothing rightly passes a counterexample, and checks that only forbid something.
        requires_work = guard.kind == "guard" and any(check.kind != "not" for check in guard.expect)
        return cls(check_set, guard.solution, bool(guard.solution) and requires_work)

    @property
    def key(self) -> tuple[str, bytes, bool] | None:
        """Equal for verifications that do the same. None if it only needs the workspace to be prepared."""
        return (self.check_set.key, self.solution, self.needs_change) if self.solution or self.commands else None

    @property
    def commands(self) -> list[str]:
        return [check.value for check in self.check_set.leaf_checks if check.kind == "run"]

    def find_failure(self, workspace: Workspace, timeout: float) -> ReplayFailure | None:
        """Return why the guard is broken in the untouched `workspace`, or None."""
        try:
            if self.solution:
                self._verify_solution(workspace, timeout)
            else:
                self._verify_commands(workspace, timeout)
        except CheckError as error:
            return ReplayFailure("error" if error.retry else "guard", error.problem, error.fix)
        return None

    def _verify_commands(self, workspace: Workspace, timeout: float) -> None:
        workspace = workspace.fork(self.check_set.hidden_files)
        for command in self.commands:
            try:
                find_workspace_failure("run", command, workspace, timeout)
            except CheckTimeoutError:
                # The task may be to fix what makes it slow.
                return

    def _verify_solution(self, workspace: Workspace, timeout: float) -> None:
        try:
            solved = workspace.fork(apply_patch(self.solution, workspace.read_file))
        except InputError as error:
            problem = f"the solution does not apply: {' '.join(str(error).removeprefix('git apply failed:').split())}"
            raise CheckError(problem, "update the patch, or set `commit` to the revision it was made on") from error
        result = self._evaluate_checks(solved, timeout)
        if result.outcome == "violated":
            raise CheckError(f"the solution fails `{describe_result(result)}`", "correct the solution or the check")
        if not self.needs_change:
            return
        try:
            passes_untouched = self._evaluate_checks(workspace, timeout).outcome == "followed"
        except CheckTimeoutError:
            passes_untouched = False
        if passes_untouched:
            fix = "add a check that only the solution passes, such as a hidden test, or set an earlier `commit`"
            raise CheckError("the untouched workspace passes every check, so the task needs no solution", fix)

    def _evaluate_checks(self, workspace: Workspace, timeout: float) -> RuleResult:
        """Evaluate the checks on the files of `workspace`. Those that need an agent's answer or events are unknown."""
        check_set, checked = self.check_set, workspace.fork(self.check_set.hidden_files)

        def evaluate_external(kind: str, value: object) -> CheckResult:
            if kind not in WORKSPACE_CHECKS:
                return CheckResult(None)
            failure = find_workspace_failure(kind, value, checked, timeout)
            return CheckResult(failure is None, failure or "")

        diffs = compute_workspace_diff(workspace, filter_ignored_globs(check_set.diff_globs, workspace.files))
        run = AgentRun(None, [diff.to_file_change() for diff in diffs])
        return evaluate_rule((), [*check_set.when, *check_set.expect], run, evaluate_external)
