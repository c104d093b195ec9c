"""The Python API. It reads the library and records observations, and cannot change what is admitted.

from capkit.api import Capkit

kit = Capkit(".")
choice = kit.route("add a column to the orders table", paths=["db/schema.sql"])
print(choice.text)
"""

import contextlib
import math
import secrets
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy, replace
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

from capkit.economics.telemetry import Occurrence, log_occurrences
from capkit.errors import CapkitError, InputError, RefusedError
from capkit.git.repository import Repository
from capkit.instructions.render import render_standalone_text
from capkit.library.capability import Capability
from capkit.routing.eligibility import DEFAULT_TOKEN_BUDGET, Explanation, RouteRequest, RouteResult
from capkit.routing.router import Router
from capkit.state.snapshot import Snapshot
from capkit.state.watcher import SnapshotWatcher
lazy from capkit.inbox.intake import queue_draft

__all__ = ["Capkit", "CapkitError", "Choice", "Explanation", "Reading"]

# The maximum number of choices that await an outcome. The oldest is evicted first.
_MAX_PENDING_CHOICES = 10_000


@dataclass(frozen=True)
class Choice:
    # Identifies this choice in `record_outcome`.
    id: str
    # In dependency order.
    selected: list[str]
    ambiguous: list[str]
    # The reason for each capability that matches but is not eligible.
    withheld: dict[str, str]
    # The `facts` that each selected capability assumes. capkit cannot check them.
    conditions: dict[str, list[str]]
    # The text of the selected capabilities, ready for a prompt.
    text: str


@dataclass(frozen=True)
class Reading:
    id: str
    goal: str
    text: str
    # The transitive dependencies, in load order.
    dependencies: list[str]
    contract: Mapping[str, Any]


class Capkit:
    """A thread-safe view of the repository at `folder` that reloads when files change. Methods raise `CapkitError`."""

    def __init__(self, folder: str | Path = ".", *, telemetry: bool = True) -> None:
        self._repo = Repository.discover(Path(folder))
        self._telemetry = telemetry
        # Writes telemetry in order and in the background, so that `route` does not wait for the disk.
        self._writer = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._pending_choices: dict[str, Occurrence] = {}
        self._load_snapshot(None)

    def route(
        self, task: str, *, paths: Sequence[str] = (), allow: Sequence[str] = (), budget: int | None = None
    ) -> Choice:
        """Select capabilities for `task`, which touches `paths` and has the permissions `allow`, within `budget`
        tokens.
        """
        request = self._build_request(task, paths, allow, budget)
        with self._lock:
            self._reload_if_changed(self._watcher.has_changed())
            routing = self._router.route(request)
            if self._reload_if_changed(self._watcher.have_capabilities_changed(routing.reasons)):
                routing = self._router.route(request)
            choice = Choice(
                id=secrets.token_hex(8),
                selected=list(routing.ids),
                ambiguous=list(routing.ambiguous),
                withheld=dict(routing.withheld),
                conditions=routing.conditions,
                text=render_working_set(routing.selected),
            )
            occurrence = self._pending_choices[choice.id] = build_routing_occurrence(routing, "mcp", choice.id)
            if len(self._pending_choices) > _MAX_PENDING_CHOICES:
                del self._pending_choices[next(iter(self._pending_choices))]
        if self._telemetry:
            self._writer.submit(log_routing_occurrence, self._repo, occurrence)
        return choice

    def explain(
        self, task: str, *, paths: Sequence[str] = (), allow: Sequence[str] = (), budget: int | None = None
    ) -> list[Explanation]:
        """Return why `route` selects or rejects each capability for the same arguments, best match first."""
        request = self._build_request(task, paths, allow, budget)
        with self._lock:
            self._reload_if_changed(
                self._watcher.have_capabilities_changed(self._snapshot.states) or self._watcher.has_changed()
            )
            return self._router.explain(request, self._snapshot.states)

    def read(self, name: str, *, allow: Sequence[str] = ()) -> Reading:
        """Return capability `name`. Raise if it is not built, is stale, or needs a permission outside `allow`."""
        with self._lock:
            self._reload_if_changed(self._watcher.has_changed() or self._watcher.have_capabilities_changed([name]))
            catalog = self._router.catalog
            capability = catalog.built.get(name) or self._snapshot.get_capability(name)
        if problem := catalog.find_access_blocker(capability.id, _coerce_to_sequence(allow)):
            raise RefusedError(
                "withheld", f"{capability.id} is withheld: {problem}", "run `capkit route --explain` for details"
            )
        dependency_ids = [dependency.id for dependency in catalog.get_working_set(capability.id)[:-1]]
        return Reading(
            capability.id,
            capability.goal,
            render_served_text(capability),
            dependency_ids,
            deepcopy(capability.contract),
        )

    def queue_observation(self, note: str, *, kind: str, source: str) -> str:
        """Queue `note` as a draft receipt and return its ID. It counts only after a person accepts it in the inbox."""
        return queue_draft(self._repo, note, kind, source).id

    def record_outcome(
        self,
        choice_id: str,
        *,
        success: bool,
        family: str | None = None,
        interventions: int | None = None,
        seconds: float | None = None,
        tokens: int | None = None,
        dollars: float | None = None,
    ) -> None:
        """Record the outcome of the task routed as `choice_id`. `family`, the task type, defaults to the chosen ID."""
        measurements = {"interventions": interventions, "seconds": seconds, "tokens": tokens, "dollars": dollars}
        for name, value in measurements.items():
            if value is not None and not 0 <= value < math.inf:
                raise InputError("bad-number", f"{name} is {value}", "pass a finite number of 0 or more, or omit it")
        routed = self._pending_choices.get(choice_id)
        if routed is None:
            raise InputError(
                "unknown-choice", f'no task was routed here as "{choice_id}"', "pass the id that route returned"
            )
        outcome = replace(
            routed,
            family=(family or "").strip() or routed.family,
            error=int(not success),
            interventions=interventions,
            seconds=seconds,
            tokens=tokens,
            dollars=None if dollars is None else Decimal(str(dollars)),
        )
        self._writer.submit(log_occurrences, self._repo, [outcome]).result()

    def _build_request(self, task: str, paths: Sequence[str], allow: Sequence[str], budget: int | None) -> RouteRequest:
        return build_route_request(self._repo, task, _coerce_to_sequence(paths), _coerce_to_sequence(allow), budget)

    def _reload_if_changed(self, changed: bool) -> bool:
        if changed:
            self._load_snapshot(self._snapshot)
        return changed

    def _load_snapshot(self, previous: Snapshot | None) -> None:
        started = time.time_ns()
        snapshot = Snapshot.from_working_tree(self._repo).reuse_from(previous)
        router = Router.from_snapshot(snapshot)
        self._snapshot, self._router, self._watcher = snapshot, router, SnapshotWatcher(snapshot, started)


