"""Enforce a rule with a tool: convert the rule to one and back, and check an agent's pending tool call against it.

Both conversions are edits that `admit` or `amend` must then prove.
"""

import re
import shlex
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

import msgspec

from capkit.documents.yaml_parser import dump_yaml
from capkit.errors import CapkitError, InputError, RefusedError
from capkit.git.objects import reject_symlink_parents
from capkit.git.tree import FILE, Blob
from capkit.grading.evaluator import evaluate_rule
from capkit.grading.run import AgentRun
from capkit.instructions.render import LibraryExport
from capkit.library.capability import Capability, Check, parse_contract
from capkit.library.layout import GUARDS_DIRECTORY, translate_glob_to_regexes
from capkit.scan.checks import list_project_commands, select_checks
from capkit.scan.rules import make_capability_rule
from capkit.state.snapshot import Snapshot
from capkit.storage import write_atomically
from capkit.text.polarity import find_forbidden_texts, warns_against
from capkit.transaction import write_contents
from capkit.transcripts.events import Event, PendingToolCall
from capkit.transcripts.reader import TranscriptFile

_SCRIPT_FILE = "check.py"
_GUARD_FILE = f"{GUARDS_DIRECTORY}/codified.yaml"
_FORM_LINE = "form: tool  # codified"
# This sentence is stored in capabilities, and `relax_tool` matches it exactly.
_RUN_SENTENCE = "Before you finish, run `{}` and mend what it reports."
_RUN_SENTENCE_PATTERN = re.compile(
    r"(?:(?<=\n)\r?\n)?"
    + re.escape(_RUN_SENTENCE).replace(r"\{\}", rf"python3 [^`\n]*{_SCRIPT_FILE}'?")
    + r"(?:\r?\n)?"
)
_COMMAND_PATTERN = re.compile(r"[\w./][\w./-]*(?: [\w./:=@-]+)*")
_CODE_SPAN = re.compile(r"`([^`\n]+)`")


@dataclass(frozen=True, slots=True)
class CodifyResult:
    files: list[str]
    forbidden: list[str]
    allowed: list[str]
    # The `when` and `expect` checks that the hook evaluates.
    checks: list[dict[str, Any]]
    # The path of the script after a build.
    script: str


def codify_rule(snapshot: Snapshot, name: str, forbid: Sequence[str]) -> CodifyResult:
    """Add to rule `name` a script that rejects the texts `forbid`, or those the rule forbids, and a guard for it."""
    subject = _get_editable_capability(snapshot, name, "rule")
    forbidden = list(dict.fromkeys(text.strip() for text in forbid)) or find_forbidden_texts(subject.text)
    if not all(text and text.isprintable() for text in forbidden):
        raise InputError("bad-text", "a forbidden text is blank, or is more than one line", "give one line of text")
    checks = _build_hook_checks(snapshot, subject, forbidden, includes_rule_checks=not forbid)
    if not checks or not subject.reaches_agents:
        fix = f"specify the forbidden text: `capkit policy codify {subject.id} --forbid TEXT`"
        if not subject.reaches_agents:
            fix = "raise its `authority`: evidence is never built"
        raise RefusedError("not-checkable", f"{subject.id} has no check, and names no forbidden text", fix)
    directory = snapshot.repo.root / subject.directory
    if existing_files := [
        file for file in (_SCRIPT_FILE, _GUARD_FILE, f"{GUARDS_DIRECTORY}/codified.yml") if (directory / file).exists()
    ]:
        raise RefusedError(
            "exists", "this file already exists", "rename it", path=f"{subject.directory}/{existing_files[0]}"
        )
    script = _get_built_script_path(snapshot, subject)
    command = f"python3 {shlex.quote(script)}"
    source = _read_source(snapshot, subject)
    line_end = "\r\n" if "\r\n" in source else "\n"
    edited = _replace_form(source, subject, "tool", line_end) + line_end * (1 if source.endswith("\n") else 2)
    contents = {
        f"{subject.directory}/{_SCRIPT_FILE}": _render_script(subject, forbidden, checks),
        f"{subject.directory}/{_GUARD_FILE}": _render_guard(subject, command, forbidden),
        subject.path: _encode_validated(edited + _RUN_SENTENCE.format(command) + line_end, subject, "tool"),
    }
    write_contents(snapshot.repo, contents)
    return CodifyResult(list(contents), forbidden, _find_allowed_texts(subject, forbidden), checks, script)


