import json
import re

import pytest

from rollwatch.daemon.cli import main
from tests.support.logs import trl, verl
from tests.support.trainers import LAYOUTS, steps_of


@pytest.fixture
def log(tmp_path):
    return tmp_path / "lab[1].log"


@pytest.fixture
def inspect(log, capsys):
    def inspect(text):
        log.write_text(text)
        assert main(["inspect", str(log)]) == 0
        return capsys.readouterr().out

    return inspect


@pytest.fixture
def report(log, capsys):
    def report(output=""):
        (config := log.with_suffix(".toml")).write_text(output[output.find("# To correct") :])
        main(["report", "--json", "--config", str(config), str(log)])
        return json.loads(capsys.readouterr().out)["runs"][0]

    return report


def test_it_shows_the_format_each_key_and_what_was_skipped(inspect):
    rows = steps_of('{"iter": <N>, "loss": 0.5, "rewards": [1, 0], "mean_reward": <R>, "mine": 7}', (1, 2, 2, 3))
    output = re.sub(" +", " ", inspect(rows + '{"loss": 0.\n'))
    expected = [
        "Format: jsonl", "Read: 3 training records", "We took `mean_reward` for the reward, and not `rewards`.",
        "iter 3 step", "loss 0.5 loss (a known key)", "mean_reward 0.3 reward (a guess from its words)", "mine 7 -",
        "1 repeated: the step was known", "1 unparsable: looked like a record",
    ]  # fmt: skip
    assert [text for text in expected if text not in output] == []


@pytest.mark.parametrize(
    "text",
    [
        trl(1, 3) + "{'eval_loss': 0.3, 'epoch': 0.1}\n",
        verl(1, **{"val-core/a/acc/mean@1": 0.2, "val-core/b/acc/mean@1": 0.4}),
        *(steps_of(LAYOUTS[trainer][0]) for trainer in ("AReaL", "NeMo-RL", "open-instruct")),
    ],
    ids=["TRL", "verl", "AReaL", "NeMo-RL", "open-instruct"],
)
def test_the_printed_format_changes_nothing_until_it_is_edited(inspect, report, text):
    output = inspect(text)
    assert "[[format]]" in output
    assert report(output)["signals"] == report()["signals"] != {}


def test_editing_the_printed_format_corrects_a_guess(inspect, report):
    output = inspect(steps_of("step <N> | avg_reward: 0.90 | payoff: <R>"))
    assert report(output.replace('reward = "avg_reward"', 'reward = "payoff"'))["signals"]["reward"]["last"] == 0.3


def test_a_reward_that_was_not_found_is_suggested_under_any_name(inspect, report):
    key = 'pay"off\\ \x1b[2J😀'
    output = inspect(steps_of(f'{{"step": <N>, "loss": 0.5, "advantage": 0.0, {json.dumps(key)}: <R>}}'))
    assert "we found no reward" in output
    assert "\x1b" not in output
    assert report(output)["signals"]["reward"]["last"] == 0.3


def test_a_log_that_nothing_reads_gets_a_pattern_that_does(inspect, report):
    output = inspect(steps_of("2026-01-01 10:00:00 INFO <<<N>>> ~ <R> ~ 311 ~ kl 0.002"))
    assert "Format: none found" in output
    run = report(output)
    assert (run["step"], run["signals"]["reward"]["last"], run["signals"]["kl"]["last"]) == (3, 0.3, 0.002)


def test_an_empty_log_gets_a_reason_and_no_format(inspect):
    output = inspect("")
    assert "empty log" in output
    assert "# To correct" not in output


def test_the_printed_format_keeps_the_pattern_that_reads_the_log(inspect, report, log, capsys):
    first = report(inspect(steps_of("2026-01-01 10:00:00 INFO <<<N>>> ~ <R> ~ 311 ~ kl 0.002")))
    main(["inspect", "--config", str(log.with_suffix(".toml")), str(log)])
    assert report(capsys.readouterr().out)["signals"] == first["signals"] != {}


def test_the_keys_of_a_rollout_dump_are_known_and_not_guessed(inspect, report):
    rows = (json.dumps({"step": step, "input": "q", "output": "a b", "score": n}) for step in (1, 2, 3) for n in (0, 1))
    output = inspect("\n".join(rows) + "\n")
    assert "guess" not in output
    assert "reward (a known key)" in output
    assert report(output)["signals"] == report()["signals"] != {}
