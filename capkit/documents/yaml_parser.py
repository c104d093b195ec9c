"""Parse and write YAML. Scalars stay strings until a schema converts them, and each value has a line number.

ruamel.yaml defines the accepted syntax. Its pure-Python parser is 25 times slower than libyaml, and its C
extension has no Python 3.15 wheel, so documents on which the two agree are parsed with PyYAML's libyaml binding.
"""

import contextlib
import functools
import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

lazy import yaml
lazy from ruamel.yaml import YAML
lazy from ruamel.yaml.emitter import RoundTripEmitter
lazy from ruamel.yaml.error import YAMLError
lazy from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString

from capkit.errors import InputError

MAX_DEPTH = 32
MAX_VALUES = 20_000
MAX_CHARACTERS = 256 * 1024

type ValuePath = tuple[str | int, ...]

# The only syntax that libyaml and ruamel.yaml parse differently.
_PARSER_DEPENDENT_SYNTAX = re.compile(r"[\t\r\x85\u2028\u2029\ufeff]|[|>][-+\d]*#|[\[{,]\s*\?|^%", re.MULTILINE)
_QUOTING_FIX = 'put a value in quotes if it contains ": " or starts with one of * & ! ` @ % [ {, and indent with spaces'


class PlainScalar(str):
    """An unquoted scalar, which a schema may convert to a number or a boolean."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class ParsedDocument:
    value: Any
    lines: dict[ValuePath, int]

    def get_line(self, *location: str | int) -> int:
        """Return the line of the value at `location`, or of its nearest ancestor that exists."""
        while location and location not in self.lines:
            location = location[:-1]
        return self.lines.get(location, 1)


def parse_yaml(text: str, path: str, first_line: int = 1) -> ParsedDocument:
    """Parse `text`, which starts at `first_line` of the file `path`. Raise `InputError` if it is invalid."""
    if len(text) > MAX_CHARACTERS:
        problem = f"the YAML is longer than {MAX_CHARACTERS:,} characters"
        raise InputError("too-large", problem, "move long content into a file of its own", path=path)
    if not _PARSER_DEPENDENT_SYNTAX.search(text):
        with contextlib.suppress(yaml.YAMLError, UnicodeError, InputError):
            return _DocumentBuilder(yaml.parse(text, yaml.CBaseLoader), path, first_line).build_document()
    return _parse_with_ruamel(text, path, first_line)


def _parse_with_ruamel(text: str, path: str, first_line: int) -> ParsedDocument:
    """Parse `text` with ruamel.yaml, which implements YAML 1.2 and has better error messages than libyaml."""
    try:
        return _DocumentBuilder(YAML(typ="base", pure=True).parse(text), path, first_line).build_document()
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = first_line + (mark.line if mark else text.count("\n", 0, getattr(error, "position", 0)))
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise InputError("bad-yaml", f"not valid YAML: {problem}", _QUOTING_FIX, path=path, line=line) from error


def dump_yaml(value: object) -> str:
    writer, output = YAML(), io.StringIO()
    writer.Emitter = _get_emitter_type()
    writer.width = MAX_CHARACTERS
    writer.indent(mapping=2, sequence=4, offset=2)
    writer.dump(_apply_scalar_styles(value), output)
    return output.getvalue()


@functools.cache
def _get_emitter_type() -> type:
    class PrettierEmitter(RoundTripEmitter):
        """Quotes as Prettier does, so that a format check accepts what capkit commits."""

        def choose_scalar_style(self) -> Any:
            style, value = super().choose_scalar_style(), self.event.value
            if style == "'" and not {'"', "\\"} & set(value):
                return '"'
            return "'" if style == '"' and value.isprintable() and '"' in value else style

    return PrettierEmitter


def _apply_scalar_styles(value: object) -> object:
    """Choose styles for the strings in `value`. The default style loses some characters and hides line breaks."""
    if isinstance(value, Mapping):
        return {key: _apply_scalar_styles(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_apply_scalar_styles(item) for item in value]
    if not isinstance(value, str) or value.isprintable():
        return value
    is_block = value.replace("\n", "").isprintable() and value.strip() == value.removesuffix("\n") != ""
    return LiteralScalarString(value) if is_block else DoubleQuotedScalarString(value)


class _DocumentBuilder:
    """Build a `ParsedDocument` from the events of either parser, with limits on depth and alias expansion."""

    def __init__(self, events: Iterator[Any], path: str, first_line: int) -> None:
        self._events = events
        self._path = path
        self._first_line = first_line
        self._lines: dict[ValuePath, int] = {}
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._value_count = 0

    def build_document(self) -> ParsedDocument:
        value = None
        for event in self._events:
            if _get_event_type(event) != "DocumentStartEvent":
                continue
            document_value = self._build_value(next(self._events), ())
            if value is not None and document_value is not None:
                raise self._make_error(
                    event, "bad-yaml", "a second YAML document starts here", "keep one document in each file"
                )
            value = document_value if value is None else value
        return ParsedDocument(value, self._lines)

    def _build_value(self, event: Any, location: ValuePath) -> Any:
        self._lines.setdefault(location, self._get_line(event))
        initial_count = self._value_count
        value = (
            self._resolve_alias(event) if _get_event_type(event) == "AliasEvent" else self._build_node(event, location)
        )
        self._value_count += 1
        if self._value_count > MAX_VALUES:
            problem = f"the YAML contains more than {MAX_VALUES:,} values once its aliases are expanded"
            raise self._make_error(event, "too-large", problem, "reduce the number of values in this file")
        if event.anchor and _get_event_type(event) != "AliasEvent":
            self._anchors[event.anchor] = (value, self._value_count - initial_count)
        return value

    def _resolve_alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise self._make_error(event, "bad-yaml", f'YAML reads "*{event.anchor}" as an alias', _QUOTING_FIX)
        value, size = self._anchors[event.anchor]
        self._value_count += size
        return value

    def _build_node(self, event: Any, location: ValuePath) -> Any:
        if event.tag:
            raise self._make_error(event, "bad-yaml", f'YAML reads "{event.tag}" as a tag', _QUOTING_FIX)
        if len(location) > MAX_DEPTH:
            raise self._make_error(event, "too-deep", f"the YAML nests deeper than {MAX_DEPTH} levels", "flatten it")
        if _get_event_type(event) == "ScalarEvent":
            return self._decode_quoted_scalar(event) if event.style else PlainScalar(event.value) or None
        if _get_event_type(event) == "SequenceStartEvent":
            return [self._build_value(item, (*location, index)) for index, item in enumerate(self._iter_child_events())]
        mapping: dict[str, Any] = {}
        for key in self._iter_child_events():
            if _get_event_type(key) != "ScalarEvent":
                raise self._make_error(key, "bad-yaml", "a key must be plain text", _QUOTING_FIX)
            if key.value in mapping:
                problem = f'"{key.value}" is already set on line {self._lines[(*location, key.value)]}'
                raise self._make_error(key, "duplicate-key", problem, "keep one of the two")
            self._lines[(*location, key.value)] = self._get_line(key)
            mapping[key.value] = self._build_value(next(self._events), (*location, key.value))
        return mapping

    def _decode_quoted_scalar(self, event: Any) -> str:
        """Join surrogate pairs, which JSON uses to escape a character such as an emoji."""
        try:
            return str(event.value).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError as error:
            raise self._make_error(
                event, "bad-yaml", "this escape is a lone surrogate", "type the character"
            ) from error

    def _iter_child_events(self) -> Iterator[Any]:
        while _get_event_type(event := next(self._events)) not in ("SequenceEndEvent", "MappingEndEvent"):
            yield event

    def _get_line(self, event: Any) -> int:
        return self._first_line + int(event.start_mark.line)

    def _make_error(self, event: Any, rule: str, problem: str, fix: str) -> InputError:
        return InputError(rule, problem, fix, path=self._path, line=self._get_line(event))


def _get_event_type(event: object) -> str:
    return type(event).__name__
