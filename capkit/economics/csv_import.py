"""Parse occurrences from a CSV or JSON Lines export. One invalid cell rejects the entire file."""

import functools
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from itertools import batched, filterfalse, islice
from operator import itemgetter
from typing import Any, Literal
lazy import csv
lazy import difflib

from msgspec import Struct
lazy from dateutil import parser

from capkit.documents.encoding import decode_text
from capkit.economics.telemetry import COST_FIELDS, NUMERIC_FIELDS, Occurrence
from capkit.errors import ExitCode, Finding, InputError, raise_if_blocking
from capkit.redaction import strip_ansi_codes

type DecimalMark = Literal[".", ","]

MAX_NUMBER = Decimal("1e15")

_UNKNOWN_MARKERS = {"", "-", "–", "—", "?", "n/a", "#n/a", "na", "nan", "null", "none", "unknown", "\\n"}
_BOOLEAN_VALUES = dict.fromkeys(("true", "yes", "y", "t"), 1) | dict.fromkeys(("false", "no", "n", "f"), 0)
_CURRENCY = re.compile(r"(?:US)?\$|[€£¥₹]|USD|EUR|GBP|JPY|INR|CHF|CAD|AUD", re.IGNORECASE)
_CURRENCY_CODES = {"$": "USD", "US$": "USD", "€": "EUR", "£": "GBP", "¥": "JPY", "₹": "INR"}
_DURATION = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_NUMBER_BY_DECIMAL_MARK = {
    mark: re.compile(
        rf"\+?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}(?:(?:[{group} '’]\d\d)*[{group} '’]\d{{3}})+)"
        rf"(?:[{mark}](\d*))?([eE][+-]?\d\d?)?"
    )
    for mark, group in ((".", ","), (",", "."))
}
# Most cells have one of these forms, which are in range and need no further parsing.
_PLAIN_INTEGER = re.compile(r"[0-9]{1,15}")
_PLAIN_NUMBER = re.compile(r"[0-9]{1,15}(?:\.[0-9]{1,12})?")
_ISO_TIME = re.compile(r"[1-9]\d{3}-[01]\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:\d\d)?)?", re.ASCII)
_DAY_AND_MONTH = re.compile(r"(\d\d?)([/.-])(\d\d?)\2(?:\d{4}|\d\d)\b")


class CellParseError(ValueError):
    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self.fix = fix


def is_unknown_cell(cell: str | Decimal) -> bool:
    return isinstance(cell, str) and cell.casefold() in _UNKNOWN_MARKERS


def detect_currency(cell: str) -> str | None:
    match = _CURRENCY.search(cell)
    return _CURRENCY_CODES.get(match[0].upper(), match[0].upper()) if match else None


def detect_decimal_marks(cells: Iterable[str]) -> set[DecimalMark]:
    """Return the decimal marks of the unambiguous numbers in `cells`."""
    parsed_cells = (_parse_with_each_mark(_strip_currency(cell)) for cell in set(cells))
    return {mark for values_by_mark in parsed_cells if len(values_by_mark) == 1 for mark in values_by_mark}


def parse_number(cell: str | Decimal, column: str, mark: DecimalMark | None) -> Decimal | None:
    if isinstance(cell, str) and (_PLAIN_NUMBER if mark == "." else _PLAIN_INTEGER).fullmatch(cell):
        return Decimal(cell)
    return _parse_formatted_number(cell, column, mark)


@functools.lru_cache(maxsize=65536)
def _parse_formatted_number(cell: str | Decimal, column: str, mark: DecimalMark | None) -> Decimal | None:
    if is_unknown_cell(cell):
        return None
    value = cell if isinstance(cell, Decimal) else _parse_number_text(cell, column, mark)
    if not 0 <= value <= MAX_NUMBER or (value and value.adjusted() < -30):
        raise CellParseError("is out of range", "write a number from 0 to 10^15")
    return abs(value)


def find_day_first_values(cells: Iterable[str]) -> set[bool]:
    """Return True for the dates in `cells` that must start with the day, and False for those that cannot."""
    dates = [match for cell in cells if (match := _DAY_AND_MONTH.match(cell))]
    day_first = {True for date in dates if int(date[1]) > 12 or date[2] == "."}
    return day_first | {False for date in dates if int(date[3]) > 12}


