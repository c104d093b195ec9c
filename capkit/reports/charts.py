"""Compute the coordinates of line charts, as percentages of their width and height, for the templates to draw."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal
from itertools import pairwise

from capkit.economics.telemetry import format_amount

type Point = tuple[float, float]

_MAX_POINTS, _MAX_DOTS = 150, 20


@dataclass(frozen=True, slots=True)
class Chart:
    # The `points` of an SVG polyline for each series.
    lines: Sequence[str]
    # The y-axis labels, from top to bottom.
    ticks: Sequence[str]
    start: str
    end: str
    # The points of the first series, if there are at most `_MAX_DOTS`.
    dots: Sequence[str] = ()


def build_occurrence_chart(*series: Sequence[Decimal | float | None]) -> Chart | None:
    """Plot each of `series` against the occurrence number, omitting None values. Return None if no value is known."""
    lines = [
        _downsample_points([(n, float(y)) for n, y in enumerate(values, start=1) if y is not None]) for values in series
    ]
    count = max(map(len, series))
    chart = _build_chart(lines, (1, count), "1", f"{count:,}")
    return replace(chart, dots=chart.lines[0].split()) if chart and len(lines[0]) <= _MAX_DOTS else chart


def build_time_chart(series: Sequence[tuple[datetime, int]], start: datetime, end: datetime) -> Chart | None:
    """Plot `series` as a step function from `start` to `end`. Return None if it is empty."""
    points = sorted(((time.timestamp(), value) for time, value in series), key=lambda point: point[0])
    if not points:
        return None
    points = [*points[:: math.ceil(len(points) / _MAX_POINTS)], points[-1], (end.timestamp(), points[-1][1])]
    steps = [corner for point, next_point in pairwise(points) for corner in (point, (next_point[0], point[1]))]
    date_format = "%Y-%m-%d" if (end - start).days > 1 else "%d %b %H:%M"
    return _build_chart([steps], (start.timestamp(), end.timestamp()), f"{start:{date_format}}", f"{end:{date_format}}")


def _build_chart(lines: Sequence[Sequence[Point]], x_range: Point, start_label: str, end_label: str) -> Chart | None:
    if not any(lines):
        return None
    y_maximum = _round_up_axis_maximum(max(y for line in lines for _, y in line))
    width = x_range[1] - x_range[0] or 1
    polylines = [
        " ".join(f"{100 * (x - x_range[0]) / width:.1f},{100 - 100 * y / y_maximum:.1f}" for x, y in line)
        for line in lines
    ]
    return Chart(polylines, [format_amount(y_maximum), format_amount(y_maximum / 2), "0"], start_label, end_label)


def _round_up_axis_maximum(value: float) -> float:
    if value <= 0:
        return 1
    magnitude = 10.0 ** math.floor(math.log10(value))
    return next(step * magnitude for step in (1, 1.2, 1.6, 2, 4, 6, 8, 10) if step * magnitude >= value * 0.9999)


def _downsample_points(points: Sequence[Point]) -> list[Point]:
    """Reduce `points` to at most `_MAX_POINTS` by averaging consecutive ones."""
    bucket_size = math.ceil(len(points) / _MAX_POINTS) or 1
    buckets = (points[start : start + bucket_size] for start in range(0, len(points), bucket_size))
    return [(statistics.fmean(x for x, _ in bucket), statistics.fmean(y for _, y in bucket)) for bucket in buckets]
