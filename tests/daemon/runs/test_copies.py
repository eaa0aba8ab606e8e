"""A run's folder as it lies on disk."""

import json

import pytest

from tests.support import files
from tests.support.copies import console, events, prefixed, rows, state, wandb
from tests.support.folders import add_one_by_one, outline, reported, wait_for_outline, write
from tests.support.logs import TRACEBACK, bar, verl
from tests.support.processes import eventually, rollwatch

EVENTS = "out/runs/Dec25_09-00-00_node0/events.out.tfevents.1798190000.node0.1.0"
LATER_EVENTS = "out/runs/Dec25_11-00-00_node0/events.out.tfevents.1798197200.node0.2.0"
WANDB = "wandb/run-20261225_090000-abc/run-abc.wandb"


def sweep(folder, tracker_folder, **options):
    return {
        name: content
        for seed in (1, 2)
        for name, content in {
            folder.format(seed) + ".log": console(rows(1, 20, seed, **options)),
            tracker_folder.format(seed) + "/events.out.tfevents.1.node0": events(rows(1, 20, seed, **options)),
        }.items()
    }


# The files, and each run's records, attempts and state.
CASES = {
    "every kind": (
        {
            "train.log": console(rows(1, 40)) + TRACEBACK,
            EVENTS: events(rows(1, 40)),
            WANDB: wandb(rows(1, 35)),
            "out/checkpoint-300/trainer_state.json": state(rows(1, 30)),
        },
        {"train": (40, 1, "crashed")},
    ),
    "no console": ({EVENTS: events(rows(1, 40)), WANDB: wandb(rows(1, 35))}, {"out": (40, 1, "running")}),
    "a resume that the console goes on with": (
        {
            "train.log": console(rows(1, 25)) + TRACEBACK + console(rows(21, 40, seed=1)),
            EVENTS: events(rows(1, 25)),
            LATER_EVENTS: events(rows(21, 40, seed=1)),
            "out/checkpoint-400/trainer_state.json": state(rows(1, 20) + rows(21, 40, seed=1)),
        },
        {"train": (45, 2, "running")},
    ),
    "a fresh start that the console goes on with": (
        {
            "train.log": console(rows(1, 25)) + TRACEBACK + console(rows(1, 10, seed=1)),
            EVENTS: events(rows(1, 25)),
            LATER_EVENTS: events(rows(1, 10, seed=1)),
        },
        {"train": (35, 2, "running")},
    ),
    "a console with only a bar, a save and an error": (
        {
            "train.log": bar(0, 1000)
            + bar(200, 1000)
            + "\nSaving model checkpoint to out/checkpoint-200\n"
            + TRACEBACK,
            EVENTS: events(rows(1, 20)),
        },
        {"train": (20, 1, "crashed")},
    ),
    "a sweep that parts after its warm-up": (
        sweep("logs/lr{}", "tb/lr{}", equal_until=12),
        {"logs/lr1": (20, 1, "running"), "logs/lr2": (20, 1, "running")},
    ),
    "a sweep of equal runs in folders of their own": (
        sweep("lr{}/train", "lr{}/tb", equal_until=99),
        {"lr1/train": (20, 1, "running"), "lr2/train": (20, 1, "running")},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_report_has_each_record_once_at_the_trainers_own_step(tmp_path, case):
    contents, expected = CASES[case]
    for name, content in contents.items():
        write(tmp_path, name, content)
    runs = reported(tmp_path)
    assert outline(runs) == expected
    assert all(run["step"] % 10 == 0 and not run["step_estimated"] for run in runs)
    assert all(run["signals"]["loss"]["count"] == run["train_records"] for run in runs)


@pytest.mark.parametrize("order", [1, -1], ids=["in order", "last first"])
@pytest.mark.parametrize("case", [case for case in CASES if "equal runs" not in case])
def test_the_daemon_joins_them_whichever_appears_first(start_daemon, tmp_path, case, order):
    contents, expected = CASES[case]
    daemon = start_daemon(tmp_path)
    add_one_by_one(daemon, tmp_path, contents, order)
    wait_for_outline(daemon, expected)
    daemon.kill(), daemon.start()
    wait_for_outline(daemon, expected)


def test_a_checkpoint_from_after_a_resume_lends_its_steps_and_hides_nothing_of_the_first_attempt(tmp_path):
    write(tmp_path, "train.log", console(rows(1, 30, collapse=21)) + TRACEBACK + console(rows(21, 40)))
    write(tmp_path, "out/checkpoint-400/trainer_state.json", state(rows(1, 40)))
    (run,) = reported(tmp_path)
    assert (run["train_records"], run["attempts"], run["alerts"][0]["onset_step"]) == (50, 2, 210)


def test_copies_that_cannot_be_told_apart_are_not_joined(tmp_path):
    for name, content in sweep("logs/lr{}", "tb/lr{}", equal_until=99).items():
        write(tmp_path, name, content)
    assert [run["train_records"] for run in reported(tmp_path)] == [20] * 4


@pytest.mark.parametrize("leader", ["train.log", EVENTS])
def test_a_failure_is_one_page_as_soon_as_any_copy_shows_it(start_daemon, tmp_path, receiver, leader):
    writers = {"train.log": console, EVENTS: lambda rows: files.scalars(prefixed(rows))}
    daemon = start_daemon(tmp_path, "--webhook", receiver.url)
    write(tmp_path, "train.log", console(rows(1, 20))), write(tmp_path, EVENTS, events(rows(1, 20)))
    eventually(lambda: daemon.runs().get("train", {}).get("skipped") == {"repeated": 20} and len(daemon.runs()) == 1)
    for name in sorted(writers, key=lambda name: name != leader):
        write(tmp_path, name, writers[name](rows(21, 30, collapse=21)))
        receiver.firing(1)
    eventually(lambda: daemon.runs()["train"]["skipped"] == {"repeated": 30})
    run = daemon.runs()["train"]
    assert (run["train_records"], run["step"], len(receiver.received)) == (30, 300, 1)
    for key in "loss", "train/loss":
        assert len(daemon.json(f"/api/series?name=train&key={key}")["series"][key][0]["steps"]) == 30


BYSTANDERS = {
    "data/train.jsonl": (json.dumps({"question": "what is it? " * 200, "answer": "it is"}) + "\n") * 2000,
    "data/prompts.txt": "Solve this.\n",
    "data/sizes.csv": "name,size\na,1\n",
    "wandb/run-20261225_090000-abc/logs/debug.log": "2026-12-25 INFO setting up\n",
    "old/noisy.log": "loading\n",
}


def test_bystanders_are_no_runs_and_a_report_names_them(start_daemon, tmp_path, receiver):
    for name, content in (BYSTANDERS | {"train.log": console(rows(1, 9)), "metrics.jsonl": ""}).items():
        write(tmp_path, name, content)
    done = rollwatch("report", "--json", tmp_path, "--exclude", "old")
    assert [run["name"] for run in json.loads(done.stdout)["runs"]] == ["train"]
    assert [name for name in BYSTANDERS if name not in done.stderr] == ["wandb/run-20261225_090000-abc/logs/debug.log"]
    assert outline(reported(tmp_path / "data/train.jsonl")) == {"train": (0, 1, "waiting")}
    assert "name a file" in rollwatch("report", tmp_path / "data").stderr

    daemon = start_daemon(tmp_path, f"{tmp_path}/**/*.log", "--exclude", "**/noisy.log", "--webhook", receiver.url)
    write(tmp_path, "metrics.jsonl", '{"step": 1, "reward": 0.25}\n')
    wait_for_outline(daemon, {"train": (9, 1, "running"), "metrics": (1, 1, "running")})
    assert receiver.received == []


def test_event_files_of_one_folder_are_one_stream_and_an_earlier_one_may_go_on(start_daemon, tmp_path):
    first, of_another_rank, resumed = (f"tb/events.out.tfevents.{time}.node0" for time in (998, 999, 1000))
    write(tmp_path, first, events(rows(1, 5))), write(tmp_path, of_another_rank, files.event_file())
    daemon = start_daemon(tmp_path)
    daemon.read(tmp_path.name, 5)
    write(tmp_path, first, files.scalars(prefixed(rows(6, 20))))
    daemon.read(tmp_path.name, 20), daemon.kill()
    write(tmp_path, resumed, events(rows(11, 30)))
    daemon.start()
    wait_for_outline(daemon, {tmp_path.name: (40, 2, "running")})
    assert outline(reported(*(tmp_path / "tb").iterdir())) == {tmp_path.name: (40, 2, "running")}


def test_each_new_checkpoint_gives_only_what_is_new(start_daemon, tmp_path):
    daemon = start_daemon(tmp_path)
    for records in 5, 10, 15:
        write(tmp_path, f"out/checkpoint-{10 * records}/model.safetensors", "weights")
        write(tmp_path, f"out/checkpoint-{10 * records}/trainer_state.json", state(rows(1, records)))
        wait_for_outline(daemon, {"out": (records, 1, "running")})
    assert [one["path"] for one in daemon.runs()["out"]["checkpoints"]] == [
        f"{tmp_path}/out/checkpoint-{n}" for n in (50, 100, 150)
    ]


def test_a_samplers_own_folder_of_events_is_no_second_run(tmp_path):
    sampler = [(step, {"rollout/response_len/mean": 300.0, "rollout/truncated": 0.25}) for step in range(9)]
    write(tmp_path, "a/events.out.tfevents.100.node0", events(rows(1, 9)))
    write(tmp_path, "b/events.out.tfevents.103.node0", files.event_file(sampler))
    assert outline(reported(tmp_path)) == {"a": (9, 1, "running")}


def test_files_named_by_their_seeds_are_no_series(tmp_path):
    for seed in 1, 2:
        write(tmp_path, f"{seed}.jsonl", "".join(json.dumps(row | {"step": n}) + "\n" for n, row in rows(1, 9, seed)))
    assert outline(reported(tmp_path)) == {"1": (9, 1, "running"), "2": (9, 1, "running")}


def test_a_table_of_several_runs_gives_each_its_own_verdict(start_daemon, tmp_path):
    lines = (f'"{step}","0.5{step % 7}","{0.5 if step < 5 else ""}"\n' for step in range(1, 10))
    write(tmp_path, "export.csv", '"Step","base - reward","lr/2 - reward"\n' + "".join(lines))
    expected = {"base": (9, 1, "running"), "lr-2": (4, 1, "running")}
    assert outline(reported(tmp_path / "export.csv")) == expected
    wait_for_outline(start_daemon(tmp_path), expected)


def dump(step, answer="So the answer is 4"):
    samples = ({"input": f"q{n // 4}", "output": answer, "score": float(n <= step % 4), "step": step} for n in range(8))
    return "".join(json.dumps(sample) + "\n" for sample in samples)


def scored(step):
    return verl(step, **{"critic/score/mean": (step % 4 + 1) / 8})


def test_a_dump_of_rollouts_is_read_in_order_and_adds_its_rates_to_the_trainers_records(start_daemon, tmp_path):
    write(tmp_path, "train.log", "".join(map(scored, range(1, 13))))
    for step in range(1, 13):
        write(tmp_path, f"rollouts/{step}.jsonl", dump(step)), write(tmp_path, f"val_dump/{step}.jsonl", dump(step))
    daemon = start_daemon(tmp_path)
    eventually(
        lambda: daemon.runs().get("train", {}).get("signals", {}).get("reward_zero/total", {}).get("count") == 12
    )
    (
        daemon.kill(),
        write(tmp_path, "rollouts/13.jsonl", dump(13)),
        write(tmp_path, "train.log", scored(13)),
        daemon.start(),
    )
    eventually(lambda: daemon.runs()["train"]["signals"]["reward_zero/total"]["count"] == 13)
    assert outline(daemon.runs().values()) == outline(reported(tmp_path)) == {"train": (13, 1, "running")}
    assert daemon.metric("rollwatch_reward_zero_ratio", component="total") == pytest.approx(1 - 32 / 13 / 8)


def test_a_contradiction_undoes_a_join_and_a_mute_goes_to_both_runs(start_daemon, tmp_path):
    write(tmp_path, "train.log", console(rows(1, 8, 1, equal_until=8)))
    write(tmp_path, EVENTS, events(rows(1, 8, 2, equal_until=8)))
    daemon = start_daemon(tmp_path)
    wait_for_outline(daemon, {"train": (8, 1, "running")})
    assert not rollwatch("mute", "train", "--for", "1h", "--state-dir", daemon.state_dir).returncode
    write(tmp_path, "train.log", console(rows(9, 20, 1)))
    write(tmp_path, EVENTS, files.scalars(prefixed(rows(9, 30, 2))))
    wait_for_outline(daemon, {"train": (20, 1, "running"), "out": (30, 1, "running")})
    assert all(run["mutes"] for run in daemon.runs().values())


def test_a_relaunch_that_writes_its_rollouts_anew_is_read_again(start_daemon, tmp_path):
    def dump(steps):
        for step in steps:
            (tmp_path / f"dump/{step}.jsonl").unlink(missing_ok=True)
            write(tmp_path, f"dump/{step}.jsonl", files.json_lines(files.samples(step)))

    dump(range(1, 21))
    daemon = start_daemon(tmp_path)
    daemon.read("dump", 19)
    dump(range(1, 6))
    eventually(lambda: (run := daemon.runs()["dump"])["attempts"] == 2 and run["step"] in (4, 5))
