"""Select the checks that `scan` evaluates for a rule, and save them as an editable monitor."""

import contextlib
import functools
import json
import posixpath
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from capkit.documents.encoding import decode_lenient
from capkit.documents.yaml_parser import dump_yaml
from capkit.errors import InputError, RefusedError
from capkit.git.repository import Repository
from capkit.git.tree import EXECUTABLE, FILE, Tree, read_head_tree
from capkit.grading.derivation import derive_checks
from capkit.grading.evaluator import find_check_errors, is_event_check
from capkit.library.capability import Check, Guard, list_leaf_checks, parse_guard
from capkit.redaction import redact
from capkit.scan.rules import InstructionRule, TextFragment, split_fragments
from capkit.storage import hash_json, write_atomically
from capkit.text.sentences import CODE_SPAN, WORD

type CheckOrigin = Literal["derived", "guard", "saved", "draft"]

_TASK_RUNNERS = ("make", "just", "npm", "pnpm", "yarn", "bun")
# A target or recipe, with its prerequisites and its indented body.
_MAKE_TARGET = re.compile(r"(?m)^@?(\w[\w.-]*)[^:=\n]*:(?!=)(.*(?:\n[ \t].*)*)")
_COMMAND_WORD = re.compile(r"\w(?:[\w.:-]*\w)?")
_MAX_SCRIPT_BYTES = 64 * 1024


@dataclass(frozen=True, slots=True)
class SessionCheck:
    when: tuple[Check, ...]
    expect: tuple[Check, ...]
    origin: CheckOrigin
    # The part of the rule that it checks. The check applies from the commit that added this text.
    sentence: str
    # The globs that the rule is limited to.
    paths: tuple[str, ...] = ()
    # Matches the project's tasks and scripts that may run the required command, which a session does not record.
    wrapper_regex: str = ""

    def serialize_checks(self) -> dict[str, list[dict[str, Any]]]:
        """Return `when` and `expect` as they are written in a guard file."""
        stages = {"when": self.when, "expect": self.expect}
        return {key: [{check.kind: check.value} for check in checks] for key, checks in stages.items() if checks}

    def redact_checks(self) -> dict[str, Any]:
        """Return `serialize_checks` with every string redacted, for output."""
        return {key: _redact_strings(checks) for key, checks in self.serialize_checks().items()}

    def format_checks(self) -> str:
        """Return `when` and `expect` on one line, as redacted JSON, which is also valid in a guard file."""
        return json.dumps(self.redact_checks(), ensure_ascii=False)

    @property
    def key(self) -> str:
        """The same for all checks that give the same outcome on every session."""
        return hash_json([self.serialize_checks(), self.paths, self.wrapper_regex])


def _redact_strings(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _redact_strings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_redact_strings, value))
    return redact(value) if isinstance(value, str) else value


def is_revealed_by(check: SessionCheck, prompt: str) -> bool:
    """Return whether `prompt` states the rule of `check`, or names a command, file or code that it is about."""
    prompt_words = set(_split_words(prompt))
    names = [span[2] for span in CODE_SPAN.finditer(check.sentence)]
    triggers = []
    for leaf in list_leaf_checks(check.expect):
        options = leaf.value if isinstance(leaf.value, Mapping) else {"matches": leaf.value, "path": leaf.value}
        if leaf.kind == "command":
            names += [] if "regex" in options else [options["matches"]]
            triggers += [options.get("before", "")]
        elif options.keys().isdisjoint(("added", "removed")):
            # The last name of the glob's first alternative, such as `CHANGELOG` or `test`.
            names += WORD.findall(re.split(r"[,.]", options.get("path", ""))[0])[-1:]
    # A task must name its trigger, as in "commit it", and may name the file that a condition is about.
    conditions = json.dumps([item.value for item in check.when if item.kind != "any_of"] + triggers)
    hints = (set(_split_words(name)) - {"git"} for name in [*names, check.sentence] if f'"{name}"' not in conditions)
    return any(words and words <= prompt_words for words in hints)


def _split_words(text: str) -> list[str]:
    return [word.removesuffix("s") for word in re.findall(r"\w+", text.lower())]