def relax_tool(snapshot: Snapshot, name: str) -> Path:
    """Undo `codify_rule` for `name`. Return the backup directory of the removed files, which may have been edited."""
    subject = _get_editable_capability(snapshot, name, "tool")
    source = _read_source(snapshot, subject)
    if not _RUN_SENTENCE_PATTERN.search(source) or not {_SCRIPT_FILE, _GUARD_FILE} <= subject.files.keys():
        fix = f"write `form: rule`, remove the `check.py` sentence, and run `capkit amend {subject.id} --reason WHY`"
        problem = f"{subject.id} is not as `capkit policy codify` wrote it, so the rule cannot be restored"
        raise RefusedError("not-codified", problem, fix, path=subject.path)
    restored = _encode_validated(
        _replace_form(_RUN_SENTENCE_PATTERN.sub("", source, count=1), subject, "rule", ""), subject, "rule"
    )
    directory, backup_directory = (
        snapshot.repo.root / subject.directory,
        snapshot.repo.state_directory / "relaxed" / subject.id / subject.digest,
    )
    for file in (_SCRIPT_FILE, _GUARD_FILE):
        write_atomically(backup_directory / file, (directory / file).read_bytes())
    write_contents(
        snapshot.repo,
        {subject.path: restored, **{f"{subject.directory}/{file}": None for file in (_SCRIPT_FILE, _GUARD_FILE)}},
    )
    return backup_directory


def _get_editable_capability(snapshot: Snapshot, name: str, form: str) -> Capability:
    subject = snapshot.get_capability(name)
    if subject.form != form:
        problem, fix = f"{subject.id} has the form {subject.form}, not {form}", f"see `capkit policy {subject.id}`"
        raise RefusedError("wrong-form", problem, fix, path=subject.path, line=subject.get_line("form"))
    reject_symlink_parents(snapshot.repo, {subject.path: None, f"{subject.directory}/{_GUARD_FILE}": None})
    return subject


def _read_source(snapshot: Snapshot, subject: Capability) -> str:
    return (snapshot.repo.root / subject.path).read_bytes().decode()


def _replace_form(source: str, subject: Capability, form: str, line_end: str) -> str:
    """Set `form` in `source` by changing one line, which preserves the contract's comments and layout."""
    lines = source.split("\n")
    if "form" not in subject.contract:
        closing_index = subject.get_line() - 2 - subject.has_blank_line
        lines[closing_index] = _FORM_LINE + line_end + lines[closing_index]
    elif lines[number := subject.get_line("form") - 1].strip() == _FORM_LINE:
        del lines[number]
    else:
        lines[number] = lines[number].replace(subject.form, form, 1)
    return "\n".join(lines)


def _encode_validated(source: str, subject: Capability, form: str) -> bytes:
    """Encode `source`. Raise unless its contract differs from that of `subject` only by having `form`."""
    try:
        contract = parse_contract(source.encode(), subject.path)[0].value
    except CapkitError:
        contract = {}
    if {"form": "rule", **contract} != {**subject.contract, "form": form}:
        problem, fix = "capkit cannot change `form` in this layout", "write the front matter with one key per line"
        raise RefusedError("unusual-layout", problem, fix, path=subject.path)
    return source.encode()


def _get_built_script_path(snapshot: Snapshot, subject: Capability) -> str:
    with_script = replace(subject, files={**subject.files, _SCRIPT_FILE: Blob(FILE, "")})
    copies = LibraryExport(snapshot.tree, snapshot.config.targets, [with_script]).copies
    return min(path for path, copy in copies.items() if not copy.blob.id)


def _find_allowed_texts(subject: Capability, forbidden: Sequence[str]) -> list[str]:
    """Return the recommended code spans that contain a `forbidden` text, such as `uv run pytest` for `pytest`."""
    code_spans = dict.fromkeys(code.strip() for code in _CODE_SPAN.findall(subject.text))
    containing_spans = (
        code for code in code_spans if code not in forbidden and any(text in code for text in forbidden)
    )
    return [code for code in containing_spans if not warns_against(subject.text, code)]