@functools.lru_cache(maxsize=4096)
def parse_time(cell: str | Decimal, day_first: bool | None) -> datetime | None:
    """Parse `cell` as a UTC time, or return None if it is unknown. A time without a zone is taken as UTC."""
    if is_unknown_cell(cell):
        return None
    text = str(cell)
    short_date = _DAY_AND_MONTH.match(text)
    if short_date and day_first is None and int(short_date[1]) != int(short_date[3]):
        raise CellParseError("could start with the day or the month", "write dates as 2024-02-01")
    if epoch := re.fullmatch(r"(\d{10})(\d{3}|\.\d+)?", text):
        return datetime.fromtimestamp(float(f"{epoch[1]}.{(epoch[2] or '0').lstrip('.')}"), UTC)
    try:
        if _ISO_TIME.fullmatch(text):
            time = datetime.fromisoformat(text)
        else:
            # dateutil fills missing parts from `default`. Two different defaults expose an incomplete date.
            (time,) = {
                parser.parse(text, default=default, dayfirst=bool(short_date and day_first))
                for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
            }
        return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
    except (ValueError, ArithmeticError) as error:
        fix = "write it as 2024-02-01 or 2024-02-01T09:30Z; put durations in the `seconds` column"
        raise CellParseError("is not a date", fix) from error


def _parse_number_text(cell: str, column: str, mark: DecimalMark | None) -> Decimal:
    text = _strip_currency(cell)
    if column in ("error", "interventions", "ambiguity") and text.casefold() in _BOOLEAN_VALUES:
        return Decimal(_BOOLEAN_VALUES[text.casefold()])
    if column in ("error", "ambiguity") and text.endswith("%"):
        return _parse_number_text(text[:-1], "", mark) / 100
    if column == "seconds" and (duration := _DURATION.fullmatch(text)):
        return 3600 * int(duration[1]) + 60 * int(duration[2]) + Decimal(duration[3])
    if text == "-":  # An accounting format writes zero as `$ -`.
        return Decimal(0)
    values_by_mark = _parse_with_each_mark(text.removesuffix("s").strip() if column == "seconds" else text)
    if not values_by_mark:
        raise CellParseError(
            "is not a number of 0 or more", "write a non-negative number, or leave the cell empty if unknown"
        )
    if len(set(values_by_mark.values())) == 1:
        return next(iter(values_by_mark.values()))
    if mark is None:
        fix = "set the decimal mark with `--decimal point` or `--decimal comma`"
        raise CellParseError(f"could be {min(values_by_mark.values())} or {max(values_by_mark.values())}", fix)
    return values_by_mark[mark]


def _strip_currency(cell: str) -> str:
    return _CURRENCY.sub("", unicodedata.normalize("NFKC", cell)).strip().removeprefix("'")


def _parse_with_each_mark(text: str) -> dict[DecimalMark, Decimal]:
    marks: tuple[DecimalMark, ...] = (".", ",")
    return {
        mark: Decimal(f"0{''.join(filter(str.isdigit, match[1]))}{'.' + match[2] if match[2] else ''}{match[3] or ''}")
        for mark in marks
        if (match := _NUMBER_BY_DECIMAL_MARK[mark].fullmatch(text))
    }


COLUMNS = ("family", "id", "time", "capability", *NUMERIC_FIELDS)
MAX_IMPORT_BYTES = 64 * 1024 * 1024

_COLUMN_ALIASES = {
    "capabilities": "capability",
    "date": "time",
    "errors": "error",
    "intervention": "interventions",
    "labor": "labour",
    "labor_minutes": "labour_minutes",
    "task_family": "family",
    "timestamp": "time",
}
_NUMERIC_COLUMNS = frozenset(NUMERIC_FIELDS)
_MAX_PREAMBLE_LINES = 50
_MAX_FINDINGS = 20
_BATCH_ROWS = 10_000


class ImportRow(Struct, frozen=True, gc=False):
    line: int
    # A JSON number is a Decimal, so its decimal mark is unambiguous.
    cells: dict[str, str | Decimal]


