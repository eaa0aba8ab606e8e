import csv
import io
import json

import pytest

from rollwatch.daemon.cli import main
from tests.support.logs import FINISHED, TRACEBACK, bar, collapsed, trl


@pytest.fixture
def report(tmp_path, capsys):
    def report(logs, *options):
        for name, text in logs.items():
            (tmp_path / f"{name}.log").write_text(text)
        status = main(["report", *(str(tmp_path / f"{name}.log") for name in logs), *options])
        return status, capsys.readouterr()

    return report


SWEEP = {"good": trl(1, 60, reward=0.75) + FINISHED, "=bad": trl(1, 40) + collapsed(41, 60), "empty": "hello\n"}


def test_the_summary_has_a_line_for_each_run_and_the_same_figures_in_every_form(report):
    runs = json.loads(report(SWEEP, "--summary", "--json")[1].out)["runs"]
    assert [(run["final_reward"], run["wasted_steps"]) for run in runs] == [(0.75, 0), (0, 20), (None, 0)]

    _, _, *lines, _, _ = report(SWEEP, "--summary")[1].out.splitlines()
    assert lines[0].split()[:5] == ["OK", "good", "60", "0.750", "0.750"]
    assert all(line.endswith(run["verdict"]) for line, run in zip(lines, runs, strict=True))

    rows = list(csv.DictReader(io.StringIO(report(SWEEP, "--summary", "--csv")[1].out)))
    assert [row["name"] for row in rows] == ["good", "'=bad", "empty"]
    assert rows[0] == {name: "" if value is None else str(value) for name, value in runs[0].items()}


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [(FINISHED, 0, ""), ("", 1, "unfinished, at step ~30"), (TRACEBACK, 1, "crashed, at step ~30")],
    ids=["finished", "killed", "crashed"],
)
def test_a_gate_can_require_that_every_run_finished(report, ending, status, said):
    logs = {"done": trl(1, 30) + FINISHED, "other": trl(1, 30) + ending}
    got, printed = report(logs, "--require", "finished", "--json")
    assert (got, printed.err) == (status, said and f"rollwatch: 'other' did not finish: {said}\n")


def test_a_dead_log_is_unfinished_and_has_no_time_left(report):
    text = report({"dead": bar(30, 90_000, 30.0) + "\n" + trl(1, 30)})[1].out
    assert "unfinished" in text
    assert "left" not in text


def test_a_reward_is_shown_with_the_digits_in_which_it_moves(report):
    text = report({"high": trl(1, 21, reward=lambda step: 100.24 + step / 100)})[1].out
    assert ["reward", "100.25", "100.45"] in [line.split()[:3] for line in text.splitlines()]
