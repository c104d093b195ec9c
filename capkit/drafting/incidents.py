"""Turn a stored episode into a guard: the user's task, and checks that fail the mistake and pass the fix."""

import contextlib
import functools
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from capkit.agents.answers import reports_commands
from capkit.agents.registry import get_build_target
from capkit.documents.typos import parse_user_document
from capkit.documents.yaml_parser import dump_yaml
from capkit.errors import CapkitError
from capkit.grading.command_patterns import AMBIGUOUS_PROGRAMS
from capkit.grading.derivation import derive_checks
from capkit.grading.evaluator import evaluate_rule
from capkit.grading.run import AgentRun, build_example_run
from capkit.grading.shell import parse_shell
from capkit.inbox.store import Episode, Filing
from capkit.library.capability import Check, list_leaf_checks
from capkit.redaction import redact, redact_and_elide
from capkit.scan.checks import SessionCheck, is_revealed_by
from capkit.scan.history import RepositoryHistory, clean_prompt, is_self_contained
from capkit.state.snapshot import Snapshot
from capkit.text.polarity import warns_against
from capkit.transcripts.corrections import is_correction
from capkit.transcripts.events import Event

type Action = Mapping[str, str]

_MAX_EXCERPT_MESSAGES = 4
_MAX_REPLY_LENGTH = 300
_EXCERPT_NOTICE = "The conversation continued as follows. The work that it mentions is not in the workspace yet."
_SUBCOMMAND = re.compile(r"[a-z][\w:-]*")


class _Incident(NamedTuple):
    # The messages before the mistake, starting with the user's task.
    messages: list[Event]
    mistake: list[Action]
    # Empty if the session ended before a fix.
    fix: list[Action]


def can_grade(snapshot: Snapshot, check: SessionCheck) -> bool:
    """Return whether a trial of every configured agent can decide `check`."""
    needs_commands = any(leaf.kind == "command" for leaf in list_leaf_checks([*check.when, *check.expect]))
    return agents_have_tools(snapshot) and (not needs_commands or _all_report_commands(snapshot))


def agents_have_tools(snapshot: Snapshot) -> bool:
    return all(map(get_build_target, snapshot.config.agents))


@functools.lru_cache(maxsize=1)
def _all_report_commands(snapshot: Snapshot) -> bool:
    return all(reports_commands(snapshot, spec) for spec in snapshot.config.agents)


def build_effort_check(run: AgentRun) -> dict[str, Any]:
    """Return a check that fails an idle agent on the task of `run`, which would otherwise pass every prohibition."""
    return {"diff": "**"} if run.changes else {"command": {"regex": r"\w"}}


def build_incident_guard(
    snapshot: Snapshot, episodes: Sequence[tuple[Filing, Episode]], lesson: str
) -> dict[str, Any] | None:
    """Return the fields of a guard for the latest of `episodes` that a check on the rule `lesson` can decide."""
    root = redact(str(snapshot.repo.root))
    for filing, episode in sorted(episodes, key=lambda pair: pair[0].seen, reverse=True):
        if not (incident := _split_episode(filing, episode, root)):
            continue
        for check in _iter_candidate_checks(incident, lesson, filing):
            examples, prompt = _select_examples(check, incident), _build_prompt(incident.messages, check, root)
            is_usable = is_self_contained(prompt) and not is_revealed_by(check, prompt)
            if not examples or not is_usable or not can_grade(snapshot, check):
                continue
            start_time = (episode.started or filing.seen).timestamp()
            commit = RepositoryHistory(snapshot.repo).find_start_commit(start_time, episode.commit)
            fields = {"prompt": prompt, **({"commit": commit} if commit else {}), **check.serialize_checks()}
            if not check.when and all(item.kind == "not" for item in check.expect):
                # This is not a `when` check, which would make `scan` apply the guard to other tasks.
                effort = build_effort_check(build_example_run(examples.get("fix", examples["mistake"])))
                fields["expect"] = [*fields["expect"], effort]
            # A recorded command may have characters that a guard file rejects as typos.
            with contextlib.suppress(CapkitError):
                parse_user_document(dump_yaml(fields | {"examples": examples}), "guard", "")
                return fields | {"examples": examples}
    return None