@dataclass(slots=True)
class ImportTable:
    """The text of an export. Rows are parsed on each iteration, because they take 30 times as much memory."""

    path: str
    text: str
    delimiter: str = ","
    # The index of the CSV header's line, or None for JSON.
    header_index: int | None = None
    ignored_columns: dict[str, None] = field(default_factory=dict)

    def iter_rows(self) -> Iterator[ImportRow]:
        return _iter_json_rows(self) if self.header_index is None else _iter_csv_rows(self, self.header_index)


def parse_table(text: str, path: str) -> ImportTable:
    if re.match(r"\s*[{\[]", text):
        return ImportTable(path, text)
    for index, line in enumerate(islice(_iter_lines(text), _MAX_PREAMBLE_LINES)):
        for delimiter in ",;\t|":
            names = [_normalize_column_name(cell) for cell in line.split(delimiter)]
            if "family" in names and any(name in NUMERIC_FIELDS for name in names):
                return ImportTable(path, text, delimiter, index)
    fix = "add a header row such as `family,baseline,direct,labour,maintenance,recovery`; see docs/economics.md"
    raise InputError("no-header", 'no row names a "family" column and a cost or measure', fix, path=path)


def _iter_lines(text: str) -> Iterator[str]:
    return map(itemgetter(0), re.finditer(r"[^\n]*\n|[^\n]+", text))


