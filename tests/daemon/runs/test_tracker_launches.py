"""The files that one launch makes its tracker write side by side."""

import json
import os
import struct

import pytest

from tests.support.files import event, event_file, history, read, rows_of, wandb_file
from tests.support.folders import outline, reported, wait_for_outline, write
from tests.support.logs import TRACEBACK, append
from tests.support.processes import eventually

DEATH = [{"output_raw": {"line": TRACEBACK}}, {"exit": {"exit_code": 1}}]


def wandb(folder, began, records, written_at):
    write(folder, name := f"wandb/offline-run-20260101_{began}-ab12/run-ab12.wandb", wandb_file(*records))
    os.utime(folder / name, (1e9 + written_at,) * 2)


def slime(folder, hour, rollouts, steps_a_rollout, ending):
    """Nine in ten answers loop from rollout 40, which only the sampler logs."""
    sizes = {"rollout_batch_size": 32, "n_samples_per_prompt": 8, "global_batch_size": 256 // steps_a_rollout}
    config = {"config": {"update": [{"key": key, "value_json": json.dumps(size)} for key, size in sizes.items()]}}
    sampled, trained = [], []
    for number in rollouts:
        sampled += [
            {"rollout/step": number, "rollout/response_len/mean": 400, "rollout/repetition_frac": 0.9 * (number >= 40)}
        ]
        trained += [
            {"rollout/step": number, "rollout/raw_reward": 0.5 + number % 5 / 100, "rollout/response_lengths": 400}
        ]
        steps = range(number * steps_a_rollout, (number + 1) * steps_a_rollout)
        trained += [{"train/step": step, "train/loss": 0.01, "train/grad_norm": 0.3} for step in steps]
    wandb(folder, f"{hour}0000", [config, *ending], hour * 3600 + 1)
    wandb(folder, f"{hour}0010", [config, *(history(*one) for one in enumerate(sampled)), {"exit": {}}], hour * 3600)
    wandb(folder, f"{hour}0040", [config, *(history(*one) for one in enumerate(trained))], hour * 3600)


@pytest.mark.parametrize("steps_a_rollout", [1, 4])
def test_slimes_processes_share_one_wandb_id_and_are_one_attempt(tmp_path, steps_a_rollout):
    slime(tmp_path, 10, range(60), steps_a_rollout, DEATH)
    [run] = reported(tmp_path)
    assert (run["train_records"], run["attempts"], len(run["sources"])) == (60 * steps_a_rollout, 1, 3)
    onsets = {alert["rule"]: alert["onset_step"] for alert in run["alerts"]}
    assert (onsets.keys(), onsets["repetition"]) == ({"repetition", "crash"}, 40 * steps_a_rollout)


def test_a_samplers_file_that_is_flushed_late_is_judged_while_the_run_goes_on(tmp_path, start_daemon):
    slime(tmp_path, 10, range(60), 1, [])
    [sampler] = tmp_path.glob("wandb/*0010*/*.wandb")
    whole = sampler.read_bytes()
    sampler.write_bytes(whole[: len(whole) // 2])
    for path in tmp_path.glob("wandb/*/*.wandb"):
        path.touch()
    daemon = start_daemon(tmp_path)
    wait_for_outline(daemon, {(name := "wandb/offline-run-20260101_100040-ab12"): (60, 1, "running")})
    append(sampler, whole[len(whole) // 2 :])
    eventually(lambda: [alert["rule"] for alert in daemon.runs()[name]["alerts"]] == ["repetition"])


def test_a_resume_of_such_a_run_is_its_second_attempt(tmp_path):
    slime(tmp_path, 10, range(20), 1, DEATH)
    slime(tmp_path, 11, range(15, 30), 1, [])
    assert list(outline(reported(tmp_path)).values()) == [(35, 2, "running")]


@pytest.mark.parametrize(("began", "state"), [(11, "running"), (13, "crashed")])
def test_a_relaunch_that_died_before_it_trained_takes_its_turn(tmp_path, began, state):
    for hour, steps in (10, range(1, 20)), (12, range(20, 30)):
        wandb(tmp_path, f"{hour}0000", [history(step, {"reward": 0.5}) for step in steps], hour * 3600)
    wandb(tmp_path, f"{began}0000", DEATH, began * 3600)
    [run] = reported(tmp_path)
    assert (run["train_records"], run["state"]) == (29, state)


def curve(tag, value):
    return event_file([(step, {tag: value(step)}) for step in range(1, 301)])


@pytest.mark.parametrize(
    ("own", "joint", "name"),
    [
        (curve("loss", lambda _: 0.25), "_", "events.out.tfevents.170000000{0}.n1.77.{0}"),
        (event_file(), "/", "events.out.tfevents.170000000{0}.n1"),
    ],
    ids=["PyTorch, beside scalars", "tensorboardX, alone"],
)
def test_the_folders_of_add_scalars_are_keys_of_one_run(tmp_path, start_daemon, own, joint, name):
    write(tmp_path, f"ppo/{name.format(0)}", own)
    write(tmp_path, f"ppo/reward{joint}total/{name.format(1)}", curve("reward", lambda step: step < 200))
    write(tmp_path, f"ppo/reward{joint}format/{name.format(2)}", curve("reward", lambda _: 0.125))
    [run] = runs = reported(tmp_path)
    assert outline(runs) == {"ppo": (300, 1, "running")}
    assert (run["signals"]["reward"]["first"], run["signals"]["reward/format"]["count"]) == (1, 300)
    assert (run["health"], run["incidents"][0]["onset_step"]) == ("critical", 200)
    wait_for_outline(daemon := start_daemon(tmp_path), outline(runs))

    (tmp_path / "ppo").rename(tmp_path / "moved")
    eventually(lambda: all("/moved" in source for source in daemon.runs()["ppo"]["sources"]), explain=daemon.runs)
    wait_for_outline(daemon, outline(runs))


def test_runs_of_other_processes_stay_apart_whatever_their_folders_are_called(tmp_path):
    write(tmp_path, "events.out.tfevents.1700000000.n1.7.0", event_file())
    for name, pid in ("reward_shaped", 77), ("reward/plain", 78):
        write(tmp_path, f"{name}/events.out.tfevents.1700000009.n1.{pid}.0", curve("reward", lambda _: 0.5))
    assert outline(reported(tmp_path)).keys() == {"reward_shaped", "reward/plain"}


def test_scalars_with_no_step_are_counted_but_not_those_of_a_first_step_among_others():
    stepless = read(event_file([(0, {"reward": number / 64, "loss": 0.5}) for number in range(30)])).run
    assert (stepless.train_records, stepless.step_estimated, stepless.signals["reward"].last) == (30, True, 29 / 64)
    accumulated = read(event_file([(number // 8, {"loss": 0.5}) for number in range(32)])).run
    assert (accumulated.train_records, accumulated.attempts) == (4, 1)


@pytest.mark.parametrize(
    "tensor",
    [
        {"dtype": 17, "int_val": [7]},
        {"dtype": 22, "uint32_val": [7]},
        {"dtype": 23, "uint64_val": [7]},
        *(
            {"dtype": dtype, "tensor_content": struct.pack(form, 7)}
            for dtype, form in ((17, "<H"), (22, "<I"), (23, "<Q"))
        ),
    ],
)
def test_unsigned_tensors_are_read(tensor):
    assert rows_of(event_file() + event(1, tag="tokens", tensor=tensor)) == [(1, {"tokens": 7})]
