import json

import pytest

from rollwatch.daemon.cli import main
from tests.support.histories import verl_settings, verl_steps
from tests.support.logs import FINISHED, TRACEBACK, collapsed, trl


@pytest.fixture
def compare(tmp_path, capsys):
    def compare(*options, **logs):
        for name, text in logs.items():
            (tmp_path / f"{name}.log").write_text(text)
        status = main(["compare", *(str(tmp_path / f"{name}.log") for name in logs), *options])
        return status, capsys.readouterr()

    return compare


def test_each_run_is_compared_with_the_first_in_text_and_json_alike(compare):
    logs = {"zero": trl(1, 80), "broken": trl(1, 24) + collapsed(25, 80), "again": trl(101, 160)}
    status, printed = compare("--json", **logs)
    runs = json.loads(printed.out)["runs"]
    assert status == 0
    assert [(run["name"], run["parts_at_step"], run["signal"]) for run in runs] == [
        ("zero", None, None),
        ("broken", 25, "reward"),
        ("again", None, None),
    ]
    assert runs[2]["finding"] == "Does not part from zero beyond noise, up to step 60, where again ends."
    text = " ".join(compare(**logs)[1].out.split())
    assert all(run["finding"] in text for run in runs)


def test_settings_that_differ_are_named(compare):
    logs = {name: verl_settings(rate) + verl_steps(1, 20) for name, rate in (("slow", 1e-6), ("fast", 5e-5))}
    text = compare(**logs, silent=verl_steps(1, 20))[1].out
    assert "actor_rollout_ref.actor.optim.lr: 1e-06 → 5e-05" in text
    assert "nnodes" not in text
    assert "silent does not log its settings." in text


def test_a_sweep_is_judged_by_its_groups_in_text_and_json_alike(compare):
    def log(rate, seed, level, steps=60):
        settings = f"Namespace(learning_rate={rate}, seed={seed}, output_dir='out/{rate}-{seed}')\n"
        return settings + trl(1, steps, reward=level + seed / 100) + (FINISHED if steps == 60 else TRACEBACK)

    logs = {f"job{100 + seed}": log(1e-6, seed, 0.4) for seed in range(3)}
    logs |= {f"job{200 + seed}": log(1e-5, seed, 0.7, 20 if seed == 3 else 60) for seed in range(4)}
    found = json.loads(compare("--json", **logs)[1].out)
    assert [group["runs"] for group in found["groups"]] == [list(logs)[:3], list(logs)[3:]]
    assert (found["best_group"], found["ignored_settings"]) == (1, ["output_dir"])
    assert found["groups"][1]["left_out"] == {"job203": "crashed and got only to step 20 of 60"}
    assert [change["name"] for change in found["runs"][3]["settings"]] == ["learning_rate"]
    text = " ".join(compare(**logs)[1].out.split())
    assert "learning_rate=1e-05 3 of 4 0.710 ± 0.01 - job200, job201, job202, job203" in text
    assert all(sentence in text for sentence in (found["finding"], *found["notes"]))


def test_too_little_in_common_is_not_called_equal(compare):
    status, printed = compare(long=trl(1, 50), short=trl(1, 3), empty="hello\n")
    assert (status, printed.out.count("Cannot be compared with long")) == (3, 2)


def test_one_run_is_refused(compare):
    status, printed = compare(only=trl(1, 20))
    assert (status, printed.out) == (2, "")
    assert "at least two runs" in printed.err
