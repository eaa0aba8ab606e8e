import json
import math

import pytest

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.formats.console.custom import CustomFormat
from rollwatch.daemon.sources.framing import Reading
from rollwatch.processors.events import Record, Validation
from rollwatch.processors.signals import is_detail
from tests.support.logs import FINISHED, Watch, events_of, judged, trl, verl
from tests.support.trainers import SLIME, state_file


def records(text):
    return [event for event in events_of(text) if isinstance(event, Record)]


@pytest.mark.parametrize(
    ("text", "step", "signals"),
    [
        pytest.param(
            "{'loss': '0.5', 'completions/mean_length': '1.2e+02', 'completions/clipped_ratio': '0.25', "
            "'rewards/f/mean': '1', 'rewards/f/std': '0.3', 'reward': '1', 'clip_ratio/low_mean': '0.9'}",
            1,
            {"loss": 0.5, "length": 120, "truncated": 0.25, "eos": 0.75, "reward/f": 1, "reward": 1},
            id="TRL",
        ),
        pytest.param(
            "{'loss': 0.0, 'completion_length': 90.5, 'rewards/f': 0.5, 'reward': 0.5, 'reward_std': 0.0}",
            1,
            {"loss": 0, "length": 90.5, "reward/f": 0.5, "reward": 0.5, "reward_std": 0, "all_tied": 1},
            id="older TRL",
        ),
        pytest.param(
            "{'loss': 1.5, 'grad_norm': np.float64(2.0), 'epoch': 0.1}", 1, {"loss": 1.5, "grad_norm": 2}, id="SFT"
        ),
        pytest.param(
            "{'loss': 0.6, 'rewards/chosen': -1.0, 'epoch': 0.1}", 1, {"loss": 0.6, "chosen_reward": -1.0}, id="DPO"
        ),
        pytest.param(
            "{'loss': 0.5, 'entropy/mean': 0.7, 'global_step/max_steps': '30/90', 'elapsed_time': '1m 3s'}",
            30,
            {"loss": 0.5, "entropy": 0.7},
            id="ms-swift console",
        ),
        pytest.param('{"loss": 0.5, "reward": 1, "global_step": 7}', 7, {"loss": 0.5, "reward": 1}, id="callback file"),
        pytest.param('{"step": 4, "data": {"critic/score/mean": -1}}', 4, {"reward": -1}, id="verl file logger"),
        pytest.param(
            "step:0 - critic/score/mean:np.float64(0.5) - critic/rewards/mean:-9 - actor/pg_clipfrac:0.9 - ok:True"
            " - timing_s/step:4.5 - actor/entropy_loss:0.250 [repeated 5x across cluster]",
            0,
            {"reward": 0.5, "step_seconds": 4.5, "entropy": 0.25},
            id="verl",
        ),
        pytest.param("step:3 - train/loss:0.046 - train/lr(1e-3):0.002", 3, {"loss": 0.046}, id="verl SFT"),
        pytest.param(
            "step:2 - training/reward:0.5 - training/n_rollouts:8 - training/n_rollouts_w_reward:6",
            2,
            {"reward": 0.5, "reward_missing": 0.25},
            id="Agent Lightning",
        ),
        pytest.param(
            SLIME, 0, {"reward": 0.25, "length": 80, "repetition": 0.125, "loss": 0.5, "entropy": 0.3}, id="slime"
        ),
    ],
)
def test_each_trainer_is_read_with_no_flag(text, step, signals):
    (record,) = Watch(text).end().history.rows("records")
    assert (record.step, {name: one for name, one in record.signals.items() if not is_detail(name)}) == (step, signals)


def test_missing_zero_and_nan_stay_apart():
    (record,) = records("{'loss': 0.0, 'reward': None, 'grad_norm': nan, 'kl': '-inf'}")
    assert (record.signals["loss"], record.signals["reward"], record.signals["kl"]) == (0, None, -math.inf)
    assert math.isnan(record.signals["grad_norm"])
    assert "entropy" not in record.signals


def test_evaluations_summaries_and_echoes_are_not_training_records():
    echo = "wandb: WARNING (Dropping entry: {'loss': 1.0, 'epoch': 0.5}).\n"
    run = judged(trl(1, 3) + "{'eval_loss': 0.3, 'eval_reward': 9.0, 'epoch': 0.1}\n" + echo + FINISHED)
    assert (run.train_records, run.validation_records, run.state) == (3, 1, "finished")
    assert run.signals["validation"].last == 9
    assert run.signals["reward"].max < 2


def test_a_verl_line_can_be_both_training_and_validation():
    scores = {"val-core/a/acc/mean@1": 0.2, "val-core/b/acc/mean@8": 0.4, "val-aux/a/reward/mean@1": 9}
    _, record, validation = events_of(verl(5, **scores))
    assert (type(record), type(validation)) == (Record, Validation)
    assert validation.signals == {
        "validation": pytest.approx(0.3),
        "validation{source=a}": 0.2,
        "validation{source=b}": 0.4,
    }


