import math
from itertools import pairwise
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.formats.console.custom import CustomFormat
from rollwatch.processors.key_mapping.layout import layout_of
from tests.support.logs import TRACEBACK, Watch, bar, items_of, judged, trl, verl
from tests.support.trainers import LAYOUTS, steps_of

LOOP = "step <N> | mean_reward: <R> | loss: 0.25"


def records(text, config=None):
    return [(row.step, row.signals) for row in Watch(text, config).end().history.rows("records")]


def rewards(text, config=None):
    return [(step, signals.get("reward")) for step, signals in records(text, config)]


RISING = [(1, 0.1), (2, 0.2), (3, 0.3)]


@pytest.mark.parametrize("trainer", LAYOUTS)
def test_each_trainers_layout_is_read_with_no_flag(trainer):
    template, others = LAYOUTS[trainer]
    assert records(steps_of(template)) == [(step, {"reward": reward, **others}) for step, reward in RISING]
    assert judged(steps_of(template)).validation_records == 0


@pytest.mark.parametrize(
    "template",
    [
        "[Step <N>/500] loss=0.21 reward_avg=<R> avg_response_len=212.5",
        "GRPO step <N>/500 | loss: 0.0100 | mean_reward: <R> | KL: 0.002",
        "Epoch:[1/1](<N>/900), Reward: <R>, KL_ref: 0.002, Avg Response Len: 212.50",
        "[step 000<N>] SKIP rewards=[<R>,<R>] rollout=131s",
        "[step <N>/200] correct=3/4 rewards=['<R>', '<R>'] loss=-0.0051",
        "[myrun]   <N>/100 | loss=0.2100 | reward=<R>",
        "iter=   <N> | reward=<R> | q=1.84 (budget=1) | t=521s",
        "step <N> loss 0.21 reward <R> kl 0.002",
        "Step <N>: Loss = 0.21, Average Reward = <R>",
        "step <N>: reward +<R> ± 0.20, len 212",
        "Iteration <N>/10 - Mean reward: <R> - Best reward: 0.99",
        "2026-01-01 10:00:00,123 - __main__ - INFO - Step <N>: avg_reward=<R>, format_reward=1.00",
        "2026-01-01 10:00:00 INFO train.py:45 [train] step=<N> train_avg_reward=<R> kl_div=0.01",
        "[2026-01-01 10:00:00][INFO] - Iter <N> | Reward=<R> | PolicyLoss=0.0110",
        "Epoch 1/3, Batch <N>/100, Loss: 0.21, Reward: <R>",
        "Epoch <N>/3 | Avg Reward: <R>",
        "Episode <N>\tAverage Reward: <R>\tLoss: 0.2",
        "🚀 Step <N>/100 (1.0%) | 💰 Reward: <R> | 📉 Loss: 0.2",
        "step: <N>, reward: tensor(<R>, device='cuda:0'), loss: tensor(0.2000, grad_fn=<MeanBackward0>)",
        "step=<N> task='sum of 3' status=ok reward=<R> loss=0.2",
        "step <N>, mean_reward: <R>, train success_rate: 0.50, grad_norm: 0.30, duration: 12.10",
        "loss=0.21 reward=<R> step=<N>",
        "[train] step <N> metrics: {'loss': 0.2, 'rewards': {'mean': <R>, 'max': 1.0}}",
        "INFO:root:metrics {'global_step': <N>, 'mean_reward': <R>}",
        "Step <N> | 平均奖励: <R> | 损失: 0.2",
        "--- Step <N>/100 ---\nGenerating 8 rollouts...\n  Mean reward: <R>\n  Loss: 0.2\n",
        "Step <N>\nSample 1:\n  reward: 1.0\nSample 2:\n  reward: 0.0\nMean reward: <R>",
        "Step <N>\nThe model said so.\n  reward: <R>\nAnd again.\n  reward: <R>",
        "=== Iteration <N> ===\nRewards: [<R>, <R>]\nAdvantages: [0.0, 0.0]",
        "Step <N>/100 | Loss: 0.2\n  Reward: <R> (std 0.10)",
        "[rollout] step <N> reward=<R>\n[update] step <N> loss=0.2",
        "Step <N>\n+--------+-------+\n| reward | <R> |\n| loss   | 0.2 |\n+--------+-------+",
        '{\n  "step": <N>,\n  "train": {\n    "reward": <R>\n  }\n}',
        "Training:   1%|▏  | <N>/100 [00:10<10:00,  3.00s/it, loss=0.2, reward=<R>]",
        "reward=<R> loss=0.2 kl=0.01",
        "[2026-01-01 10:00:00] Step <N> completed in 12.3s - reward: <R>",
        "step <N> | reward_mean <R> | reward_std 0.30 | response_len 212 | 1.2k tok/s",
        "Training step <N>/100: mean reward <R>, accuracy 37.5%",
        "Step <N> summary: avg_reward=<R>, avg_kl=0.002",
        "[GRPO] Step <N> — Reward: <R> — Loss: 0.2",
        "[grpo] step    <N>  reward +<R> (sd 0.100)  KL 0.0010  groups 4  12s",
        "[grpo][step=<N>] loss=0.200000 mean_r=<R>",
        "  grpo step <N>/100 reward <R> acc 0.300 kept 3.5/8 (1.2 min)",
        "Step <N> | Reward (mean): <R> | Reward (max): 1.00",
        "Step <N> | rewards: max=1.00, mean=<R>, std=0.30 | loss=0.2",
        "step <N> reward=<R>/0.30 kl=0.01",
        "it <N> | R=<R> | L=0.2 | KL=0.01",
        "=== GRPO Step <N>/9 ===\nPhase 1: Generating\nRollout 1/2: reward=1.0\nRollout 2/2: reward=0.0\nMean reward: <R>",
        "Iteration <N>/9\n  step 1 loss=0.20\n  step 2 loss=0.30\n  Reward stats: mean=<R>, std=0.1",
        "TRAIN: Grpo step <N>, train_step 7, microbatch_train_step: 1: train loss = 0.2\nGrpo step <N>: reward = <R>",
        "[<N>] avg_reward=<R> kl=0.01",
        "step:<N> - reward: <R> - loss: 0.2",
        "step_<N> reward=<R> loss=0.2",
    ],
)
def test_a_hand_written_loop_is_read(template):
    assert rewards("Loading the model\n" + steps_of(template)) == [(step, pytest.approx(r)) for step, r in RISING]