def _iter_csv_rows(table: ImportTable, start: int) -> Iterator[ImportRow]:
    records = _iter_csv_records(start, table)
    line, header = next(records)
    names = _resolve_columns(header, table, line)
    header_names = list(map(_normalize_column_name, header))
    width = max(index for index, name in enumerate(names) if name) + 1
    for line, cells in records:
        if not any(cells) or (
            _normalize_column_name(cells[0]) == header_names[0]
            and list(map(_normalize_column_name, cells)) == header_names
        ):
            continue
        # A row with only a first cell is a comment.
        if (len(cells) < width or any(cells[len(names) :])) and any(cells[1:]):
            problem = f"this row has {len(cells)} cells and the header has {len(names)}"
            fix = f"give each column one cell, and put quotes around a value that contains {table.delimiter!r}"
            raise InputError("ragged-row", problem, fix, path=table.path, line=line)
        yield ImportRow(line, {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _iter_csv_records(start: int, table: ImportTable) -> Iterator[tuple[int, list[str]]]:
    # Only a strict reader reports an unterminated quote, but it also rejects `"a" ,b`.
    padding = re.compile(rf'(?<=") +(?={re.escape(table.delimiter)}|\r?$)')
    unpadded = (padding.sub("", line) if '"' in line else line for line in islice(_iter_lines(table.text), start, None))
    reader = csv.reader(unpadded, delimiter=table.delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            yield line, list(map(str.strip, cells))
            line = start + reader.line_num + 1
    except csv.Error as error:
        fix = "close the quote that opens in this row, and write a quote inside a value twice"
        raise InputError("bad-csv", f"not valid CSV: {error}", fix, path=table.path, line=line) from error


def _iter_json_rows(table: ImportTable) -> Iterator[ImportRow]:
    """Yield a row for each top-level JSON object, whether on one line or several, inside an array or not."""
    text, path = table.text, table.path
    decoder = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal, parse_constant=str, object_pairs_hook=tuple)
    start_of_record = re.compile(r"[^\s,\[\]]")
    line, counted_offset, end = 1, 0, 0
    columns_by_keys: dict[tuple[str, ...], list[str | None]] = {}
    while match := start_of_record.search(text, end):
        line, counted_offset = line + text.count("\n", counted_offset, match.start()), match.start()
        try:
            pairs, end = decoder.raw_decode(text, match.start())
        except ValueError, ArithmeticError, RecursionError:
            pairs = None
        if not isinstance(pairs, tuple):
            fix = 'write one object per line, such as {"family": "deploy", "direct": 1.5}'
            raise InputError("bad-json", "this is not a valid JSON object", fix, path=path, line=line)
        keys = tuple(key for key, _ in pairs)
        if keys not in columns_by_keys:
            columns_by_keys[keys] = _resolve_columns(keys, table, line)
        yield ImportRow(
            line,
            {
                name: _convert_json_value(value)
                for name, (_, value) in zip(columns_by_keys[keys], pairs, strict=True)
                if name
            },
        )


def _convert_json_value(value: object) -> str | Decimal:
    if isinstance(value, Decimal):
        return value
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return "" if value is None else str(value).strip()


def _resolve_columns(header: Sequence[str], table: ImportTable, line: int) -> list[str | None]:
    """Return the canonical name of each cell of `header`, or None for an ignored column."""
    names = [_normalize_column_name(cell) for cell in header]
    missing = [column for column in COLUMNS if column not in names]
    for cell, name in zip(header, names, strict=True):
        if name in COLUMNS and names.count(name) > 1:
            raise InputError("duplicate-column", f'two columns mean "{name}"', "keep one", path=table.path, line=line)
        if name and name not in COLUMNS:
            for similar_name in difflib.get_close_matches(name, missing, n=1, cutoff=0.82):
                fix = f'write "{similar_name}", or use a dissimilar name to have the column ignored'
                raise InputError("unknown-column", f'unknown column "{cell}"', fix, path=table.path, line=line)
            table.ignored_columns[cell.strip()] = None
    return [name if name in COLUMNS else None for name in names]


@functools.lru_cache(maxsize=4096)
def _normalize_column_name(cell: str) -> str:
    """Normalize a header `cell`: `Direct cost (USD)` becomes `direct`. An unknown unit stays in the name."""
    name = re.sub(r"[(\[]\s*(?:[$€£¥]|usd|eur|gbp|s|secs?|count|0/1)\s*[)\]]", "", cell.casefold())
    name = re.sub(r"[\W_]+", "_", name).strip("_").removesuffix("_cost")
    return _COLUMN_ALIASES.get(name, name)


@dataclass(frozen=True, slots=True)
class ImportedOccurrences:
    # Can be consumed once. It raises at its end if any row is invalid, so nothing may be stored before then.
    occurrences: Iterator[Occurrence]
    # These two are complete once `occurrences` is exhausted.
    notes: list[Finding]
    family_counts: Counter[str]
    # The currency in the cost cells, if any.
    currency: str | None


@dataclass(frozen=True, slots=True)
class _Conventions:
    mark: DecimalMark | None
    day_first: bool | None
    currency: str | None


def parse_occurrence_file(data: bytes, path: str, mark: DecimalMark | None = None) -> ImportedOccurrences:
    if len(data) > MAX_IMPORT_BYTES:
        raise InputError("too-large", f"the file is larger than {MAX_IMPORT_BYTES >> 20} MiB", "split it", path=path)
    table = parse_table(decode_text(data, path).replace("\r", "\n"), path)
    conventions = _detect_conventions(table, mark)
    notes = [
        _create_note(table, 1, f'the column "{name}" is ignored')
        for name in islice(table.ignored_columns, _MAX_FINDINGS)
    ]
    family_counts: Counter[str] = Counter()
    occurrences = _iter_occurrences(table, conventions, notes, family_counts)
    return ImportedOccurrences(occurrences, notes, family_counts, conventions.currency)


def _iter_occurrences(
    table: ImportTable, conventions: _Conventions, notes: list[Finding], family_counts: Counter[str]
) -> Iterator[Occurrence]:
    """Yield the occurrence of each row, and add to `notes` and `family_counts`."""
    path = table.path
    errors: list[Finding] = []
    lines_by_id: defaultdict[str, dict[str, int]] = defaultdict(dict)
    totals = dict.fromkeys((*COST_FIELDS, "seconds"), Decimal())
    for row in table.iter_rows():
        if len(errors) == _MAX_FINDINGS:
            break
        try:
            occurrence = _parse_occurrence(row, conventions.mark, conventions.day_first)
        except CellParseError as error:
            errors.append(Finding(path, row.line, "bad-value", error.problem, error.fix))
            continue
        if occurrence is None or _is_total(occurrence, totals):
            if len(notes) < _MAX_FINDINGS:
                notes.append(_create_note(table, row.line, "this row is a comment or a total, so it is skipped"))
        elif (
            occurrence.id
            and (first_line := lines_by_id[occurrence.family].setdefault(occurrence.id, row.line)) != row.line
        ):
            problem = f'the id "{occurrence.id}" is already used on line {first_line}'
            errors.append(Finding(path, row.line, "duplicate-id", problem, "give each occurrence a unique id"))
        else:
            for name in totals:
                if amount := getattr(occurrence, name):
                    totals[name] += amount
            family_counts[occurrence.family] += 1
            yield occurrence
    raise_if_blocking(errors, ExitCode.INPUT_ERROR)
    if not family_counts:
        raise InputError(
            "no-rows", "the file contains no occurrences", "add a row for each task that was done", path=path
        )


def _parse_occurrence(row: ImportRow, mark: DecimalMark | None, day_first: bool | None) -> Occurrence | None:
    """Return the occurrence in `row`, or None if it has no number."""
    cells = row.cells
    numbers: dict[str, Any] = {}
    try:
        for name, cell in cells.items():
            if name in _NUMERIC_COLUMNS and (number := parse_number(cell, name, mark)) is not None:
                numbers[name] = number
        if not numbers:
            return None
        name = "time"
        time = parse_time(cells[name], day_first) if name in cells else None
    except CellParseError as error:
        raise CellParseError(f'{name} "{str(cells[name])[:60]}" {error.problem}', error.fix) from error
    return Occurrence(
        _parse_family(str(cells.get("family", ""))),
        id=str(cells["id"]) if "id" in cells and not is_unknown_cell(cells["id"]) else None,
        time=time,
        capabilities=_parse_capabilities(str(cells.get("capability", ""))),
        **numbers,
    )


@functools.lru_cache(maxsize=4096)
def _parse_family(cell: str) -> str:
    # ANSI codes and fixed-width padding would otherwise split one family into two.
    if family := " ".join(strip_ansi_codes(cell).replace("\0", "").split()):
        return family
    raise CellParseError("the family is empty", "name the kind of task in every row")


@functools.lru_cache(maxsize=4096)
def _parse_capabilities(cell: str) -> tuple[str, ...]:
    return () if is_unknown_cell(cell) else tuple(sorted(set(re.findall(r"[^\s,;|]+", cell))))


def _is_total(row: Occurrence, totals: Mapping[str, Decimal]) -> bool:
    if row.family.casefold().rstrip(":") not in ("total", "totals", "grand total", "sum"):
        return False
    return any(getattr(row, name) == total > 0 for name, total in totals.items())


def _detect_conventions(table: ImportTable, mark: DecimalMark | None) -> _Conventions:
    """Infer the decimal mark, unless `mark` gives it, the date order and the currency from all rows of `table`."""
    marks: set[DecimalMark] = set()
    day_first_values: set[bool] = set()
    has_comma, currency = False, None
    for rows in batched(table.iter_rows(), _BATCH_ROWS, strict=False):
        numbers = _collect_texts(rows, NUMERIC_FIELDS)
        # Once a point is known to occur, plain numbers show nothing new.
        formatted = list(filterfalse(_PLAIN_NUMBER.fullmatch, numbers))
        if "." not in marks and any(detect_decimal_marks([text]) == {"."} for text in numbers if "." in text):
            marks.add(".")
        marks |= detect_decimal_marks(formatted)
        has_comma = has_comma or any("," in text for text in formatted)
        day_first_values |= find_day_first_values(_collect_texts(rows, ("time",)))
        for text, line in _collect_texts(rows, COST_FIELDS).items() if formatted else ():
            cell_currency = detect_currency(text)
            currency = currency or cell_currency
            if cell_currency and cell_currency != currency:
                problem = f'"{text}" is in {cell_currency}, and earlier costs are in {currency}'
                raise InputError("mixed-units", problem, "give all costs in one unit", path=table.path, line=line)
    # If no number shows the mark, `1.234` is a fraction unless cells end in `;`.
    if not marks and table.delimiter != ";" and not has_comma:
        marks = {"."}
    return _Conventions(mark or _get_only_item(marks), _get_only_item(day_first_values), currency)


def _collect_texts(rows: Iterable[ImportRow], columns: tuple[str, ...]) -> dict[str, int]:
    """Return each distinct text in `columns` of `rows`, with the number of its first line."""
    lines_by_text: dict[str, int] = {}
    names = frozenset(columns)
    for row in rows:
        for name, cell in row.cells.items():
            if name in names and cell not in lines_by_text and isinstance(cell, str):
                lines_by_text[cell] = row.line
    return lines_by_text


def _get_only_item[T](items: set[T]) -> T | None:
    return next(iter(items)) if len(items) == 1 else None


def _create_note(table: ImportTable, line: int, problem: str) -> Finding:
    return Finding(table.path, line, "not-recorded", problem, "", "note")
