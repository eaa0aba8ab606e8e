"""`log` and `Callback`, in real scripts. `benchmarks/live_trl.py` tries the callback with a real Trainer."""

import os
from types import SimpleNamespace

import pytest

import rollwatch

TRAINER = """
import shutil, sys, rollwatch
from pathlib import Path
from types import SimpleNamespace

callback = rollwatch.Callback()
args = SimpleNamespace(output_dir="out", to_dict=lambda: {"beta": 0.04, "hub_token": "s3cret"})

def train(first, last, is_first_process=True):
    state = SimpleNamespace(global_step=first - 1, max_steps=40, is_world_process_zero=is_first_process)
    callback.on_train_begin(args, state, None)
    for state.global_step in range(first, last + 1):
        callback.on_step_end(args, state, None)
        if state.global_step % 5 == 0:
            callback.on_log(args, state, None, logs={"loss": 0.1, "reward": 0.5, "epoch": state.global_step / 100})
        if state.global_step % 10 == 0:
            Path(f"out/checkpoint-{state.global_step}").mkdir(parents=True)
            Path(f"out/checkpoint-{state.global_step}/model.safetensors").write_text("weights")
            shutil.rmtree(f"out/checkpoint-{state.global_step - 20}", ignore_errors=True)
            callback.on_save(args, state, None)
    if last == 40:
        callback.on_log(args, state, None, logs={"train_runtime": 9.0, "train_loss": 0.1})
        callback.on_train_end(args, state, None)
"""
LOOP = """
import rollwatch
for step in range(1, 11):
    rollwatch.log({"loss": 0.1, "reward": step / 10}, step=step)
"""


def only_run(folder):
    [run] = rollwatch.report(next(folder.rglob("rollwatch.jsonl")))
    return run


def test_the_callback_records_what_a_console_hides(run_script, tmp_path):
    assert run_script(TRAINER, "train(1, 40); 1 / 0").returncode == 1
    run = only_run(tmp_path)
    assert (run["state"], run["train_records"], run["attempts"], run["alerts"], run["skipped"]) == (
        "finished",
        8,
        1,
        [],
        {},
    )
    assert (run["step"], run["step_estimated"], run["total_steps"]) == (40, False, 40)
    assert [(one["step"], one["path"]) for one in run["checkpoints"]] == [
        (step, f"{tmp_path}/out/checkpoint-{step}") for step in (30, 40)
    ]
    assert "s3cret" not in (tmp_path / "out/rollwatch.jsonl").read_text()


@pytest.mark.parametrize(("cause", "state"), [("pass", "finished"), ("signal.raise_signal(15)", "crashed")])
def test_a_trainer_that_ends_early_has_finished_unless_it_was_preempted(run_script, tmp_path, cause, state):
    ending = "callback.on_train_end(args, SimpleNamespace(global_step=27, max_steps=40), None)"
    run_script(TRAINER, "import signal; signal.signal(15, lambda *_: None)", "train(1, 27)", cause, ending)
    assert only_run(tmp_path)["state"] == state


def test_an_exception_is_a_crash_with_its_cause_and_a_resume_is_the_same_run(run_script, tmp_path):
    done = run_script(TRAINER, "train(1, 27); raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')")
    assert done.stderr.count("Traceback") == 1
    run = only_run(tmp_path)
    assert (run["state"], [alert["rule"] for alert in run["alerts"]]) == ("crashed", ["crash"])
    assert "ran out of GPU memory at train.py:" in run["alerts"][0]["message"]

    run_script(TRAINER, "train(21, 40)")
    run = only_run(tmp_path)
    assert (run["state"], run["attempts"], [one["step"] for one in run["checkpoints"]]) == ("finished", 2, [30, 40])


@pytest.mark.parametrize(
    ("script", "state"),
    [
        ((TRAINER, "train(1, 7); sys.exit(1)"), "crashed"),
        ((TRAINER, "train(1, 7); raise KeyboardInterrupt"), "stopped"),
        ((LOOP,), "finished"),
        ((LOOP, "1 / 0"), "crashed"),
        ((LOOP, "import sys; sys.excepthook = sys.__excepthook__; 1 / 0"), "crashed"),
        ((LOOP, "import os; assert os.fork(); os.wait(); os._exit(0)"), "running"),
    ],
)
def test_how_a_script_ends_is_how_its_run_ends(run_script, tmp_path, script, state):
    run_script(*script)
    assert only_run(tmp_path)["state"] == state


def test_a_training_that_is_tried_again_is_not_blamed_for_what_the_script_does_next(run_script, tmp_path):
    run_script(TRAINER, "train(1, 7); callback = rollwatch.Callback(); train(1, 40); 1 / 0")
    assert (only_run(tmp_path)["state"], only_run(tmp_path)["alerts"]) == ("finished", [])


def test_another_rank_records_nothing_but_its_exception(run_script, tmp_path):
    run_script(LOOP, RANK="3", WORLD_SIZE="4")
    assert not (tmp_path / "rollwatch.jsonl").exists()
    run_script(TRAINER, "train(1, 7, is_first_process=False); 1 / 0", RANK="3", WORLD_SIZE="4")
    run = only_run(tmp_path)
    assert (run["train_records"], "on rank 3" in run["alerts"][0]["message"]) == (0, True)