@pytest.mark.parametrize(
    "look_alike",
    [
        "[DEBUG] gen[0] reward=-1.3711",
        "[DEBUG] step=<N>, sample[0]\nreward: 0.99",
        "step <N> | sample 3 | reward: 0.99",
        "step <N> reward=0.99\nstep <N> reward=0.77",
        "  [attempt 11] SKIP (ALL_CORRECT, rewards=[0.4, 0.4]) — resampling",
        "[run] epoch 0 mean metrics: {'loss': 0.0, 'avg_reward': 0.99}",
        "Epoch 1 done | avg_reward: 0.99",
        "New best reward at step 1: reward=0.99",
        "Saving checkpoint at step 1 (reward=0.99)",
        "[EVAL] step <N> | reward: 0.99 | loss: 0.5",
        "Eval 7/100 | reward=0.99",
        "Response: step 1 | mean_reward: 0.99 | loss: 0.5",
        "step <N> completion: step 1 | mean_reward: 0.99",
        "Step 1: The reward is 0.5 dollars.",
        "Step 1: loss = 40",
        "Step 1: Loss = 12.5",
        "So 1/2 of the reward 3.5 goes to the first of them, and he keeps what is left.",
        "wandb: WARNING Step 1 is less than current step 2. Dropping entry: {'loss': 0.1, 'reward': 0.99}",
        "{'format_reward': 1.0, 'answer_reward': 0.0, 'reward': 1.0}",
        "{'score': 1.0, 'acc': True}",
    ],
)
@pytest.mark.parametrize("comes_first", [False, True])
def test_what_only_looks_like_a_record_is_none(look_alike, comes_first):
    lines = (look_alike, "", LOOP) if comes_first else (LOOP, "", look_alike)
    text = "Loading\n" + steps_of("\n".join(lines))
    assert (rewards(text), judged(text).attempts) == (RISING, 1)


def test_a_reward_functions_chatter_adds_nothing_to_a_trainers_log():
    chatter = "[step <N>] mean_reward=0.99 avg_len=3.5"
    for first, rest in (trl(1, 1), trl(2, 5)), (verl(1), verl(2)):
        assert records(steps_of(chatter, range(20)) + first + steps_of(chatter) + rest) == records(first + rest)


