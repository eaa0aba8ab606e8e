"""The last good checkpoint is found and kept, however the job was launched."""

import json
import subprocess
import sys

import pytest

from rollwatch.daemon.workers.keep_checkpoint import keep
from tests.support.folders import write
from tests.support.logs import append, collapsed, trl, verl
from tests.support.processes import eventually

LOG = trl(1, 30) + collapsed(31, 40)


def save(output, record, every=1, log=LOG):
    """As a Trainer that logs at every so many steps would."""
    rows = [
        json.loads(line.replace("'", '"')) | {"step": n * every} for n, line in enumerate(log.splitlines()[:record], 1)
    ]
    folder = f"checkpoint-{record * every}"
    write(output, f"{folder}/model.safetensors", f"weights after {record}")
    write(output, f"{folder}/trainer_state.json", json.dumps({"global_step": record * every, "log_history": rows}))


@pytest.fixture
def kept_by(start_daemon, tmp_path):
    def start(log, settings=""):
        job = f"[[job]]\nname = 'keep'\non = 'alert'\nkeep_checkpoint.out = '{tmp_path}/safe/{{run}}'\n{settings}"
        (config := tmp_path / "rollwatch.toml").write_text(job)
        daemon = start_daemon(log, "--config", config)

        def kept():
            (job,) = eventually(lambda: [job for job in daemon.jobs() if job["finished_at"]])
            return [path.read_text() for path in tmp_path.glob("safe/*/*/model.safetensors")] or job["summary"]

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
    append(log, "Saving model checkpoint to ~no-such-user/checkpoint-0\n" + LOG)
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


def test_a_copy_shares_nothing_with_the_trainers_files_and_replaces_no_earlier_one(tmp_path):
    save(tmp_path / "out", 5)
    weights = tmp_path / "out/checkpoint-5/model.safetensors"
    before, first = weights.stat(), keep(weights.parent, tmp_path / "safe")
    assert (weights.stat().st_ctime_ns, weights.stat().st_nlink) == (before.st_ctime_ns, 1)
    weights.write_text("of another attempt")
    second = keep(weights.parent, tmp_path / "safe")
    assert [(one / weights.name).read_text() for one in (first, second)] == ["weights after 5", "of another attempt"]
    with pytest.raises(OSError, match="own folder"):
        keep(weights.parent, tmp_path / "out")
