"""Refuse a change that removes or renames a path or task which an instruction names, and correct the instruction."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from capkit.documents.encoding import decode_lossless, encode_lossless
from capkit.errors import Finding
from capkit.git.tree import Tree
from capkit.instructions.bypass import HandwrittenFiles
from capkit.instructions.locations import is_prose_file
from capkit.library.layout import CAPABILITIES_DIRECTORY
from capkit.state.snapshot import Snapshot
lazy from capkit.state.repository_index import RenameIndex, is_task_manifest, iter_parent_directories
lazy from capkit.state.versions import get_reference_directories
lazy from capkit.static_analysis import RuleText
lazy from capkit.static_analysis.references import BrokenReference, find_broken_references

_MAX_QUOTED_LENGTH = 200


def check_references(base: Tree, result: Snapshot) -> list[Finding]:
    """Report each reference in an instruction file that resolves in `base` and not in `result`."""
    if not _can_break_references(base, result.tree):
        return []
    references = find_broken_references(RenameIndex(base), result.renames, _read_instruction_files(result.tree))
    lines = groupby(references, lambda reference: (reference.rule, reference.rule.get_line(reference.offset)))
    return list(dict.fromkeys([*_report_line(rule, line, list(group)) for (rule, line), group in lines]))


def correct_references(base: Tree, result: Snapshot) -> tuple[dict[str, bytes], list[BrokenReference]]:
    """Return the new contents of each file that names something which was renamed since `base`, and the references.

    Capabilities and their guards are corrected together with the instruction files.
    """
    if not _can_break_references(base, result.tree):
        return {}, []
    rules = _read_instruction_files(result.tree)
    guard_paths = {}
    for capability in result.built:
        names = [name for name in capability.bundled_files if name.endswith(".md")]
        paths = [capability.path, *(f"{capability.directory}/{name}" for name in names)]
        directories = get_reference_directories(capability)
        for path, data in result.tree.read_many(paths).items():
            text = decode_lossless(data)
            rules.append(RuleText(capability.id, path, 1, text, (), (), directories, capability.bundled_files))
            guard_paths[path] = [guard.path for guard in (*capability.guards, *capability.monitors)]
    references = [item for item in find_broken_references(RenameIndex(base), result.renames, rules) if item.replacement]
    contents: dict[str, bytes] = {}
    for rule, group in groupby(references, lambda reference: reference.rule):
        in_file = list(group)
        contents[rule.file] = encode_lossless(_replace_references(rule.text, in_file))
        for path, data in result.tree.read_many(guard_paths.get(rule.file, ())).items():
            if (corrected := _replace_names(contents.get(path, data), in_file)) != data:
                contents[path] = corrected
    return contents, references


def _can_break_references(base: Tree, result: Tree) -> bool:
    changed_paths = base.list_changed_paths(result)
    return any(path in base.files and (path not in result.files or is_task_manifest(path)) for path in changed_paths)


def _read_instruction_files(tree: Tree) -> list[RuleText]:
    paths = [
        path
        for path, file in HandwrittenFiles(tree).files.items()
        if (file.kind or is_prose_file(path)) and not path.startswith(f"{CAPABILITIES_DIRECTORY}/")
    ]
    return [
        RuleText(path, path, 1, decode_lossless(data), directories=tuple(iter_parent_directories(path)))
        for path, data in tree.read_many(tree.filter_readable(paths)).items()
    ]


def _replace_references(text: str, references: Sequence[BrokenReference]) -> str:
    """Replace `references`, which are sorted by offset, in `text`."""
    for reference in reversed(references):
        before, after = text[: reference.offset], text[reference.offset :]
        if reference.replacement and after.startswith(reference.name):
            text = before + reference.replacement + after.removeprefix(reference.name)
    return text


def _replace_names(data: bytes, references: Iterable[BrokenReference]) -> bytes:
    """Replace every occurrence of the names of `references` in the guard file `data`."""
    replacements = {reference.name: reference.replacement or reference.name for reference in references}
    pattern = rf"(?<![\w./-])(?:{'|'.join(map(re.escape, replacements))})(?![\w/-]|[.:]\w)"
    return encode_lossless(re.sub(pattern, lambda match: replacements[match[0]], decode_lossless(data)))


def _report_line(rule: RuleText, line: int, references: Sequence[BrokenReference]) -> list[Finding]:
    corrected_line = _replace_references(rule.text, references).split("\n")[line - 1].strip()[:_MAX_QUOTED_LENGTH]
    findings = []
    for reference in references:
        if reference.replacement:
            problem = f"this line names `{reference.name}`, which the change renames to `{reference.replacement}`"
            fix = f"run `capkit sync`, which corrects the line to: {corrected_line}"
        else:
            problem = f"this line names `{reference.name}`, which the change removes"
            fix = "restore it, or delete the sentence and run `capkit sync`"
        findings.append(Finding(rule.file, line, "dead-reference", problem, fix))
    return findings