def list_project_commands(tree: Tree) -> frozenset[str]:
    return frozenset(
        prefix + path for path, blob in tree.files.items() if blob.mode == EXECUTABLE for prefix in ("", "./")
    )


def add_wrapper_commands(repo: Repository, checks: Sequence[SessionCheck]) -> list[SessionCheck]:
    """Set `wrapper_regex` on each derived check whose required command is named by a committed task or script."""
    read_wrappers = functools.cache(lambda: _read_wrappers(read_head_tree(repo)))
    updated = []
    for check in checks:
        required = (item for item in check.expect if item.kind != "not" and check.origin == "derived")
        values = (leaf.value for leaf in list_leaf_checks(tuple(required)) if leaf.kind == "command")
        patterns = (value.get("matches", "") if isinstance(value, Mapping) else value for value in values)
        word_sets = (set(_COMMAND_WORD.findall(pattern)) - {*_TASK_RUNNERS, "run"} for pattern in patterns)
        pending, regexes = list(filter(None, word_sets)), set()
        for words in pending:
            for wrapper in read_wrappers():
                if words <= wrapper.words and {wrapper.name} not in pending:
                    pending.append({wrapper.name})
                    regexes.add(wrapper.regex)
        updated.append(replace(check, wrapper_regex="|".join(sorted(regexes))))
    return updated


class _Wrapper(NamedTuple):
    name: str
    # Matches a command that starts it.
    regex: str
    words: frozenset[str]


def _read_wrappers(tree: Tree) -> list[_Wrapper]:
    """Return the Make targets, just recipes, package scripts and script files of `tree`."""
    manifests = ("makefile", "gnumakefile", "justfile", "package.json")
    paths = [
        path
        for path, blob in tree.files.items()
        if blob.mode == EXECUTABLE or (blob.mode == FILE and (path.lower() in manifests or path.endswith(".sh")))
    ]
    wrappers = []
    sizes = tree.get_sizes(paths)
    for path, content in tree.read_many(path for path in paths if sizes[path] <= _MAX_SCRIPT_BYTES).items():
        text, bodies = re.sub(r"(?m)(?:^|\s)#.*", "", decode_lenient(content)), {}
        launcher = rf"^(?:{'|'.join(_TASK_RUNNERS)})(?: .*)? "
        if path == "package.json":
            with contextlib.suppress(ValueError, LookupError, TypeError):
                bodies = dict(json.loads(content)["scripts"])
        elif path.lower() in manifests:
            bodies = dict(_MAKE_TARGET.findall(text))
        else:
            bodies, launcher = {posixpath.basename(path): text}, r"^(?:(?:\w*sh|python3?|node) )?(?:\S*/)?"
        wrappers += [
            _Wrapper(name, f"{launcher}{re.escape(name)}(?: |$)", frozenset(_COMMAND_WORD.findall(str(body))))
            for name, body in bodies.items()
        ]
    return wrappers


def select_checks(
    repo: Repository, rule: InstructionRule, project_commands: Container[str], *, include_advisory: bool = False
) -> list[SessionCheck]:
    """Return the saved monitors of `rule`, or else its guards that apply to sessions.

    Checks are derived for the sentences that those guards do not cover. See `derive_checks` for `include_advisory`.
    """
    saved = [convert_guard(guard, rule, "draft" if guard.is_draft else "saved") for guard in _read_monitors(repo, rule)]
    guards = (*rule.capability.guards, *rule.capability.monitors) if rule.capability else ()
    guards = tuple(filter(_applies_to_sessions, guards))
    checks = saved or [convert_guard(guard, rule, "guard") for guard in guards]
    if saved or not all(guard.covers for guard in guards):
        return checks
    covered = {quotation for guard in guards for quotation in guard.covers}
    derived = _derive_rule_checks(rule, project_commands, include_advisory=include_advisory)
    return [*checks, *(check for check in derived if check.sentence not in covered)]


def _applies_to_sessions(guard: Guard) -> bool:
    """Without a `when` of its own, the checks of a guard with a prompt are valid for that prompt only."""
    checks = (*guard.own_when, *guard.expect)
    is_general = bool(guard.own_when) and all(is_event_check(check.kind, check.value) for check in checks)
    return guard.kind == "monitor" or (guard.kind == "guard" and is_general and not guard.is_draft)


