import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.economics.csv_import import parse_occurrence_file
from capkit.economics.telemetry import Occurrence, group_by_family
from capkit.errors import CapkitError

EXPECTED = [
    Occurrence("deploy", direct=Decimal("1200.5"), labour=Decimal("0.125"), error=1, seconds=90),
    Occurrence("deploy", direct=Decimal(3), error=0, seconds=3600),
]
PLAIN_CSV = "family,direct,labour,error,seconds\ndeploy,1200.5,0.125,1,90\ndeploy,3,,0,3600\n"


def parse_export(text, **options):
    return list(parse_occurrence_file(text.encode(), "tasks.csv", **options).occurrences)


def get_rejection(text):
    with pytest.raises(CapkitError) as caught:
        parse_export(text)
    assert caught.value.status == 2
    return caught.value.findings[0]


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_CSV,
        "\ufeff" + PLAIN_CSV.replace("\n", "\r\n").rstrip(),
        PLAIN_CSV.replace("\n", "\r"),
        PLAIN_CSV.replace(",", "\t"),
        "Costs, by family\n\n" + PLAIN_CSV.replace("\n", "\n,,,,\n\n") + "Exported on Monday\n",
        PLAIN_CSV + "Total,1203.5,0.125,1,3690\n",
        "sep=;\nfamily;direct;labour;error;seconds\ndeploy;1.200,50 €;0,125;TRUE;90\ndeploy;3 €;n/a;FALSE;3600\n",
        ' Family , Direct Cost ($),LABOR,Error,Seconds,Who\ndeploy, "$1,200.50" ,.125,yes,0:01:30,a\n'
        "deploy,$3,-,No,3600 s,b\n",
        '{"family":"deploy","direct":1200.5,"labour":0.125,"error":true,"seconds":90}\n\n'
        '{"Family":"deploy","direct":"3","labour":null,"error":false,"seconds":3.6e3}',
        json.dumps(
            [
                {"family": "deploy", "direct": 1200.5, "labour": 0.125, "error": 1, "seconds": 90},
                {"family": "deploy", "direct": 3, "error": 0, "seconds": 3600},
            ],
            indent=2,
        ),
    ],
)
def test_import_format_variants_give_same_occurrences(text):
    assert parse_export(text) == EXPECTED


@pytest.mark.parametrize(
    ("text", "line", "expected_message"),
    [
        ("family;direct\na;5\na;1.234\n", 3, '"1.234" could be 1.234 or 1234'),
        ('family,direct\na,"1,234"\n', 2, '"1,234" could be 1.234 or 1234'),
        ("family,direct\na,1,5\n", 2, "3 cells"),
        ("family,direct,labour\na,1\n", 2, "2 cells"),
        ("Title\nfamily,direct\n\na,-4\n", 4, 'direct "-4"'),
        ("family,direct\na,inf\n", 2, '"inf"'),
        ("family,direct\na,1.2.3\n", 2, '"1.2.3"'),
        ("family,direct\n,4\n", 2, "family is empty"),
        ("family,direct,maintainance\na,1,2\n", 1, "maintainance"),
        ("family,labour,labor\na,1,2\n", 1, "two columns"),
        ("family,direct\na,$1\na,€2\n", 3, "EUR"),
        ("family,direct,time\na,1,01/02/2024\n", 2, "day or the month"),
        ("family,direct,time\na,1,12\n", 2, "not a date"),
        ("family,direct,id\na,1,7\na,2,7\n", 3, "line 2"),
        ('family,direct\n"a,1\nb,2\n', 2, "not valid CSV"),
        ('{"family":"a","direct":1}\n{"family":"a",\n', 2, "JSON"),
        ('{"family":"a","direct":1e999}', 1, "out of range"),
        ('{"family":"a","direct":1,"direct":2}', 1, "two columns"),
        ("family,direct\n", 1, "no occurrence"),
    ],
)
def test_import_ambiguous_input_reports_line(text, line, expected_message):
    finding = get_rejection(text)
    assert (finding.line, expected_message in finding.problem) == (line, True), finding


def test_import_ambiguous_number_uses_decimal_mark():
    assert parse_export("family;direct\na;1.234\na;2,5\n")[0].direct == 1234
    assert parse_export("family;direct\na;1.234\na;2.5\n")[0].direct == Decimal("1.234")
    assert parse_export("family,direct\na,1.234\n")[0].direct == Decimal("1.234")
    assert parse_export("family;direct\na;1,234\n", mark=",")[0].direct == Decimal("1.234")


def test_import_infers_date_order():
    occurrences = parse_export(
        "family,direct,date\nDeploy,3,13/02/2024\ndeploy,2,01/02/2024\ndeploy,1,2024-01-05T01:00+02:00\n"
    )

    series = group_by_family(occurrences)["deploy"]

    assert [one.direct for one in series] == [1, 2, 3]
    assert [one.time for one in series[:2]] == [datetime(2024, 1, 4, 23, tzinfo=UTC), datetime(2024, 2, 1, tzinfo=UTC)]


@given(st.decimals(0, 10**9, places=2), st.sampled_from([",.", ".,", " ,", "'.", "\u202f,"]))
def test_import_amount_is_locale_independent(value, marks):
    written = f"{value:,.2f}".translate(str.maketrans(",.", marks))
    assert parse_export(f"family;direct\na;{written}\n")[0].direct == value


@given(st.text(st.sampled_from('a1,;."\n\t-e{}[]:$% 0/'), max_size=30), st.sampled_from(["family,direct,time\n", "{"]))
def test_import_arbitrary_text_parses_or_reports_finding(text, start):
    try:
        assert all(occurrences.family for occurrences in parse_export(start + text))
    except CapkitError as error:
        assert error.findings[0].fix