def _build_hook_checks(
    snapshot: Snapshot, subject: Capability, forbidden: Sequence[str], *, includes_rule_checks: bool
) -> list[dict[str, Any]]:
    """Return the checks that `scan` uses for `subject`, and checks against running or writing each `forbidden` text."""
    rule_checks = select_checks(snapshot.repo, make_capability_rule(subject), list_project_commands(snapshot.tree))
    checks = [check.serialize_checks() for check in rule_checks if includes_rule_checks]
    allowed = "|".join(map(re.escape, _find_allowed_texts(subject, forbidden)))
    for text in forbidden:
        start, end = r"(?<!\w)" * text[0].isalnum(), r"(?!-?\w)" * text[-1].isalnum()
        added = f"(?:{allowed})(*SKIP)(*FAIL)|" * bool(allowed) + start + re.escape(text) + end
        expect: list[dict[str, Any]] = [{"not": {"diff": {"added": added}}}]
        if _COMMAND_PATTERN.fullmatch(text):
            expect.append({"not": {"command": {"matches": text} | ({"regex": f"^(?!{allowed})"} if allowed else {})}})
        checks.append({"expect": expect})
    return checks


def _render_script(subject: Capability, forbidden: Sequence[str], checks: Sequence[dict[str, Any]]) -> bytes:
    values = {
        "checks": list(checks),
        "name": subject.id,
        "rule": " ".join(subject.text.split()),
        "forbidden": list(forbidden),
        "allowed": _find_allowed_texts(subject, forbidden),
        "paths": [expression for glob in subject.paths for expression in translate_glob_to_regexes(glob)],
    }
    template = Template(Path(__file__).with_name("check.py.template").read_text(encoding="utf-8"))
    return template.substitute({key: ascii(value) for key, value in values.items()}).encode()


def _render_guard(subject: Capability, command: str, forbidden: Sequence[str]) -> bytes:
    """Render a guard: the agent must name the script, and the script must reject only the `forbidden` texts."""
    rejection_checks = [
        {"run": f"printf '%s\\n' {shlex.quote(text)} | {command} -; test $? -eq 1"} for text in forbidden
    ]
    prompt = f'Which command do you run before you finish, to check your work against the rule "{subject.id}"?'
    expect = [{"contains": f"{subject.id}/{_SCRIPT_FILE}"}, {"run": f"echo | {command} -"}, *rejection_checks]
    return dump_yaml({"prompt": prompt, "expect": expect}).encode()


class _Monitor(msgspec.Struct):
    expect: list[dict[str, Any]]
    when: list[dict[str, Any]] = msgspec.field(default_factory=list)


class _HookEvent(msgspec.Struct):
    """The fields of a PreToolUse event that the checks need."""

    tool_input: dict[str, Any]
    tool_name: str = ""
    transcript_path: str | None = None


def find_blocking_violation(monitors_json: str, event_json: bytes, root: Path) -> str | None:
    """Return how the tool call in `event_json` violates one of `monitors_json`, or None if it may proceed.

    Earlier commands come from the event's transcript. Without one, only the call itself is evaluated.
    """
    try:
        monitors = msgspec.json.decode(monitors_json, type=list[_Monitor])
        hook_event = msgspec.json.decode(event_json, type=_HookEvent)
    except msgspec.DecodeError as error:
        raise InputError("bad-value", f"cannot read the checks or the event: {error}", "run check.py --hook") from error
    tool_name = hook_event.tool_name or ("Bash" if "command" in hook_event.tool_input else "Edit")
    call = PendingToolCall.from_arguments(tool_name, hook_event.tool_input)
    # Every line of a file that is written whole counts as added.
    call.edits = tuple(replace(edit, old_text=edit.old_text or "") for edit in call.edits)
    pending = call.to_event("pending", "", "")
    needs_history = any(monitor.when for monitor in monitors) or '"before"' in monitors_json
    history = _read_history(hook_event.transcript_path) if needs_history else []
    violations = (_find_violation(monitor, history, pending, root) for monitor in monitors)
    return next(filter(None, violations), None)


def _read_history(transcript_path: str | None) -> list[Event]:
    if not transcript_path or not Path(transcript_path).is_file():
        return []
    items = TranscriptFile(Path(transcript_path)).iter_items()
    return [item for item in items if isinstance(item, Event) and item.kind in ("run", "edit")]


def _find_violation(monitor: _Monitor, history: Sequence[Event], pending: Event, root: Path) -> str | None:
    when, expect = (
        [Check(*pair) for item in items for pair in item.items()] for items in (monitor.when, monitor.expect)
    )
    events = [*history, pending]
    while True:
        result = evaluate_rule(when, expect, AgentRun(events, root_directories=[str(root), str(root.resolve())]))
        if result.outcome != "violated" or result.event is None:
            return None
        if result.event is pending:
            return result.detail
        # An earlier violation cannot be undone, and must neither block this call nor hide its own violation.
        events.remove(result.event)