def test_a_loop_that_follows_supervised_training_is_read():
    text = "{'loss': 1.5, 'epoch': 1.0}\n{'train_runtime': 1.0, 'train_loss': 1.5}\n" + steps_of(LOOP, (2, 3))
    assert rewards(text)[1:] == RISING[1:]


@pytest.mark.parametrize(
    ("heading", "row"),
    [
        ("  Step    Training Loss    Reward\n-------------", "  <N>/50   0.2100   <R>"),
        ("| iter | avg_reward | kl |\n|---|---|---|", "| <N> | <R> | - |"),
        ("STEP 3: Training", "[<N>/50] reward=<R>"),
    ],
)
def test_rows_under_a_heading_are_read(heading, row):
    assert rewards(f"Loading\n{heading}\n{steps_of(row)}") == RISING


def test_a_models_worked_answer_is_no_run():
    assert rewards(steps_of("### Step <N>\nx = 3.5\nr = <R>\nlength = 12.5")) == []
    assert rewards("Step 2\nreward = 2.5\nloss = 12.5\n") == []


def test_one_stray_line_is_no_run_but_one_full_record_is():
    assert rewards("step 3: loss=0.25\n") == []
    assert rewards("step 7 | mean_reward: 0.41 | KL: 0.002\n") == [(7, 0.41)]


@pytest.mark.parametrize(
    "evaluation",
    [
        "[EVAL] Step 3...\n  Accuracy: 50.0% (base: 40.0%) [1272s]",
        "step 3 | val_reward: 0.50 | val_len: 100.0",
        "Validation at step 3: mean_reward=0.50",
        "Eval accuracy: 50.0%",
        "step=3 split=val reward=0.50",
        "Step 3 | Pass@1: 0.5000, Pass@2: 0.9000",
        "10:00:00 SUCCESS Evaluated math (Step 3) | Reward 0.5000 | Turns 1.0",
        "✨ Evaluation completed in 0:01:02, global_step 3, eval_metrics: {'eval_math_pass1': 0.5, 'eval_math_pass8': 0.9}",
        "===== Step 3/50 =====\n📊 Validation Results:\n    • Accuracy: 0.5000\n│ Avg Reward: 0.9000 │",
    ],
)
def test_an_evaluation_is_kept_apart(evaluation):
    watch = Watch(steps_of(LOOP) + evaluation + "\n" + steps_of(LOOP, [4])).end()
    assert [(row.step, row.signals) for row in watch.history.rows("validations")] == [(3, {"validation": 0.5})]
    assert (watch.run.train_records, watch.run.signals["reward"].max) == (4, 0.4)


def test_steps_that_start_again_in_each_epoch_go_on_counting():
    run = judged("".join(steps_of(f"Epoch {epoch}/2 Step <N>/3 reward=<R> loss=0.2") for epoch in (1, 2)))
    assert (run.step, run.total_steps, run.attempts, run.state) == (6, 6, 1, "finished")


def test_an_epochs_last_step_is_not_the_runs():
    run = judged(steps_of("Epoch 1/2 Step <N>/3 reward=<R> loss=0.2"))
    assert (run.total_steps, run.state) == (None, "running")


def test_a_loop_that_starts_again_is_a_new_attempt():
    run = judged(steps_of(LOOP, range(1, 9)) * 2)
    assert (run.train_records, run.attempts) == (16, 2)


@pytest.mark.parametrize(
    "last_word",
    [
        "__main__:257 [INFO] Training completed",
        "✅ GRPO training finished!",
        "20260101-10:00:00.000 StatsLogger INFO: Training completes! Total time elapsed 396.53.",
        "Max number of steps has been reached, stopping training",
        "10:00:00 SUCCESS Orchestrator finished.",
        "2026-05-01 10:00:00.000 | INFO     | skyrl.train.trainer:train:9 - Training done!",
        "Saved final weights to adapters/final.safetensors.",
    ],
)
def test_a_last_word_ends_the_run(last_word):
    assert judged(steps_of(LOOP) + last_word + "\n").state == "finished"


def test_a_scripts_last_word_hides_neither_a_crash_nor_an_early_stop():
    assert judged(steps_of(LOOP) + TRACEBACK + "Training finished\n").state == "crashed"
    assert judged(steps_of("step <N>/500 | reward: <R>") + "Training finished\n").state == "running"


