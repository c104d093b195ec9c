"""Convert the evals of imported skills to guards: skill-creator evals and `claude plugin eval` cases."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from capkit.documents.encoding import decode_text
from capkit.documents.yaml_parser import dump_yaml, parse_yaml
from capkit.errors import CapkitError, Finding, InputError, filter_blocking
from capkit.git.tree import Blob, Tree
from capkit.importer.sources import ImportSource
from capkit.instructions.front_matter import parse_front_matter, split_front_matter
from capkit.instructions.locations import SKILL_EVALS_PATTERN
from capkit.instructions.splitter import generate_id_candidates
from capkit.library.capability import Capability, parse_guard
from capkit.library.layout import CONFIG_FILE, GUARDS_DIRECTORY, get_capability_directory
from capkit.replay.guard_lint import lint_guards
from capkit.state.snapshot import Snapshot

_CASE = re.compile(r"(?P<root>(?:.*/)?)evals/(?P<case>.+)/(?:prompt\.md|case\.yaml)")


@dataclass(frozen=True, slots=True)
class EvalCase:
    name: str
    source: str
    # The fields of a guard file.
    guard: Mapping[str, Any]
    # The path in the tree of each workspace file, by name.
    fixture: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class SkippedEval:
    source: str
    reason: str


class _UnsupportedEvalError(Exception):
    """An eval has no equivalent guard. A partial guard could retire a skill that the complete eval would keep."""


def read_skill_evals(tree: Tree, bundled: Mapping[str, str]) -> Iterator[EvalCase | SkippedEval]:
    """Yield a skill's skill-creator evals. `bundled` maps each name in the skill's directory to its path in `tree`."""
    for name, path in sorted(bundled.items()):
        if not re.fullmatch(SKILL_EVALS_PATTERN, name):
            continue
        try:
            document = json.loads(decode_text(tree.read(path), path))
        except ValueError, RecursionError, InputError:
            yield SkippedEval(path, "it is not valid JSON")
            continue
        items = document.get("evals") if isinstance(document, dict) else document
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            yield SkippedEval(path, "it is not in skill-creator's format")
            continue
        for number, item in enumerate(items, 1):
            try:
                yield _convert_creator_eval(item, number, path, bundled)
            except _UnsupportedEvalError as error:
                yield SkippedEval(path, f"eval {item.get('id', number)}: {error}")


def _convert_creator_eval(item: dict[str, Any], number: int, path: str, bundled: Mapping[str, str]) -> EvalCase:
    if isinstance(item.get("query"), str) and isinstance(item.get("should_trigger"), bool):
        guard = {"kind": "trigger", "prompt": item["query"], "selected": item["should_trigger"]}
        return EvalCase(f"trigger-{number}", path, guard)
    expectations = _coerce_to_list(item.get("expectations") or item.get("assertions") or item.get("expected_output"))
    rubrics = [rubric.get("text") if isinstance(rubric, dict) else rubric for rubric in expectations]
    if not rubrics or not all(isinstance(text, str) for text in [item.get("prompt"), *rubrics]):
        raise _UnsupportedEvalError("it needs a prompt and textual expectations")
    names = [posixpath.normpath(str(name)) for name in _coerce_to_list(item.get("files"))]
    if missing := [name for name in names if name not in bundled]:
        raise _UnsupportedEvalError(f"its file {missing[0]} is not in the skill's directory")
    guard = {"prompt": item["prompt"], "expect": [{"judge": rubric} for rubric in rubrics]}
    label = item["id"] if isinstance(item.get("id"), int) else number
    return EvalCase(f"eval-{label}", path, guard, {name: bundled[name] for name in names})


def read_plugin_evals(tree: Tree, skill_directories: list[str]) -> Iterator[tuple[str | None, EvalCase | SkippedEval]]:
    """Yield each eval case of the plugins that contain `skill_directories`, with the directory of the tested skill."""
    case_keys = {
        (case["root"], case["case"]): None
        for path in tree.files
        if "evals/" in path and (case := _CASE.fullmatch(path))
    }
    for root, name in case_keys:
        source = f"{root}evals/{name}"
        if not (skills := [directory for directory in skill_directories if f"{directory}/".startswith(root)]):
            continue
        try:
            prompt, graders = _read_case(tree, source)
            skill = _find_tested_skill(skills, name, graders)
            for guard in _convert_plugin_case(name.replace("/", "-"), source, prompt, graders):
                yield skill, guard
        except (_UnsupportedEvalError, InputError) as error:
            yield None, SkippedEval(source, str(error))


def _read_case(tree: Tree, directory: str) -> tuple[str, list[dict[str, Any]]]:
    def read_case_file(name: str) -> str:
        path = f"{directory}/{name}"
        return decode_text(tree.read(path), path) if path in tree.files else ""

    case = parse_yaml(read_case_file("case.yaml"), f"{directory}/case.yaml").value or {}
    front_matter, prompt = split_front_matter(read_case_file("prompt.md"))
    if not isinstance(case, dict) or not isinstance(execution := case.get("execution") or {}, dict):
        raise _UnsupportedEvalError("its case.yaml is not a plugin eval case")
    settings = {**case, **execution, **parse_front_matter(front_matter)}
    if unsupported_keys := [key for key in ("context", "env", "append_system_prompt") if settings.get(key)]:
        raise _UnsupportedEvalError(f"a guard has no `{unsupported_keys[0]}`")
    graders = [grader for grader in _coerce_to_list(case.get("graders")) if isinstance(grader, dict)]
    for path in sorted(tree.list_files_under(f"{directory}/graders")):
        front_matter, criteria = split_front_matter(read_case_file(path.removeprefix(f"{directory}/")))
        graders.append({"criteria": criteria.strip(), **parse_front_matter(front_matter)})
    return prompt.strip() or str(execution.get("prompt") or ""), graders


def _find_tested_skill(skills: list[str], case: str, graders: list[dict[str, Any]]) -> str:
    search_text = " ".join(
        [case, *(str(grader.get("input_match")) for grader in graders if grader.get("tool") == "Skill")]
    )
    matches = (
        skills
        if len(skills) == 1
        else [directory for directory in skills if posixpath.basename(directory) in search_text]
    )
    if not matches:
        raise _UnsupportedEvalError("it does not identify which of the plugin's skills it tests")
    return max(matches, key=len)


def _convert_plugin_case(name: str, source: str, prompt: str, graders: list[dict[str, Any]]) -> list[EvalCase]:
    cases, checks = [], []
    for grader in graders:
        if grader.get("tool") == "Skill":
            trigger = {"kind": "trigger", "prompt": prompt, "selected": grader.get("max") != "0"}
            cases = [EvalCase(f"{name}-trigger", source, trigger)]
        elif grader.get("arm") != "with-only":
            checks.append(_convert_grader(grader))
    guard = {"prompt": prompt, "workspace": "empty", "expect": checks}
    return [EvalCase(name, source, guard), *cases] if checks else cases


def _convert_grader(grader: dict[str, Any]) -> dict[str, Any]:
    kind, target = grader.get("type"), grader.get("target") or grader.get("focus") or "last_message"
    if kind == "llm" and target == "last_message":
        return {"judge": str(grader.get("criteria") or "")}
    if kind == "regex" and target == "last_message":
        return {"regex": _translate_pattern(grader)}
    if kind == "regex" and isinstance(target, dict):
        return {"file": {"path": str(target.get("path")), "regex": _translate_pattern(grader)}}
    if kind == "file_exists" and not re.search(r"[*?\[{]", path := str(grader.get("path"))):
        return {"file": {"path": path, "exists": grader.get("exists") != "false"}}
    is_literal = not re.search(r"[\\^$*+?()\[\]{}|]", input_pattern := str(grader.get("input_match") or ""))
    if kind == "tool_used" and is_literal and grader.get("min", "1") == "1" and "max" not in grader:
        return {
            "tool_called": {"name": str(grader.get("tool")), **({"contains": input_pattern} if input_pattern else {})}
        }
    raise _UnsupportedEvalError(f"no check is equivalent to its `{kind}` grader")


def _translate_pattern(grader: dict[str, Any]) -> str:
    """Translate the JavaScript regular expression of `grader` to Python syntax."""
    pattern = re.sub(r"\(\?<(?=\w)", "(?P<", str(grader.get("pattern") or ""))
    flags = "".join(flag for flag in "ims" if flag in str(grader.get("flags") or ""))
    match = grader.get("match") or "contains"
    if match not in ("contains", "not_contains"):
        raise _UnsupportedEvalError("no check counts matches")
    return (f"(?{flags})" if flags else "") + (pattern if match == "contains" else rf"\A(?![\s\S]*?(?:{pattern}))")


def _coerce_to_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def convert_evals_to_guards(
    snapshot: Snapshot, skills: Mapping[str, ImportSource]
) -> tuple[dict[str, bytes], dict[str, Blob], list[Finding]]:
    """Return the guard files and fixtures for `skills`, which is keyed by new ID, and a note for each skipped eval."""
    tree = snapshot.tree
    ids = {posixpath.dirname(source.file.path): name for name, source in skills.items()}
    cases = [(name, case) for name, source in skills.items() for case in read_skill_evals(tree, source.bundled_files)]
    cases += [(ids.get(directory or "", ""), case) for directory, case in read_plugin_evals(tree, list(ids))]
    guards: dict[str, bytes] = {}
    fixtures: dict[str, Blob] = {}
    skipped = []
    used_names: dict[str, set[str]] = defaultdict(set)
    for name, case in cases:
        if isinstance(case, SkippedEval):
            skipped.append(case)
            continue
        guard = next(guard for guard in generate_id_candidates([case.name]) if guard not in used_names[name])
        workspace = f"{GUARDS_DIRECTORY}/{guard}-files"
        data = dump_yaml({**case.guard, **({"workspace": workspace} if case.fixture else {})}).encode(errors="replace")
        fixture = {f"{workspace}/{file}": tree.files[path] for file, path in case.fixture.items()}
        if problem := _validate_guard(snapshot, name, data, fixture):
            skipped.append(SkippedEval(case.source, f"{case.name}: {problem}"))
            continue
        used_names[name].add(guard)
        guards[f"{get_capability_directory(name)}/{GUARDS_DIRECTORY}/{guard}.yaml"] = data
        fixtures |= {f"{get_capability_directory(name)}/{file}": blob for file, blob in fixture.items()}
    notes = [
        Finding(case.source, 1, "eval-skipped", f"not made into a guard: {case.reason}", "", "note") for case in skipped
    ]
    return guards, fixtures, notes


def _validate_guard(snapshot: Snapshot, name: str, data: bytes, fixture: Mapping[str, Blob]) -> str | None:
    """Return why `capkit check` would reject the guard file `data`, or None."""
    try:
        guard = parse_guard(name, f"{GUARDS_DIRECTORY}/eval.yaml", data, dict.fromkeys(fixture, ""))
    except CapkitError as error:
        return str(error)
    findings = filter_blocking(lint_guards(Capability(name, "", {"goal": name}, "", (guard,)), snapshot.config))
    return next((finding.problem for finding in findings if finding.path != CONFIG_FILE), None)