def test_a_step_written_twice_or_by_two_ranks_counts_once():
    assert len(records('{"loss": 1.0, "global_step": 1}\n' * 2)) == 1
    by_two_ranks = "".join(f"[default{rank}]:{line}\n" for rank in (0, 1) for line in trl(1, 4).splitlines())
    assert len(records(by_two_ranks)) == 4


def test_a_line_cut_short_is_counted_and_the_next_attempt_is_read():
    run = judged(trl(1, 2) + trl(3, 3)[:40] + "\n" + trl(3, 3)[:40] + trl(1, 2))
    assert (run.train_records, run.attempts, run.skipped) == (4, 2, {"unparsable": 1})


@pytest.mark.parametrize("indent", [None, 2, 4, "\t"])
def test_a_trainer_state_that_is_rewritten_gives_each_record_once(indent):
    watch = Watch(state_file(4, indent=indent) + "\n")
    assert (watch.run.train_records, watch.run.state) == (4, "running")
    watch.take(Reading(begins_file=True))
    run = watch.write(state_file(9, indent=indent) + "\n").run
    assert (run.train_records, run.step, run.state, run.attempts) == (9, 9, "finished", 1)


def test_a_trainer_state_that_another_run_overwrites_is_a_new_attempt():
    watch = Watch(state_file(9, indent=2) + "\n")
    watch.take(Reading(begins_file=True))
    run = watch.write(state_file(9, indent=2).replace('"loss": 1.0', '"loss": 7.0') + "\n").run
    assert (run.train_records, run.attempts) == (18, 2)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_bare_log_history_is_read(indent):
    assert judged(json.dumps([{"loss": 1.0, "step": 5}, {"loss": 0.5, "step": 10}], indent=indent)).step == 10


def test_the_history_that_ends_a_swift_file_is_not_read_again():
    rows = [{"loss": 1.0, "global_step": step} for step in (1, 2)]
    assert judged("".join(json.dumps(row) + "\n" for row in [*rows, {"log_history": rows}])).train_records == 2


@pytest.mark.parametrize("config", ['{\n  "lr": 1e-6\n}\n', '{\n "lr": [\n1]}\n', "[\n 'a',\n 'b']\n"])
def test_a_log_that_begins_with_a_printed_config_is_still_a_log(config):
    assert judged(config + trl(1, 3)).train_records == 3


def test_role_logs_give_invalid_shares_pooled_over_batches():
    batches = [{"count": 10, "invalid_payloads": 5}, {"count": 30, "invalid_payloads": 3, "invalid_actions": 4}]
    run = judged("".join(json.dumps({"message": "reward_batch", **batch}) + "\n" for batch in batches))
    assert run.windows.rewards.invalid_payload_ratio == pytest.approx(8 / 40)
    assert run.totals == {"reward_batches": 2, "invalid_payloads": 8, "invalid_actions": 4}


def test_another_trainer_is_read_by_its_keys():
    keys = {"step": "iter", "reward": "env/return", "reward/style": "env/style", "validation": "test/acc"}
    text = '{"iter": 3, "env/return": 0.5, "env/style": 0.1}\n{"iter": 3, "test/acc": 0.7}\n'
    run = judged(text, Config(formats=(CustomFormat(keys=keys),)))
    assert (run.train_records, run.step) == (1, 3)
    assert {name: one.last for name, one in run.signals.items()} == {
        "reward": 0.5,
        "reward/style": 0.1,
        "validation": 0.7,
    }


def test_another_trainer_is_read_by_a_pattern():
    pattern = r"^it (?P<step>\d+) r=\[(?P<reward>[^]]+)\] fmt=(?P<component_format>\S+) said (?P<completion>.*)"
    run = judged(
        "it 7 r=[1., -1., 3.] fmt=0.5 said hi\nit 8 r=[x] fmt=1 said no\n",
        Config(formats=(CustomFormat(pattern=pattern),)),
    )
    assert (run.step, run.signals["reward"].last, run.signals["reward/format"].last) == (7, 1, 0.5)
    assert (run.detail.samples[0].text, run.skipped) == ("hi", {"unparsable": 1})


def test_a_line_on_which_a_pattern_runs_out_of_time_is_counted_and_left_to_the_other_formats():
    slow = CustomFormat(pattern=r"(?:(x|xx)+\1)+$|^it (?P<step>\d+) (?P<reward>\S+)")
    run = judged(f"Total training steps: 9 {'x' * 90}!\nit 7 0.5\n", Config(formats=(slow,)))
    assert (run.total_steps, run.step, run.skipped) == (9, 7, {"pattern_timeout": 1})
