import json
import math

import pytest

from tests.support.logs import append


def rows(first, last, **changes):
    def row(step):
        usual = {"step": step, "loss": 1 / step, "reward": 0.5, "learning_rate": step * 1e-6, "mine": step}
        return usual | {key: values[step] for key, values in changes.items() if step in values}

    return "".join(json.dumps(row(step)) + "\n" for step in range(first, last + 1))


@pytest.fixture
def daemon(start_daemon, tmp_path):
    odd = {2: None, 3: math.nan, 4: math.inf, 5: -math.inf, 1234: 1e6, 2345: -1e6}
    append(tmp_path / "train.log", rows(1, 3000, mine=odd, length={1: 7}) + rows(2000, 2001))
    daemon = start_daemon(tmp_path)
    daemon.read("train", 3002)
    return daemon


def series(daemon, query):
    return daemon.json(f"/api/series?name=train&{query}")["series"]


def test_it_is_exact_by_attempt_and_keeps_missing_nan_and_infinity_apart(daemon):
    answer = series(daemon, "key=loss&key=learning_rate&key=never")
    assert [(one["attempt"], len(one["steps"])) for one in answer["loss"]] == [(1, 3000), (2, 2)]
    assert answer["learning_rate"][0]["values"] == [step * 1e-6 for step in range(1, 3001)]
    assert answer["never"] == []
    assert series(daemon, "key=mine&from=1&to=6") == {
        "mine": [{"attempt": 1, "steps": [1, 2, 3, 4, 5, 6], "values": [1, None, "NaN", "Infinity", "-Infinity", 6]}]
    }


def test_it_is_reduced_on_request_and_keeps_every_spike_and_gap(daemon):
    curves = series(daemon, "key=mine&points=100")["mine"]
    assert sum(len(one["steps"]) for one in curves) <= 100
    assert {None, "NaN", "Infinity", "-Infinity", 1e6, -1e6} <= set(curves[0]["values"])


def test_a_mistaken_request_is_told_what_is_wrong(daemon):
    for query, status, says in [
        ("key=loss", 400, "name"),
        ("name=train", 400, "keys"),
        ("name=train&key=loss&from=x", 400, "`from`"),
        ("name=train&key=loss&points=1", 400, "`points`"),
        ("name=other&key=loss", 404, "no run"),
    ]:
        answer = daemon.get(f"/api/series?{query}")
        assert (answer[0], says in answer[1]) == (status, True)
