"""The last good checkpoint is found and kept, however the job was launched."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from tests.support.checkpoints import LOG, save
from tests.support.folders import write
from tests.support.logs import append, collapsed, trl, verl
from tests.support.processes import eventually


@pytest.fixture
def kept_by(start_daemon, tmp_path):
    def start(log, settings=""):
        job = f"[[job]]\nname = 'keep'\non = 'alert'\nkeep_checkpoint.out = '{tmp_path}/safe/{{run}}'\n{settings}"
        (config := tmp_path / "rollwatch.toml").write_text(job)
        daemon = start_daemon(log, "--config", config, cwd=tmp_path)

        def kept():
            (job,) = eventually(lambda: [job for job in daemon.jobs() if job["finished_at"]])
            return [path.read_text() for path in tmp_path.glob("safe/*/*/model.safetensors")] or job["summary"]

        kept.daemon = daemon
        return kept

    return start


@pytest.mark.parametrize("every", [1, 10])
def test_a_log_that_names_no_checkpoint_gets_its_own_and_not_its_neighbours(kept_by, tmp_path, every):
    for record in 20, 28, 36:
        save(tmp_path / "project/outputs/mine", record, every)
    save(tmp_path / "project/outputs/a-neighbour", 29, every, trl(1, 30, loss=9.0))
    write(tmp_path, "project/outputs/mine/checkpoint-29/model.safetensors", "half written")
    (tmp_path / "project/logs").mkdir()
    kept = kept_by(log := tmp_path / "project/logs/train.log")
    append(log, LOG)
    assert kept() == ["weights after 28"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_relative_path_is_taken_from_the_trainers_working_folder(kept_by, tmp_path):
    write(tmp_path, "far/away/work/ckpt/global_step_20/model.safetensors", "good")
    (tmp_path / "logs").mkdir()
    kept = kept_by(log := tmp_path / "logs/train.log")
    with (
        log.open("ab") as stdout,
        subprocess.Popen(["sleep", "600"], stdout=stdout, cwd=tmp_path / "far/away/work") as trainer,
    ):
        try:
            append(log, "".join(map(verl, range(1, 20))) + "local_global_step_folder: ckpt/global_step_20\n")
            append(
                log,
                "".join(verl(step, **{"response_length/mean": 300.0 if step < 30 else 1.0}) for step in range(20, 40)),
            )
            assert kept() == ["good"]
        finally:
            trainer.kill()


def test_a_logged_path_in_an_unknown_users_home_hides_no_other_checkpoint(kept_by, tmp_path):
    save(tmp_path / "output", 20)
    kept = kept_by(log := tmp_path / "train.log")
    append(log, LOG.replace(trl(21, 21), "Saving model checkpoint to ~no-such-user/checkpoint-20\n" + trl(21, 21)))
    assert kept() == ["weights after 20"]


def test_the_config_names_a_folder_that_cannot_be_guessed(kept_by, tmp_path):
    save(tmp_path / "a/b/c/d/e/f/train", 25)
    kept = kept_by(log := tmp_path / "train.log", "output_dir = 'a/b/c/d/e/f/{run}'")
    append(log, LOG)
    assert kept() == ["weights after 25"]


def test_when_the_good_ones_are_gone_the_job_says_so(kept_by, tmp_path):
    save(tmp_path / "out", 36)
    kept = kept_by(log := tmp_path / "train.log")
    append(log, trl(1, 20) + "Saving model checkpoint to out/checkpoint-20\n" + trl(21, 30) + collapsed(31, 40))
    assert "no checkpoint from before the fault" in kept()


def test_a_plain_loops_checkpoints_are_kept_from_the_folder_that_the_config_names(kept_by, tmp_path):
    kept = kept_by(log := tmp_path / "train.log", "output_dir = 'ckpt'")
    append(log, trl(1, 20))
    for step in 20, 35:
        write(tmp_path, f"ckpt/step-{step}/model.safetensors", f"weights after {step}")
    append(log, trl(21, 30) + collapsed(31, 40))
    assert kept() == ["weights after 20"]


def test_the_copy_stands_in_for_a_checkpoint_that_is_then_deleted(kept_by, tmp_path):
    save(tmp_path / "out", 20)
    kept = kept_by(log := tmp_path / "train.log")
    append(log, LOG)
    assert kept() == ["weights after 20"]
    shutil.rmtree(tmp_path / "out")
    copy = str(tmp_path / "safe/train/checkpoint-20")
    eventually(lambda: kept.daemon.runs()["train"]["resume_from"]["path"] == copy)
    assert kept.daemon.runs()["train"]["incidents"][0]["checkpoint"]["path"] == copy
    assert kept.daemon.json("/api/summary")["runs"][0]["resume_path"] == copy


def test_a_twin_that_saved_first_gives_way_to_the_folder_on_the_trainers_command_line(kept_by, launch, tmp_path):
    def resume_path():
        return (kept.daemon.runs()["train"]["resume_from"] or {}).get("path", "")

    kept = kept_by(log := tmp_path / "train.log")
    trainer = launch(log, "exec {trainer} mine >> {log}").wait_until_training()
    save(tmp_path / "twin", 10)
    trainer.say(trl(1, 15))
    eventually(lambda: kept.daemon.runs().get("train") and "twin" in resume_path())
    save(tmp_path / "mine", 20), save(tmp_path / "twin", 25)
    trainer.say(trl(16, 30) + collapsed(31, 40))
    assert (kept(), resume_path()) == (["weights after 20"], str(tmp_path / "mine/checkpoint-20"))


@pytest.mark.parametrize("folders", ["ab", "aa"], ids=["apart", "in one folder"])
def test_runs_that_log_one_relative_path_contest_it_only_in_one_folder(start_daemon, launch, tmp_path, folders):
    (tmp_path / "logs").mkdir()
    daemon, trainers = start_daemon(tmp_path / "logs"), {}
    for (name, loss), folder in zip({"one": 0.1, "two": 0.2}.items(), folders, strict=True):
        write(tmp_path, f"{folder}/ckpt/step_20.pt", "weights")
        trainers[name] = launch(tmp_path / f"logs/{name}.log", f"cd ../{folder}; exec {{trainer}} >> {{log}}")
        trainers[name].say(trl(1, 20, loss=loss)), daemon.read(name, 20)
    for name, trainer in trainers.items():
        trainer.say("Saved checkpoint to ckpt/step_20.pt\n" + trl(21, 22)), daemon.read(name, 22)
    expected = None if folders == "aa" else f"{tmp_path}/b/ckpt/step_20.pt"
    eventually(lambda: (daemon.runs()["two"]["resume_from"] or {}).get("path") == expected)


def test_a_run_that_never_saves_hears_nothing_of_checkpoints(kept_by, tmp_path):
    kept = kept_by(log := tmp_path / "train.log")
    append(log, LOG)
    assert "no sign of having saved" in kept()
    run = kept.daemon.runs()["train"]
    assert "checkpoint" not in run["verdict"] + "".join(one["message"] for one in run["incidents"] + run["alerts"])


def test_the_owner_hears_after_the_first_save_that_the_job_would_find_nothing(kept_by, tmp_path):
    def warnings():
        return [one["message"] for one in daemon.runs()["train"]["alerts"] if one["status"] == "firing"]

    daemon = kept_by(log := tmp_path / "train.log").daemon
    append(log, trl(1, 20) + f"Saving model checkpoint to {tmp_path}/unmounted/checkpoint-20\n" + trl(21, 22))
    daemon.read("train", 22)
    assert "it would find no checkpoint" in eventually(warnings)[0]
    save(tmp_path / "unmounted", 20)
    eventually(lambda: not warnings())


def test_a_keep_that_is_cut_off_leaves_nothing_behind(kept_by, tmp_path):
    save(tmp_path / "out", 20)
    os.utime(tmp_path / "out/checkpoint-20/trainer_state.json", (time.time() + 600,) * 2)  # so that the copy lingers
    kept = kept_by(log := tmp_path / "train.log", "timeout_seconds = 1.5\nretries = 0")
    append(log, LOG)
    assert "deadline" in kept()
    assert list(tmp_path.glob("safe/train/*")) == []