@pytest.mark.parametrize("world", [{}, {"WORLD_SIZE": "1"}])
def test_a_rank_outside_any_world_is_some_other_setting(run_script, tmp_path, world):
    run_script(LOOP, RANK="16", **world)
    assert (only_run(tmp_path)["train_records"], only_run(tmp_path)["state"]) == (10, "finished")


@pytest.mark.parametrize("script", [LOOP, TRAINER + "train(1, 7)"], ids=["log", "callback"])
def test_no_secret_that_an_error_quotes_is_written(run_script, tmp_path, script):
    shaped, shapeless = "hf_" + "aB3dE" * 7, "correct-horse-battery"
    raising = "import os; raise ValueError('x' * 1990 + ' ' + os.environ['K'] + '\\n' + os.environ['JUDGE_TOKEN'])"
    run_script(script, raising, K=shaped, JUDGE_TOKEN=shapeless)
    text = next(tmp_path.rglob("rollwatch.jsonl")).read_text()
    assert ("ValueError" in text, shaped[:7] in text, shapeless in text) == (True, False, False)


def test_no_secret_in_a_key_a_setting_or_a_path_is_written(run_script, tmp_path):
    script = """
        import os
        known = os.environ["JUDGE_API_KEY"]
        args.output_dir = f"out/{known}"
        args.to_dict = lambda: {"note": "x" * 150 + known, "kwargs": [{"api_keys": ["hunter2"]}], "beta": 0.04}
        callback = rollwatch.Callback("rollwatch.jsonl")
        state = SimpleNamespace(global_step=1, max_steps=9, is_world_process_zero=True)
        callback.on_train_begin(args, state, None)
        callback.on_log(args, state, None, logs={"eval_loss": 1, f"reward/{known}": 1, "latency/https://me:hunter2@judge": 2})
        Path(args.output_dir, "checkpoint-1").mkdir(parents=True)
        callback.on_save(args, state, None)
        raise ValueError(f"{known} in {os.environ['PWD']}")
    """
    run_script(TRAINER, script, JUDGE_API_KEY="correct-horse-battery", BEST_KEY="eval_loss", PWD="/some/folder")
    text = (tmp_path / "rollwatch.jsonl").read_text()
    assert [secret for secret in ("correct", "hunter2") if secret in text] == []
    assert [kept for kept in ("0.04", "eval_loss", "reward/", "checkpoint-1", "/some/folder") if kept not in text] == []


def test_whatever_holds_one_number_is_logged(run_script, tmp_path):
    script = """
        import numpy, rollwatch
        for loss in numpy.float32(0.5), numpy.array([0.25]):
            rollwatch.log({"loss": loss, "reward": {"mean": 1}, "many": numpy.ones(3), "text": "hi", "thing": object()})
    """
    assert run_script(script).stderr == ""
    columns = rollwatch.series(tmp_path / "rollwatch.jsonl")
    assert columns == {
        "run": [tmp_path.name] * 2,
        "attempt": [1, 1],
        "step": [1, 2],
        "loss": [0.5, 0.25],
        "reward/mean": [1, 1],
    }


def test_nothing_raises_into_the_loop_or_blocks_it(run_script, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    script = """
        import rollwatch
        for _ in range(2000):
            for path in "/dev/full", "train.py/log", "pipe", None:
                rollwatch.log({"loss": 1.0}, path=path)
        rollwatch.log(None)
        rollwatch.log({"loss": 1.0}, step="seven")
        rollwatch.Callback().on_train_begin(None, None, None)
    """
    done = run_script(script)
    assert done.returncode == 0
    assert 0 < done.stderr.count("could not record this run") == done.stderr.count("\n") < 10


def test_a_line_that_a_kill_cut_short_costs_no_other(run_script, tmp_path):
    (tmp_path / "rollwatch.jsonl").write_text('{"rollwatch": 1, "event": "metr')
    run_script(LOOP)
    assert (only_run(tmp_path)["train_records"], only_run(tmp_path)["skipped"]) == (10, {"unparsable": 1})


def test_the_callback_takes_every_event_that_transformers_has(tmp_path):
    from transformers.trainer_callback import CallbackHandler, TrainerCallback, TrainerControl, TrainerState

    handler = CallbackHandler([rollwatch.Callback(tmp_path / "rollwatch.jsonl")], None, None, None, None)
    args, state, control = (
        SimpleNamespace(output_dir=tmp_path, to_dict=dict),
        TrainerState(max_steps=9),
        TrainerControl(),
    )
    events = [name for name in vars(TrainerCallback) if name.startswith("on_") and name != "on_train_end"]
    for event in [*events, "on_train_end"]:
        assert handler.call_event(event, args, state, control, logs={"loss": 0.5}) is control
        state.global_step += 1
    assert (only_run(tmp_path)["state"], only_run(tmp_path)["train_records"]) == ("finished", 1)


def test_the_daemon_follows_a_loop_and_announces_its_death(run_script, tmp_path, start_daemon, receiver):
    daemon = start_daemon(tmp_path, "--webhook", receiver.url)
    run_script(LOOP, "raise ValueError('no reward server')")
    [note] = receiver.firing(1)
    assert (note["rule"], "no reward server" in note["message"]) == ("crash", True)
    assert [run["train_records"] for run in daemon.runs().values()] == [10]