def convert_guard(guard: Guard, rule: InstructionRule, origin: CheckOrigin) -> SessionCheck:
    return SessionCheck(guard.own_when, guard.expect, origin, (*guard.covers, rule.text)[0], rule.scope.paths)


def _derive_rule_checks(
    rule: InstructionRule, project_commands: Container[str], *, include_advisory: bool
) -> Iterator[SessionCheck]:
    # A session does not show whether an on-demand rule applied, and an agent may disregard advice.
    if rule.scope.load == "on-demand" or (rule.capability and rule.capability.authority == "advice"):
        return
    is_multiline = rule.capability is not None and "\n" in rule.text
    for fragment in split_fragments(rule.text) if is_multiline else [TextFragment(1, rule.text)]:
        headings = (*rule.headings, *fragment.headings)
        for derived in derive_checks(
            f"{fragment.text}\n", headings, project_commands, include_advisory=include_advisory
        ):
            when, expect = (
                tuple(Check(check.kind, _prefix_globs(check.value, rule.directory)) for check in checks)
                for checks in (derived.when, derived.expect)
            )
            yield SessionCheck(when, expect, "derived", derived.sentence, rule.scope.paths)


def _prefix_globs(value: Any, directory: str) -> Any:
    """Make each `path` in the check `value` start at the repository root instead of at `directory`."""
    if isinstance(value, list):
        return [_prefix_globs(item, directory) for item in value]
    if not isinstance(value, dict):
        return value
    prefixed = {key: _prefix_globs(item, directory) for key, item in value.items()}
    if "path" in value and not value["path"].startswith(f"{directory}/"):
        prefixed["path"] = posixpath.join(directory, value["path"])
    return prefixed


def get_monitor_directory(repo: Repository, rule_id: str) -> Path:
    return repo.state_directory / "monitors" / rule_id


def _read_monitors(repo: Repository, rule: InstructionRule) -> Iterator[Guard]:
    """Yield the saved monitors of `rule`, except those that quote text which the rule no longer contains."""
    directory = get_monitor_directory(repo, rule.id)
    for path in sorted(directory.glob("*.yaml")) if directory.is_dir() else ():
        guard = parse_monitor(path.read_bytes(), str(path))
        if all(" ".join(quotation.split()) in " ".join(rule.text.split()) for quotation in guard.covers):
            yield guard


def parse_monitor(data: bytes, path: str) -> Guard:
    """Parse the guard file `data`. Raise `InputError` at `path` if a check cannot be evaluated on a session."""
    guard = parse_guard("", path, data, {}, path=path)
    for check in (*guard.when, *guard.expect):
        if not is_event_check(check.kind, check.value):
            problem = f"a recorded session cannot decide this `{check.kind}` check"
            raise InputError("bad-monitor", problem, "use `command` and `diff` checks", path=path, line=check.line)
        for rule_id, problem, fix in find_check_errors(check.kind, check.value):
            raise InputError(rule_id, problem, fix, path=path, line=check.line)
    return guard


def save_checks(repo: Repository, rule: InstructionRule, checks: Sequence[SessionCheck]) -> list[Path]:
    """Write each of `checks` as a monitor, or a template if there is none. Never overwrite a file."""
    documents = [{"covers": [check.sentence], **check.serialize_checks()} for check in checks]
    template = {"covers": [rule.text], "expect": [{"not": {"command": "PROGRAM ARGUMENT"}}]}
    return write_monitors(repo, rule, [render_monitor(document) for document in documents or [template]])


def render_monitor(document: Mapping[str, Any]) -> bytes:
    return dump_yaml({"kind": "monitor", **document}).encode()


def write_monitors(repo: Repository, rule: InstructionRule, contents: Sequence[bytes]) -> list[Path]:
    directory = get_monitor_directory(repo, rule.id)
    if existing := sorted(directory.glob("*.yaml")):
        raise RefusedError("exists", f"{rule.id} already has the monitor {existing[0]}", "edit or delete that file")
    paths = [directory / f"monitor-{number}.yaml" for number in range(1, len(contents) + 1)]
    for path, content in zip(paths, contents, strict=True):
        write_atomically(path, content)
    return paths
