"""Detect typos that YAML accepts with a different meaning, or rejects without naming the cause."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

lazy from ruamel.yaml import YAML
lazy from ruamel.yaml.events import ScalarEvent

from capkit.documents.schema import SchemaError, parse_document_with_schema
from capkit.documents.yaml_parser import ParsedDocument
from capkit.errors import CapkitError, ExitCode, Finding, InputError, raise_if_blocking

# A rule, a problem and a fix.
type Typo = tuple[str, str, str]

_INVISIBLE_CHARACTERS = "\u00a0\u202f\u200b\u2060\ufeff"
_TYPO_PREFILTER = re.compile(rf" #[^\s#]|[“‘„{_INVISIBLE_CHARACTERS}]|\\b|:\\")
# `issue #12` is truncated text, and `3 # tries` is a comment.
_ACCIDENTAL_COMMENT = re.compile(r" +(#[^\s#].*)")
_CURLY_QUOTED = re.compile("[“„][^“”]*[”“]|‘[^‘]*’")
# A regex's `\b` becomes a backspace, and `C:\temp` gets a tab.
_MISTAKEN_ESCAPE = re.compile(r'(?<!\\)\\b|"[A-Z]:\\[a-z]')
# The keys whose values are matched or run verbatim. In prose, curly quotes and special spaces are harmless.
_VERBATIM_KEYS = {"contains", "not_contains", "equals", "regex", "run", "command", "file", "files", "path", "paths"}

_ESCAPE_TYPO = ("escape", "a backslash in double quotes is an escape", "use single quotes")
_SYNTAX_TYPOS = (
    (r"\x00", ("not-utf-8", "the file is not UTF-8 text", "save it as UTF-8")),
    (r"^ *\t|:\t|\t$", ("bad-yaml", "YAML does not allow a tab here", "use spaces")),
    (r"^ *\w+:[^\s/]", ("bad-yaml", "there is no space after the colon", "write `key: value`")),
    (r"^ *([–—•*] |-[a-z_]+:)", ("bad-yaml", "this list item has an invalid marker", "start it with `- `")),
    (r": +#\S", ("cut-off", "YAML reads this value as a comment", "put it in quotes")),
    (r': +"[^"]*\\[^nu"\\]', _ESCAPE_TYPO),
)


def parse_user_document(text: str, schema_name: str, path: str, first_line: int = 1) -> ParsedDocument:
    """Parse and validate the handwritten YAML `text`, and report likely typos. It starts at `first_line` of `path`."""
    try:
        document = parse_document_with_schema(text, schema_name, path, first_line)
    except CapkitError as error:
        lines = dict(enumerate(text.split("\n"), first_line))
        typos = [*_find_invisible_separators(lines), *_find_syntax_typos(error, lines)]
        causes = [Finding(path, line, *typo) for line, typo in typos]
        raise CapkitError(dict.fromkeys([*causes, *error.findings]), error.status) from error
    except UnicodeEncodeError as error:
        problem = f"{error.object[error.start]!a} is a lone surrogate, or a byte of a name that is not UTF-8"
        raise InputError("not-utf-8", problem, "write the character itself, in UTF-8", path=path) from error
    if _TYPO_PREFILTER.search(text):
        raise_if_blocking(
            (Finding(path, first_line + line, *typo) for line, typo in _find_scalar_typos(text)), ExitCode.INPUT_ERROR
        )
    return document


def _find_scalar_typos(text: str) -> Iterator[tuple[int, Typo]]:
    """Yield the zero-based line and the typo of each scalar in the valid YAML `text` that is probably misread."""
    key = ""
    for event in YAML(typ="base", pure=True).parse(text):
        if not isinstance(event, ScalarEvent):
            continue
        if text.startswith(":", event.end_mark.index):
            key = event.value
        elif typo := _check_accidental_comment(event, text) or (
            _check_verbatim_scalar(event, text) if key in _VERBATIM_KEYS else None
        ):
            yield event.end_mark.line, typo


def _check_accidental_comment(scalar: Any, text: str) -> Typo | None:
    if scalar.style or not scalar.value or not (comment := _ACCIDENTAL_COMMENT.match(text, scalar.end_mark.index)):
        return None
    problem = f'YAML reads "{comment[1]}" as a comment, which leaves only "{scalar.value}"'
    return "cut-off", problem, "put the whole value in quotes; for a comment, put a space after `#`"


def _check_verbatim_scalar(scalar: Any, text: str) -> Typo | None:
    if scalar.style:
        source = text[scalar.start_mark.index : scalar.end_mark.index]
        return _ESCAPE_TYPO if scalar.style == '"' and _MISTAKEN_ESCAPE.search(source) else None
    if _CURLY_QUOTED.fullmatch(scalar.value):
        fix = "replace them with straight quotes, or add straight quotes around them if they are intended"
        return "curly-quotes", f"the curly quotes would be part of the value {scalar.value}", fix
    return next(
        (_describe_invisible_character(character) for character in _INVISIBLE_CHARACTERS if character in scalar.value),
        None,
    )


def _find_syntax_typos(error: CapkitError, lines: dict[int, str]) -> Iterator[tuple[int, Typo]]:
    """Yield the typos in the `lines` around each syntax or structure finding of `error`, which can be one line off."""
    if isinstance(error, SchemaError):
        findings = [violation.finding for violation in error.violations if violation.is_structural]
    else:
        findings = [finding for finding in error.findings if finding.rule == "bad-yaml"]
    for line_number in (*range(finding.line - 1, finding.line + 2) for finding in findings):
        line = lines.get(line_number, "")
        yield from ((line_number, typo) for pattern, typo in _SYNTAX_TYPOS if re.search(pattern, line))


def _find_invisible_separators(lines: dict[int, str]) -> Iterator[tuple[int, Typo]]:
    for line_number, line in lines.items():
        if match := re.match(rf"[ -]*(?:\w+:)?([{_INVISIBLE_CHARACTERS}])", line):
            yield line_number, _describe_invisible_character(match[1])


def _describe_invisible_character(character: str) -> Typo:
    problem = f"this line contains an invisible {unicodedata.name(character).lower()} (U+{ord(character):04X})"
    return "unseen-character", problem, "type the line again with plain spaces, or quote the value if it is intended"
