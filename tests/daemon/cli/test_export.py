import csv
import gzip
import io
import json
import math

import pytest

from rollwatch.daemon.cli import main
from tests.support.logs import append, trl, verl
from tests.support.processes import rollwatch


def exported(*arguments):
    return list(csv.DictReader(io.StringIO(rollwatch("export", *arguments).stdout)))


def write_rows(path, *rows):
    append(path, "".join(json.dumps({"loss": 0.5} | row) + "\n" for row in rows))
    return path


def test_every_key_of_every_step_is_exact_and_goes_by_attempt(tmp_path):
    text = trl(1, 700, mine=float) + trl(1, 3, mine=float)
    (tmp_path / "train.log.gz").write_bytes(gzip.compress(text.encode()))
    rows = exported(tmp_path / "train.log.gz")
    assert list(rows[0])[:4] == ["run", "attempt", "step", "loss"]
    assert [(row["run"], row["attempt"], row["step"]) for row in rows[699:701]] == [
        ("train", "1", "700"),
        ("train", "2", "1"),
    ]
    for row, line in zip(rows, text.splitlines(), strict=True):
        logged = json.loads(line.replace("'", '"'))
        assert {key: float(row[key]) for key in logged} == logged


def test_missing_absent_nan_and_infinity_stay_apart_in_json_lines(tmp_path):
    values = [None, math.nan, math.inf, -math.inf, 0]
    log = write_rows(tmp_path / "a.jsonl", *({"step": n, "mine": one} for n, one in enumerate(values, 1)), {"step": 6})
    rows = map(json.loads, rollwatch("export", log, "--format", "jsonl").stdout.splitlines())
    assert [row.get("mine", "absent") for row in rows] == [None, "NaN", "Infinity", "-Infinity", 0, "absent"]


def test_keys_choose_logged_keys_and_signals_of_several_runs(tmp_path):
    append(tmp_path / "a.log", verl(1)), append(tmp_path / "b.log", trl(1, 1, reward=2.0))
    assert exported(tmp_path, "--keys", "reward", "--keys", "actor/*") == [
        {"run": "a", "attempt": "1", "step": "1", "actor/grad_norm": "0.4", "reward": "0.5"},
        {"run": "b", "attempt": "1", "step": "1", "actor/grad_norm": "", "reward": "2.0"},
    ]
    done = rollwatch("export", tmp_path, "--keys", "rewrad")
    assert (done.returncode, done.stdout, "'reward'" in done.stderr) == (2, "", True)


def test_no_name_becomes_a_formula_in_a_spreadsheet(tmp_path):
    log = write_rows(tmp_path / "=cmd().jsonl", {"step": 1, "=1+1": -2, "a;@SUM(1)": 3, "run": 4})
    assert exported(log) == [
        {
            "run": "'=cmd()",
            "attempt": "1",
            "step": "1",
            "loss": "0.5",
            "'=1+1": "-2",
            "a;'@SUM(1)": "3",
            "logged/run": "4",
        }
    ]


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        (["--around", "200"], [(1, step) for step in range(100, 301, 10)]),
        (["--around", "205", "--context", "1"], [(1, 200), (1, 210)]),
        (["--around", "390", "--context", "2"], [(1, 370), (1, 380), (1, 390), (1, 400), (2, 390), (2, 400), (2, 410)]),
        (["--around", "10", "--context", "2"], [(1, 10), (1, 20), (1, 30)]),
        (["--around", "9999", "--context", "1"], [(2, 450)]),
    ],
)
def test_around_counts_logged_steps_and_gives_them_for_every_attempt(tmp_path, capsys, options, rows):
    steps = [*range(10, 401, 10), *range(390, 451, 10)]
    log = write_rows(tmp_path / "a.jsonl", *({"step": step, "loss": 1 / place} for place, step in enumerate(steps, 1)))
    assert main(["export", str(log), *options]) == 0
    assert [
        (int(row["attempt"]), int(row["step"])) for row in csv.DictReader(io.StringIO(capsys.readouterr().out))
    ] == rows


@pytest.mark.parametrize("options", [["--context", "3"], ["--around", "5", "--context=-1"]])
def test_a_context_that_means_nothing_is_refused(options, capsys):
    assert (main(["export", "a.log", *options]), "--context takes" in capsys.readouterr().err) == (2, True)
