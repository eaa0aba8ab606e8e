"""The exact values that version 1 kept of a run, as history entries. They stand until its logs give more.

They are the windows, the dashboard's rows and TriMode's tables. Means over several steps belong to no step, and go.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from msgspec import Struct, msgpack

from rollwatch.processors.history.entries import Entry, Table
from rollwatch.processors.key_mapping.layout import layout_of, training_signals
from rollwatch.processors.signals import RECORD_SIGNALS

Old = dict[str, Any]

_DASHBOARD_ALIASES = ("reward", "completion_length", "clipped_ratio")
_OF_RECORDS = {*RECORD_SIGNALS, "all_tied"}


class _Point(Struct):
    """Where the nth value of a signal lay."""

    count: int
    attempt: int
    step: int
    value: float | None  # None for a mean of several


def exact_entries(run: Old) -> list[Entry]:
    attempt = run["life"]["attempt"]
    points = {name: _points(series, attempt) for name, series in run["signals"]["series"].items()}
    of_records = {name: one for name, one in points.items() if name in _OF_RECORDS or name.startswith("reward/")}
    others = {name: one for name, one in points.items() if name not in of_records}
    tables = list(_tables(run))
    return [*_records(run, of_records), *_other_signals(others, tables), *tables, *_reward_batches(run, points)]


def _points(series: Old, last_attempt: int) -> list[_Point]:
    trace = series["trace"]
    values = [total if count == 1 else None for total, count in zip(trace["sums"], trace["counts"], strict=True)]
    counts, steps = accumulate(trace["counts"] + [1] * len(series["values"])), trace["steps"] + series["steps"]
    attempts = _attempts(steps, last_attempt if series["count"] else last_attempt - 1)
    return list(map(_Point, counts, attempts, steps, values + series["values"]))


def _attempts(steps: list[int], last_attempt: int) -> list[int]:
    """Return each step's attempt. Only a step that goes back shows where one began."""
    rewinds = list(accumulate((after < before for before, after in pairwise(steps)), initial=0))
    return [max(last_attempt - rewinds[-1] + rewind, 1) for rewind in rewinds[: len(steps)]]


def _records(run: Old, signals: dict[str, list[_Point]]) -> Iterator[Entry]:
    guide = max(signals.values(), key=lambda points: points[-1].count if points else 0, default=[])
    lacking = run["life"]["records"] - (guide[-1].count if guide else 0)
    values: dict[tuple[int, int], dict[str, float | None]] = {}
    for name, points in signals.items():
        for point in points:
            if point.value is not None:
                values.setdefault((point.attempt, point.step), {})[name] = point.value
    rows = dict.fromkeys((point.count + lacking for point in guide if point.value is not None), Old())
    rows |= _dashboard_rows(run, "steps")
    for number, fields in sorted(rows.items()):
        # The dashboard's rows began with three aliases, which were null where the log had no such signal.
        logged = {key: value for key, value in fields.items() if value is not None or key not in _DASHBOARD_ALIASES}
        place = _place(guide, number - lacking)
        from_fields = training_signals(layout_of(tuple(logged)), logged)
        yield Entry("records", number, *place, logged, from_fields | values.get(place, {}))


def _place(guide: list[_Point], count: int) -> tuple[int, int]:
    """The attempt and the step of a signal's nth value. Within a mean, steps are taken to be evenly spaced."""
    index = bisect_left(guide, count, key=lambda point: point.count)
    if index == len(guide):
        return (guide[-1].attempt, guide[-1].step) if guide else (1, count)
    end = guide[index]
    before = guide[index - 1] if index else _Point(0, end.attempt, 0, None)
    gap = (end.step - (before.step if before.attempt == end.attempt else 0)) / (end.count - before.count)
    return end.attempt, max(round(end.step - gap * (end.count - count)), 0)


def _dashboard_rows(run: Old, name: str) -> dict[int, Old]:
    if run["ledger"] is None or not (rows := run["ledger"][name])["table"]["count"]:
        return {}
    kept = {
        number: dict(zip(rows["layouts"][layout], msgpack.decode(values), strict=True))
        for number, layout, values in rows["table"]["kept"]
        if number
    }
    return kept | {rows["table"]["count"]: rows["latest"]}


def _reward_batches(run: Old, points: dict[str, list[_Point]]) -> Iterator[Entry]:
    for number, fields in _dashboard_rows(run, "reward_batches").items():
        yield Entry("reward_batches", number, *_place(points.get("batch_reward", []), number), fields, {})


def _other_signals(signals: dict[str, list[_Point]], tables: list[Entry]) -> Iterator[Entry]:
    in_tables = {(name, row.step, value) for row in tables for name, value in row.signals.items()}
    exact = ((name, point) for name, points in signals.items() for point in points if point.value is not None)
    others = (one for one in exact if (one[0], one[1].step, one[1].value) not in in_tables)
    in_order = sorted(others, key=lambda one: (one[1].attempt, one[1].step))
    for number, (name, point) in enumerate(in_order, 1):
        yield Entry("extras", number, point.attempt, point.step, {}, {name: point.value})


def _tables(run: Old) -> Iterator[Entry]:
    generation, rewards = run["generation"], run["rewards"]
    probes, late = generation["probes"]["count"], generation["late_probes"]
    tables: dict[Table, dict[int, Any]] = {
        "routing": _numbered(run["routing"]["table"]),
        "probes": {
            **dict(enumerate(generation["early_probes"], 1)),
            **dict(enumerate(late, probes - len(late) + 1)),
            **_numbered(generation["probes"]),
        },
        "generation": _numbered(generation["table"]),
        "reward_stats": _numbered(rewards["table"]),
        "losses": _numbered(run["optimisation"]["table"]),
        "paid_samples": {
            number: {"step": row["step"], "printed": [row["samples"], row["paid"]]}
            for number, row in _numbered(rewards["paid_samples"]).items()
        },
        "samples": {
            number: {"step": row[0]["step"], "samples": [(one["text"], one["tokens"]) for one in row]}
            for number, row in _numbered(generation["samples"]).items()
        },
    }
    for table, rows in tables.items():
        numbers = sorted(rows)
        attempts = _attempts([rows[number]["step"] for number in numbers], run["life"]["attempt"])
        for number, attempt in zip(numbers, attempts, strict=True):
            row = rows[number]
            if table == "losses":
                yield Entry(
                    table, number, attempt, row["step"], {}, {"grpo_loss": row["grpo"], "opsd_loss": row["opsd"]}
                )
            else:
                fields = {key: value for key, value in row.items() if key != "step" and value is not None}
                yield Entry(table, number, attempt, row["step"], fields, {})


def _numbered(table: Old) -> dict[int, Any]:
    kept = {1 + place * table["stride"]: row for place, row in enumerate(table["kept"])}
    return kept | {table["count"]: table["last"]} if table["count"] else {}
