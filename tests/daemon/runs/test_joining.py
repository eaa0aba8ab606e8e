"""Which logs are one run. Each case goes through `report`, and through the daemon with its files in either order."""

import pytest

from tests.support.consoles import one_stream
from tests.support.folders import add_one_by_one, outline, reported, wait_for_outline, write
from tests.support.logs import FINISHED, TRACEBACK, append, collapsed, trl, verl
from tests.support.processes import eventually, rollwatch


def steps(first, last, **fields):
    return "".join(verl(step, **fields) for step in range(first, last + 1))


SAVED = "local_global_step_folder: ckpt/global_step_20\n"
LOADED = "Load from checkpoint folder: ckpt/global_step_20\n"
FIRST_LAUNCH = steps(1, 20) + SAVED + steps(21, 25)


# Each run's records, attempts and state.
CASES = {
    "a crash in stderr": ({"job.out": trl(1, 30), "job.err": TRACEBACK}, {"job": (30, 1, "crashed")}),
    "a bar in stderr": (
        {"job.out": one_stream("out", 1, 40, 40, 5), "job.err": one_stream("err", 1, 40, 40, 5)},
        {"job": (8, 1, "finished")},
    ),
    "ranks": ({f"train_rank{n}.log": steps(1, 20 - n) for n in range(3)}, {"train": (20, 1, "running")}),
    "a crash on another node": (
        {"node0/train.log": steps(1, 20), "node1/train.log": "loading\n" + TRACEBACK},
        {"train": (20, 1, "crashed")},
    ),
    "a resume": (
        {"train.log": FIRST_LAUNCH + TRACEBACK, "train_resume.log": LOADED + steps(21, 40)},
        {"train": (45, 2, "running")},
    ),
    "a requeued job": (
        {"slurm-101.out": steps(1, 20) + SAVED, "slurm-101.err": TRACEBACK, "slurm-107.out": LOADED + steps(21, 30)},
        {"slurm-101": (30, 2, "running")},
    ),
    "a name and a step that fit, and no more": (
        {"train.log": steps(1, 25) + TRACEBACK, "train_resume.log": steps(21, 40)},
        {"train": (25, 1, "crashed"), "train_resume": (20, 1, "running")},
    ),
    "a sweep with equal beginnings": (
        {"lr1.log": steps(1, 20), "lr2.log": steps(1, 20)},
        {"lr1": (20, 1, "running"), "lr2": (20, 1, "running")},
    ),
    "a sweep from one checkpoint": (
        {"base.log": steps(1, 20) + SAVED, "seed1.log": LOADED + steps(21, 30), "seed2.log": LOADED + steps(21, 30)},
        {"base": (20, 1, "running"), "seed1": (10, 1, "running"), "seed2": (10, 1, "running")},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_report_joins_them(tmp_path, case):
    files, expected = CASES[case]
    for name, text in files.items():
        write(tmp_path, name, text)
    runs = reported(tmp_path)
    assert outline(runs) == expected
    assert sorted(source for run in runs for source in run["sources"]) == sorted(str(tmp_path / name) for name in files)


@pytest.mark.parametrize("order", [1, -1], ids=["in order", "last first"])
@pytest.mark.parametrize("case", CASES)
def test_the_daemon_joins_them_whichever_appears_first(start_daemon, tmp_path, case, order):
    files, expected = CASES[case]
    daemon = start_daemon(tmp_path)
    add_one_by_one(daemon, tmp_path, files, order)
    wait_for_outline(daemon, expected)
    daemon.kill(), daemon.start()
    wait_for_outline(daemon, expected)


def test_a_crash_in_stderr_is_one_page_for_the_whole_run(start_daemon, tmp_path, receiver):
    daemon = start_daemon(tmp_path, "--webhook", receiver.url)
    append(tmp_path / "job.out", trl(1, 30)), daemon.read("job", 30)
    append(tmp_path / "job.err", TRACEBACK)
    assert [(note["run"], note["rule"]) for note in receiver.firing(1)] == [("job", "crash")]
    assert outline(daemon.runs().values()) == {"job": (30, 1, "crashed")}


def test_a_resume_is_joined_once_it_has_shown_its_first_steps(start_daemon, tmp_path):
    append(tmp_path / "train.log", FIRST_LAUNCH)
    daemon = start_daemon(tmp_path)
    append(tmp_path / "train_resume.log", LOADED)
    eventually(lambda: len(daemon.runs()) == 2)
    append(tmp_path / "train_resume.log", steps(21, 30))
    wait_for_outline(daemon, {"train": (35, 2, "running")})
    curves = daemon.json("/api/series?name=train&key=reward")["series"]["reward"]
    assert [(one["attempt"], one["steps"][0], one["steps"][-1]) for one in curves] == [(1, 1, 25), (2, 21, 30)]


def test_an_earlier_log_that_trains_on_gets_its_own_verdict_again(start_daemon, tmp_path):
    append(tmp_path / "train.log", FIRST_LAUNCH), append(tmp_path / "train_resume.log", LOADED + steps(21, 30))
    daemon = start_daemon(tmp_path)
    wait_for_outline(daemon, {"train": (35, 2, "running")})
    append(tmp_path / "train.log", steps(26, 40, **{"response_length/mean": 1.0}))
    wait_for_outline(daemon, {"train": (40, 1, "running"), "train_resume": (10, 1, "running")})
    assert {name: run["health"] for name, run in daemon.runs().items()} == {"train": "critical", "train_resume": "ok"}


def test_an_incident_and_its_note_follow_a_log_into_another_run_and_page_nobody_twice(start_daemon, tmp_path, receiver):
    daemon = start_daemon(tmp_path, "--webhook", receiver.url)
    append(
        resume := tmp_path / "train_resume.log", LOADED + steps(21, 50) + steps(51, 60, **{"response_length/mean": 1.0})
    )
    receiver.firing(1)
    assert rollwatch("ack", "train_resume", "--note", "seen", "--state-dir", daemon.state_dir).returncode == 0
    append(tmp_path / "train.log", FIRST_LAUNCH + TRACEBACK)
    wait_for_outline(daemon, {"train": (65, 2, "running")})
    eventually(lambda: [one["note"] for one in daemon.runs()["train"]["incidents"]] == [None, "seen"])
    append(resume, FINISHED)
    eventually(lambda: len(receiver.received) >= 2)
    first, second = receiver.received[:2]
    assert (first["run"], second["run"], second["status"], second["incident"]) == (
        "train_resume",
        "train",
        "resolved",
        first["incident"],
    )


def test_what_may_be_a_resume_is_suggested_with_the_config_that_joins_it(tmp_path):
    write(tmp_path, "logs/a [1].log", steps(1, 25) + TRACEBACK), write(tmp_path, "logs/b.log", steps(21, 40))
    (suggestion,) = (one for run in reported(tmp_path / "logs") for one in run.get("suggestions", ()))
    assert "b.log may resume" in suggestion["message"]
    assert suggestion["config"] in rollwatch("inspect", tmp_path / "logs").stdout.replace("\n  ", "\n")
    (config := tmp_path / "rollwatch.toml").write_text(suggestion["config"])
    assert outline(reported(tmp_path / "logs", "--config", config)) == {"a [1]": (45, 2, "running")}


def test_inspect_says_why_each_log_was_joined_kept_apart_or_passed_over(tmp_path):
    files = {
        "job.out": trl(1, 9),
        "job.err": "",
        "x-node01.log": trl(1, 9),
        "x-node02.log": trl(2, 9),
        "sizes.csv": "a,b\n",
    }
    for name, text in files.items():
        write(tmp_path, name, text)
    said = rollwatch("inspect", tmp_path).stdout.replace(f"{tmp_path}/", "")
    assert "Joined: job.out and job.err: they are named as one job's stdout and stderr." in said
    assert "Kept apart: x-node02.log from x-node01.log: their values differ." in said
    assert "Passed over:\n  sizes.csv: it shows no training" in said


def test_the_config_joins_what_cannot_be_guessed(start_daemon, tmp_path):
    def counts(runs):
        return {
            run["name"]: (
                run["train_records"],
                *(run["signals"].get(one, {}).get("count") for one in ("loss", "reward")),
            )
            for run in runs
        }

    append(tmp_path / "learner.log", "".join(f'{{"step": {n}, "loss": 0.5}}\n' for n in range(1, 10)))
    append(tmp_path / "sampler.log", "".join(f'{{"step": {n}, "reward": 0.5}}\n' for n in range(1, 10)))
    (config := tmp_path / "rollwatch.toml").write_text("")
    daemon = start_daemon(tmp_path, "--config", config)
    daemon.read("learner", 9), daemon.read("sampler", 9), daemon.stop()
    config.write_text(f"[[run]]\nname = 'both'\nfiles = ['{tmp_path}/learner.log', '{tmp_path}/sam*.log']")
    daemon.start()
    # Either log alone gives nine records, and the other then amends them.
    eventually(lambda: counts(daemon.runs().values()) == {"both": (9, 9, 9)})
    assert counts(reported(tmp_path, "--config", config)) == {"both": (9, 9, 9)}


def test_one_file_is_one_stream_however_it_is_reached(start_daemon, tmp_path):
    write(tmp_path, "a/train.log", trl(1, 5))
    (tmp_path / "link").symlink_to("a")
    (tmp_path / "b").mkdir()
    (tmp_path / "b/hard.log").hardlink_to(tmp_path / "a/train.log")
    sources = [tmp_path / "link/train.log", tmp_path / "a", f"{tmp_path}/*/*.log"]
    daemon = start_daemon(*sources)
    write(tmp_path, "a/marker.log", trl(1, 1))
    assert sorted(run["train_records"] for run in reported(*sources)) == [1, 5]
    eventually(lambda: sorted(run["train_records"] for run in daemon.runs().values()) == [1, 5])


def test_a_repointed_link_takes_nothing_from_either_run(start_daemon, tmp_path):
    write(tmp_path, "one/train.log", trl(1, 30)), write(tmp_path, "two/train.log", trl(1, 2))
    (tmp_path / "latest").symlink_to("one")
    daemon = start_daemon(tmp_path / "latest/train.log")
    daemon.read("train", 30)
    (tmp_path / "new").symlink_to("two"), (tmp_path / "new").rename(tmp_path / "latest")
    write(tmp_path, "one/train.log", collapsed(31, 40)), write(tmp_path, "two/train.log", trl(3, 9))
    eventually(lambda: sorted(run["train_records"] for run in daemon.runs().values()) == [9, 40])
    assert {run["source"]: (run["health"], run["attempts"]) for run in daemon.runs().values()} == {
        str(tmp_path / "one/train.log"): ("critical", 1),
        str(tmp_path / "latest/train.log"): ("ok", 1),
    }


def test_an_error_in_one_rank_waits_for_its_step(tmp_path):
    """If it were taken at once, the other rank's closing line would seem to have outlived it."""
    write(tmp_path, "train_rank0.log", steps(1, 20) + TRACEBACK)
    write(tmp_path, "train_rank1.log", steps(1, 20) + FINISHED)
    (run,) = reported(tmp_path)
    assert run["crash"]["error"] == "KeyError: 'solution'"


@pytest.mark.parametrize(("ending", "runs"), [("", 1), (FINISHED, 2)])
def test_what_starts_from_a_finished_runs_checkpoint_is_a_new_run(tmp_path, ending, runs):
    write(tmp_path, "train.log", steps(1, 20) + SAVED + ending)
    write(tmp_path, "train_resume.log", LOADED + steps(21, 40))
    assert len(reported(tmp_path)) == runs