def _split_episode(filing: Filing, episode: Episode, root: str) -> _Incident | None:
    events = episode.events
    kinds = {"correction": ("user", "refusal"), "failed-check": ("run",)}.get(filing.kind, ())
    indexes = (i for i, event in enumerate(events) if event.kind in kinds and f"{event.location} (" in filing.source)
    index = next(indexes, 0)
    prompt_indexes = [position for position, event in enumerate(events) if event.kind == "user"]
    start = max((position for position in prompt_indexes if position < index), default=None)
    if start is None:
        return None
    end = min((position for position in prompt_indexes if position > index), default=len(events))
    messages = [event for event in events[prompt_indexes[0] : start + 1] if event.kind in ("user", "agent")]
    fix_events = [event for event in events[index + 1 : end] if event.kind != "refusal" and not event.failed]
    return _Incident(messages, _list_actions(events[start : index + 1], root), _list_actions(fix_events, root))


def _list_actions(events: Sequence[Event], root: str) -> list[Action]:
    """Return the commands and edits of `events`. A refused call counts, because nobody refuses it in a trial."""
    actions: list[Action] = []
    for event in events:
        is_path = event.target.startswith(("/", "~/")) and not event.target.removeprefix(root).count(" ")
        if event.kind == "edit" or (event.kind == "refusal" and is_path):
            edit = Event("edit", "", "", target=event.target, failed=event.failed, edits=event.edits)
            for change in AgentRun([edit], root_directories=[root]).changes:
                lines = {"added": "\n".join(change.added or ()), "removed": "\n".join(change.removed or ())}
                actions.append({"edit": change.path, **{key: text for key, text in lines.items() if text.strip()}})
        elif event.kind in ("run", "refusal") and event.target.strip():
            actions.append({"run": event.target})
    return actions


def _iter_candidate_checks(incident: _Incident, lesson: str, filing: Filing) -> Iterator[SessionCheck]:
    """Yield the checks that the prose of `lesson` and of the receipt implies, then one that contrasts the actions."""
    is_failure = filing.kind == "failed-check"
    # The note of a failure quotes a program's output, which states no rule.
    rule_texts = (lesson,) if is_failure else (lesson, filing.note)
    for text in rule_texts:
        for derived in derive_checks(f"{text}\n", include_advisory=True):
            yield SessionCheck(derived.when, derived.expect, "derived", derived.sentence)
    text = f"{lesson}\n{filing.note}"
    before = _find_named_actions(incident.mistake[-1:] if is_failure else incident.mistake, text)
    after = _find_named_actions(incident.fix, text)
    recommended = [
        check
        for name, check in after.items()
        if not any(f"{other} ".startswith(f"{name} ") for other in before) and not warns_against(text, name)
    ]
    # A command that failed is a mistake only if another one took its place.
    is_replaced = is_failure and bool(recommended) and len(before) == 1
    forbidden = [
        check
        for name, check in before.items()
        if name not in after and (is_replaced or any(warns_against(rule_text, name) for rule_text in rule_texts))
    ]
    if expect := (*(Check("not", {check.kind: check.value}) for check in forbidden), *recommended[:1]):
        yield SessionCheck((), expect, "derived", lesson)


def _find_named_actions(actions: Sequence[Action], text: str) -> dict[str, Check]:
    """Return a check for each command and file of `actions` that `text` names, keyed by the most specific such name."""

    def is_named(name: str) -> bool:
        if name in AMBIGUOUS_PROGRAMS:
            return f"`{name}`" in text
        return re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text) is not None

    options = [_list_path_checks(action["edit"]) for action in actions if "edit" in action]
    commands = (command for action in actions if "run" in action for command in parse_shell(action["run"]).commands)
    options += [_list_command_checks(command.words) for command in commands]
    return {name: checks[name] for checks in options if (name := next(filter(is_named, checks), None))}


