"""Whatever happens around it, a live run is not lost."""

import os
import shutil
import time

import pytest

from rollwatch.daemon.service.clock import shift_life
from tests.support.folders import wait_for_outline, write
from tests.support.logs import FINISHED, Watch, append, trl
from tests.support.processes import eventually, refused


def test_ended_runs_give_their_places_to_a_live_one_and_are_not_read_again(start_daemon, tmp_path):
    for days in 2, 3:
        append(log := tmp_path / f"old{days}.log", trl(1, 5) + FINISHED)
        os.utime(log, (time.time() - days * 86400,) * 2)
    for number in range(300):
        append(tmp_path / f"note{number}.txt", "hello\n")
    (config := tmp_path / "rollwatch.toml").write_text("limits.runs = 2")
    daemon = start_daemon(tmp_path, "--config", config)
    daemon.read("old3", 5), append(tmp_path / "live.log", trl(1, 9))
    wait_for_outline(daemon, expected := {"old2": (5, 1, "finished"), "live": (9, 1, "running")})
    daemon.stop(), daemon.start()
    wait_for_outline(daemon, expected)


def test_a_renamed_folder_updates_the_source(start_daemon, tmp_path):
    write(tmp_path, "x/train.log", trl(1, 5))
    daemon = start_daemon(tmp_path)
    daemon.read("x/train", 5), (tmp_path / "x").rename(tmp_path / "y")
    eventually(lambda: daemon.runs()["x/train"]["source"] == str(tmp_path / "y/train.log"))
    write(tmp_path, "y/train.log", trl(6, 9))
    wait_for_outline(daemon, {"x/train": (9, 1, "running")})


def test_a_cycle_of_links_ends_and_a_link_out_of_the_tree_is_followed(start_daemon, tmp_path):
    for folder in "project/a", "project/b", "scratch/c":
        write(tmp_path, f"{folder}/train.log", trl(1, 2))
        (tmp_path / folder / "code").symlink_to(tmp_path / "project")
    (tmp_path / "project/far").symlink_to(tmp_path / "scratch")
    expected = dict.fromkeys(("a/train", "b/train", "far/c/train"), (2, 1, "running"))
    wait_for_outline(start_daemon(f"{tmp_path}/project/**/train.log"), expected)


def test_a_deleted_state_folder_is_written_again(start_daemon, tmp_path):
    append(log := tmp_path / "train.log", trl(1, 5))
    daemon = start_daemon(log)
    secret = (secret_file := daemon.state_dir / "secret").read_text()
    daemon.read("train", 5), daemon.get("/api/series?name=train&key=loss"), shutil.rmtree(daemon.state_dir)
    eventually(lambda: daemon.events("state_restored") and secret_file.exists())
    assert secret_file.read_text() == secret
    assert "another rollwatch" in refused(log, "--state-dir", daemon.state_dir, "--listen", "127.0.0.1:0")
    daemon.stop(), log.unlink(), daemon.start()
    assert len(daemon.json("/api/series?name=train&key=loss")["series"]["loss"][0]["steps"]) == 5


def test_a_clock_that_jumps_neither_makes_a_stall_nor_hides_one():
    for jump in 3600, -3600:
        watch = Watch(trl(1, 5)).wait(30)
        watch.now += jump
        shift_life(watch.pipeline.state.run.life, jump, watch.now)
        assert (watch.wait(1).firing, watch.wait(700).firing) == ({}, {"stall": "critical"})


@pytest.mark.parametrize("jump", [3600, -3600])
def test_a_daemon_whose_clock_jumps_pages_no_stall_and_keeps_its_interval_job(start_daemon, tmp_path, jump):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time\nreal = time.time\n"
        f"time.time = lambda: real() + {jump} * os.path.exists({str(tmp_path / 'jumped')!r})\n"
    )
    (config := tmp_path / "rollwatch.toml").write_text(
        '[[job]]\nname = "a"\non = "interval"\nevery_seconds = 1\ncommand = ["true"]'
    )
    daemon = start_daemon(log := tmp_path / "train.log", "--config", config, env={"PYTHONPATH": str(tmp_path)})
    append(log, trl(1, 5)), daemon.read("train", 5), (tmp_path / "jumped").touch()
    eventually(lambda: daemon.events("clock_jumped"))
    done = len(daemon.jobs("ok"))
    eventually(lambda: len(daemon.jobs("ok")) >= done + 2)
    assert daemon.runs()["train"]["alerts"] == []


def test_a_run_that_is_behind_is_not_ok_and_a_missing_source_is_named(start_daemon, tmp_path):
    append(log := tmp_path / "train.log", trl(1, 30) + "a line that says nothing\n" * 3_000_000)
    daemon = start_daemon(log, tmp_path / "later")
    answer = daemon.json("/api/runs")
    (run,) = answer["runs"]
    assert (run["health"], run["is_behind"], answer["problems"]) == (
        "unknown",
        True,
        [f"{tmp_path}/later has no logs yet."],
    )