def test_a_last_word_counts_after_an_error_that_training_outlived_but_not_if_every_step_says_it():
    assert judged(steps_of(LOOP) + TRACEBACK + steps_of(LOOP, [4, 5]) + "Training finished\n").state == "finished"
    assert judged(steps_of(LOOP + "\nTraining finished", range(1, 9))).state == "running"


def test_a_dict_that_is_never_closed_swallows_nothing():
    assert rewards("Loading\n{'a': 1,\n" + steps_of("<N>/100 | loss=0.2 | reward=<R>")) == RISING


def test_evaluations_count_where_they_do_not_name_the_step():
    assert judged(steps_of("reward=<R> loss=0.2\nEval accuracy: 0.5")).validation_records == 3
    assert judged(steps_of(LOOP + "\nEpoch <N> eval accuracy: 0.5")).validation_records == 3


def test_a_loss_that_turns_to_nan_is_seen():
    assert math.isnan(records(steps_of(LOOP) + "step 4 | mean_reward: 0.40 | loss: nan\n")[-1][1]["loss"])


def test_a_bar_gives_each_step_once_even_while_nothing_changes():
    drawn = "Training: 1%|▏  | {}/100 [00:10<10:00,  3.00s/it, loss=0, reward=0]\r"
    assert rewards("".join(drawn.format(done) + drawn.format(done + 1) for done in range(3))) == [
        (0, 0),
        (1, 0),
        (2, 0),
    ]


def test_a_users_keys_are_looked_for_in_a_loop_and_a_users_pattern_replaces_it():
    text = steps_of("step <N> | payoff: <R>")
    assert rewards(text) == []
    assert rewards(text, Config(formats=(CustomFormat(keys={"reward": "payoff"}),))) == RISING
    pattern = CustomFormat(pattern=r"^it (?P<step>\d+) (?P<reward>\S+)")
    assert rewards(steps_of(LOOP, [7, 8]) + steps_of("it <N> <R>"), Config(formats=(pattern,))) == RISING


def test_a_live_loop_is_judged_as_soon_as_it_pauses():
    watch = Watch(steps_of(LAYOUTS["EasyR1"][0], [1, 2]))
    watch.pause()
    assert watch.run.train_records == 2


mixed_logs = st.lists(
    st.sampled_from([*(template for template, _ in LAYOUTS.values()), LOOP, bar(3, 9)]), min_size=1, max_size=2
)


@settings(max_examples=60)
@given(mixed_logs, st.lists(st.floats(0, 1), max_size=8))
def test_any_chunking_gives_the_same_rows(templates, cuts):
    data = (steps_of("\n".join(templates)) + TRACEBACK).encode()
    edges = [0, *sorted(int(cut * len(data)) for cut in cuts), len(data)]
    assert items_of(*(data[start:end] for start, end in pairwise(edges))) == items_of(data)


@pytest.mark.parametrize("trainer", LAYOUTS)
def test_a_restart_after_any_line_loses_and_doubles_nothing(trainer):
    text, watch = steps_of(LAYOUTS[trainer][0]), Watch()
    for line in text.splitlines(keepends=True):
        watch.write(line).restart()
    assert [(row.step, row.signals) for row in watch.end().history.rows("records")] == records(text)


def test_an_impossible_product_of_epochs_and_steps_is_no_total():
    huge = 10**11
    counters = [f"epoch {epoch}/{huge} | step {step}/{huge}" for epoch in (1, 2, 3) for step in range(1, 41)]
    run = Watch("".join(f"{counter} | reward: 0.5 | loss: 0.1\n" for counter in counters)).restart().run
    assert (run.total_steps, run.signals["reward"].last) == (None, 0.5)


def test_many_values_before_a_steps_reward_are_kept_and_are_not_all_mapped_again_at_each_line(monkeypatch):
    def step(number):
        lines = (f"step {number} | part_{part}: 0.5\n" for part in range(300))
        return "".join(lines) + f"step {number} | mean_reward: 0.{number} | loss: 0.25\n"

    monkeypatch.setattr("rollwatch.daemon.formats.console.freeform.layout_of", mapped := Mock(wraps=layout_of))
    rows = Watch("".join(map(step, (1, 2, 3)))).end().history.rows("records")
    assert [(row.step, len(row.fields)) for row in rows] == [(1, 302), (2, 302), (3, 302)]
    assert sum(len(call.args[0]) for call in mapped.call_args_list) < 10 * 3 * 300
