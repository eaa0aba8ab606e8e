import json
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from rollwatch.daemon.store import history
from rollwatch.daemon.store.chunks import pack
from rollwatch.processors import limits
from rollwatch.processors.history.curves import Curve, curves
from rollwatch.processors.history.entries import Entry
from tests.support.logs import Watch, trl

values = st.floats() | st.none() | st.integers(-5, 5)


def stored(values, batch=10**6):
    database = history.temporary_database()
    entries = [Entry("records", n, 1, 10 * n, {"key": value}, {}) for n, value in enumerate(values, 1)]
    for start in range(0, len(entries), batch):
        history.append(database, "run", pack(entries[start : start + batch]))
    return history.StoredHistory(database, "run")


def spelled(values):
    return [repr(None if value is None else float(value)) for value in values]


@settings(max_examples=100)
@given(st.lists(values, min_size=1, max_size=60), st.integers(1, 7))
def test_every_value_comes_back_however_it_was_committed(values, batch):
    (curve,) = curves(stored(values, batch), "key", is_signal=False)
    assert (curve.steps, spelled(curve.values)) == (list(range(10, 10 * len(values) + 1, 10)), spelled(values))


@settings(max_examples=100)
@given(st.lists(values, min_size=20, max_size=300), st.integers(8, 40))
def test_a_reduced_curve_has_only_real_points_and_keeps_its_ends_its_extremes_and_each_kind_of_gap(values, most):
    (curve,) = curves(stored(values), "key", is_signal=False, most=most)
    assert len(curve.steps) <= most
    assert spelled(curve.values) == spelled(values[step // 10 - 1] for step in curve.steps)
    assert (curve.steps[0], curve.steps[-1]) == (10, 10 * len(values))
    finite = [value for value in values if value is not None and math.isfinite(value)]
    assert not finite or {min(finite), max(finite)} <= set(curve.values)
    assert set(spelled(values)) & {"None", "nan", "inf", "-inf"} <= set(spelled(curve.values))


def test_every_spike_and_dip_of_a_long_run_survives():
    odd = {1000 * n + 7: (-1) ** n * (2 + n / 100) for n in range(1, 50)}
    (curve,) = curves(stored(odd.get(n, math.sin(n)) for n in range(1, 50_001)), "key", is_signal=False, most=300)
    assert {10 * n: value for n, value in odd.items()}.items() <= dict(
        zip(curve.steps, curve.values, strict=True)
    ).items()


def test_attempts_stay_apart_and_a_step_without_the_key_is_left_out():
    rows = [{"step": 1, "mine": 1}, {"step": 2}, {"step": 9, "mine": None}, {"step": 2, "mine": 4}]
    watch = Watch("".join(json.dumps(row | {"loss": 0.5}) + "\n" for row in rows)).end()
    assert curves(watch.history, "mine", is_signal=False) == [Curve(1, [1, 9], [1, None]), Curve(2, [2], [4])]
    assert curves(watch.history, "mine", is_signal=False, steps=range(2, 3)) == [Curve(2, [2], [4])]


def test_a_chart_of_a_long_run_shows_only_values_that_were_logged_at_their_steps():
    series = Watch(trl(1, 5000, loss=lambda step: 1 / step)).run.detail.series["loss"]
    assert 1000 < len(series) <= limits.DETAIL_POINTS
    assert all(value == 1 / step for step, value in series)


def test_keys_past_the_limit_are_counted_and_the_others_are_kept():
    watch = Watch(json.dumps({"step": 1, "loss": 0.5} | {f"k{n}": n for n in range(limits.HISTORY_KEYS)}) + "\n")
    assert watch.run.skipped == {"too_many_keys": 1}
    assert curves(watch.history, "k3000", is_signal=False) == [Curve(1, [1], [3000])]
