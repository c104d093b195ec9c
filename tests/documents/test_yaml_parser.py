import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from capkit.documents.yaml_parser import _parse_with_ruamel, parse_yaml
from capkit.errors import InputError

_FRAGMENTS = [
    *"a:\n []{},'\"#|>?-\t%é\\\x85\ufeff",
    ": ",
    "\n  ",
    "- ",
    " #",
    "&a ",
    "*a",
    "https://example.com/?a=1#b",
]


def get_parse_result(parse, text):
    try:
        parsed = parse(text, "file.yaml", 1)
    except InputError as error:
        return error.findings
    return parsed.value, parsed.lines


@settings(max_examples=500)
@given(st.lists(st.sampled_from(_FRAGMENTS), max_size=8).map("".join))
@example("{source: https://example.com/pull/7?x=1#top, at: [12:30]}")
@example("\x85other: key")
def test_parse_yaml_any_input_matches_ruamel(value):
    text = f"key: {value}\n"
    assert get_parse_result(parse_yaml, text) == get_parse_result(_parse_with_ruamel, text)


def test_parse_yaml_surrogate_escapes_require_pair():
    assert parse_yaml(r'"\ud83d\ude00"', "file.yaml").value == "\U0001f600"
    with pytest.raises(InputError, match="lone surrogate"):
        parse_yaml(r'"\ud83d"', "file.yaml")
