"""A run's `detail`: what the page and the text report draw from its history."""

import math
from collections.abc import Iterable

from rollwatch.processors import limits
from rollwatch.processors.events import Fields, Sample
from rollwatch.processors.history.curves import curves
from rollwatch.processors.history.entries import History, spread
from rollwatch.processors.snapshot import Detail
from rollwatch.processors.trimode.tables import trimode_tables


def take_detail(history: History, signals: Iterable[str], totals: dict[str, int], comparisons: list[Fields]) -> Detail:
    shown = history.rows("samples", spread(history.count("samples"), limits.TABLE_ROWS // 2))
    return Detail(
        series={name: _finite_points(history, name) for name in signals},
        samples=[Sample(row.step, text, tokens) for row in shown for text, tokens in row.fields.get("samples", ())],
        comparisons=comparisons,
        trimode=trimode_tables(history, totals),
    )


def _finite_points(history: History, signal: str) -> list[tuple[int, float]]:
    return [
        (step, value)
        for curve in curves(history, signal, is_signal=True, most=limits.DETAIL_POINTS)
        for step, value in zip(curve.steps, curve.values, strict=True)
        if value is not None and math.isfinite(value)
    ]