def _list_path_checks(path: str) -> dict[str, Check]:
    """Return a check for the file `path` and for each directory above it, keyed by how a person would name it."""
    directories = (path.rsplit("/", count)[0] for count in range(1, path.count("/") + 1))
    return {posixpath.basename(path): Check("diff", path)} | {f"{name}/": Check("diff", name) for name in directories}


def _list_command_checks(words: Sequence[str]) -> dict[str, Check]:
    """Return a check for the program of `words` with two subcommands, with one, and with none."""
    if not words or not re.fullmatch(r"[\w./-]+", words[0]):
        return {}
    patterns = (" ".join(words[:count]) for count in (3, 2, 1) if all(map(_SUBCOMMAND.fullmatch, words[1:count])))
    return {pattern: Check("command", pattern) for pattern in patterns}


def _select_examples(check: SessionCheck, incident: _Incident) -> dict[str, list[Action]] | None:
    """Return the fewest actions that show the mistake and the fix, or None if `check` misclassifies either."""

    def has_outcome(expected: str, actions: Sequence[Action]) -> bool:
        outcome = evaluate_rule(check.when, check.expect, build_example_run(actions)).outcome
        return bool(actions) and outcome == expected

    is_mistake, is_fix = functools.partial(has_outcome, "violated"), functools.partial(has_outcome, "followed")
    # A fix that supplies an omitted step completes the mistaken attempt, instead of replacing it.
    fix = next(filter(is_fix, (incident.fix, [*incident.fix, *incident.mistake])), None)
    # An episode ends a few events after the correction, so it may have no action that the check applies to.
    if not is_mistake(incident.mistake) or (not fix and is_mistake(incident.fix)):
        return None
    failed_check = evaluate_rule(check.when, check.expect, build_example_run(incident.mistake)).check

    def fails_same_check(actions: Sequence[Action]) -> bool:
        return is_mistake(actions) and evaluate_rule((), check.expect, build_example_run(actions)).check == failed_check

    mistake = _minimize_actions(incident.mistake, fails_same_check)
    return {"mistake": mistake, **({"fix": _minimize_actions(fix, is_fix)} if fix else {})}


def _minimize_actions(actions: Sequence[Action], is_sufficient: Callable[[Sequence[Action]], bool]) -> list[Action]:
    """Drop the actions and lines that `is_sufficient` does not need, because the rest is committed."""
    kept = list(actions)
    for index in reversed(range(len(kept))):
        action = kept[index]
        reductions: list[list[Action]] = [[]]
        if path := action.get("edit"):
            lines = [(key, line) for key in ("added", "removed") for line in action.get(key, "").splitlines()]
            reductions.append([{"edit": path}])
            reductions.extend([{"edit": path, key: line}] for key, line in lines if line.strip())
        kept = next(filter(is_sufficient, ([*kept[:index], *item, *kept[index + 1 :]] for item in reductions)), kept)
    return kept


def _build_prompt(messages: Sequence[Event], check: SessionCheck, root: str) -> str:
    """Return the task and the last messages before the mistake, without corrections and hints at `check`.

    Paths under `root` become relative, because another clone has another root.
    """
    task, *later = messages
    kept = [
        event
        for event in later
        if not (is_correction(event.text) if event.kind == "user" else not is_self_contained(event.text))
        and not is_revealed_by(check, event.text)
    ]
    while kept and kept[-1].kind != "user":
        kept.pop()
    lines = [
        f"User: {event.text}" if event.kind == "user" else f"Agent: {redact_and_elide(event.text, _MAX_REPLY_LENGTH)}"
        for event in kept[-_MAX_EXCERPT_MESSAGES:]
    ]
    return clean_prompt("\n\n".join([task.text, *([_EXCERPT_NOTICE, *lines] if lines else [])]), [root])