def _coerce_to_sequence(values: Sequence[str]) -> Sequence[str]:
    """Wrap `values` in a list if it is a single string, which would otherwise be iterated by character."""
    return [values] if isinstance(values, str) else values


MAX_TASK_LENGTH = 100_000


def build_route_request(
    repo: Repository,
    task: str,
    paths: Iterable[str],
    allow: Iterable[str],
    budget: int | None = None,
    start: Path | None = None,
) -> RouteRequest:
    """Build a request for `task`. `paths` are relative to `start` or the repository root, and need not exist."""
    if len(task) > MAX_TASK_LENGTH:
        problem = f"the task has {len(task):,} characters; the limit is {MAX_TASK_LENGTH:,}"
        raise InputError("long-task", problem, "describe the task in a few sentences")
    repository_paths = tuple(get_repository_path(repo, path, start or repo.root) for path in paths)
    return RouteRequest(task, repository_paths, tuple(allow), DEFAULT_TOKEN_BUDGET if budget is None else budget)


def render_served_text(capability: Capability) -> str:
    """Render `capability` for a prompt, without contract fields, which an amendment can change without proof."""
    files = f": its files are in {capability.directory}/" if capability.bundled_files else ""
    return f"<!-- {capability.id}{files} -->\n{render_standalone_text(capability).rstrip()}"


def render_working_set(capabilities: Iterable[Capability]) -> str:
    return "\n\n".join(map(render_served_text, capabilities))


def build_routing_occurrence(routing: RouteResult, source: str, name: str | None = None) -> Occurrence:
    """Build the telemetry record of `routing`, without the task text. Its family is the first chosen or ambiguous
    ID.
    """
    family = (*routing.chosen, *routing.ambiguous, "unrouted")[0]
    return Occurrence(family, source, name, datetime.now(UTC), routing.ids, ambiguity=len(routing.ambiguous))


def log_routing_occurrence(repo: Repository, occurrence: Occurrence) -> None:
    if occurrence.capabilities or occurrence.ambiguity:
        # An agent in a read-only checkout still gets its instructions.
        with contextlib.suppress(InputError, OSError):
            log_occurrences(repo, [occurrence])


def get_repository_path(repo: Repository, path: str, start: Path) -> str:
    try:
        absolute_path = (start / path.replace("\\", "/")).resolve()
        # The trailing slash makes a directory match the globs for its contents.
        return absolute_path.relative_to(repo.root).as_posix() + ("/" if absolute_path.is_dir() else "")
    except (ValueError, RuntimeError, OSError) as error:
        fix = "give the path of a file in it, such as src/app.py"
        raise InputError("outside-repository", f'"{path}" is not a path in this repository', fix) from error
