"""Which of the checkpoints on disk are a run's own."""

import os
import time

import pytest

import rollwatch
from tests.support.checkpoints import LOG, save
from tests.support.folders import write
from tests.support.logs import collapsed, trl, verl


def named(folder, text=LOG, config=None):
    """The checkpoint that a report names, from the test's folder."""
    write(folder, "train.log", text)
    (run,) = rollwatch.report(folder / "train.log", config=config)
    assert run["incidents"][0]["checkpoint"] == run["resume_from"]
    return run["resume_from"] and os.path.relpath(run["resume_from"]["path"], folder)


def saving(step):
    return f"Saving model checkpoint to out/checkpoint-{step}\n"


def test_a_neighbour_whose_loss_meets_ours_at_one_step_is_still_a_neighbour(tmp_path):
    save(tmp_path / "mine", 20)
    save(tmp_path / "neighbour", 28, log=trl(1, 27, loss=0.3) + trl(28, 28))
    assert named(tmp_path) == "mine/checkpoint-20"


def test_an_earlier_launchs_checkpoint_at_the_logged_path_is_not_ours(tmp_path):
    save(tmp_path / "out", 10)
    save(tmp_path / "out", 20, log=trl(1, 20, loss=0.3))
    text = trl(1, 10) + saving(10) + trl(11, 20) + saving(20) + trl(21, 30) + collapsed(31, 40)
    assert named(tmp_path, text) == "out/checkpoint-10"


def test_a_twin_with_our_seed_does_not_add_to_the_saves_that_our_log_names(tmp_path):
    save(tmp_path / "twin", 25)
    write(tmp_path, "train.log", trl(1, 20) + saving(20) + trl(21, 30) + collapsed(31, 40))
    assert rollwatch.report(tmp_path / "train.log")[0]["resume_from"]["path"] == "out/checkpoint-20"


def test_of_twins_with_one_seed_the_nearest_is_ours_even_if_another_has_a_later_checkpoint(tmp_path):
    save(tmp_path / "mine/out", 20), save(tmp_path / "twin/out", 20), save(tmp_path / "twin/out", 25)
    assert named(tmp_path / "mine") == "out/checkpoint-20"


def test_twins_that_nothing_tells_apart_prove_nothing(tmp_path):
    save(tmp_path / "one", 20), save(tmp_path / "other", 25)
    assert named(tmp_path) is None


def test_an_earlier_launch_with_our_seed_gives_way(tmp_path):
    write(tmp_path, "train.log", ""), save(tmp_path / "today", 20), save(tmp_path / "yesterday", 25)
    os.utime(tmp_path / "yesterday/checkpoint-25/model.safetensors", (time.time() - 86400,) * 2)
    assert named(tmp_path) == "today/checkpoint-20"


def test_a_checkpoint_of_the_attempt_that_was_rolled_back_is_not_named(tmp_path):
    first = trl(1, 20) + trl(21, 28, loss=0.3)
    save(tmp_path / "out", 20, log=first), save(tmp_path / "out", 28, log=first)
    resumed = "***** Running training *****\nContinuing training from global step 20\n"
    assert named(tmp_path, first + resumed + trl(21, 30) + collapsed(31, 40)) == "out/checkpoint-20"


@pytest.mark.parametrize(("files", "expected"), [(["actor/model.pt"], "global_step_20"), ([], "global_step_10")])
def test_a_verl_folder_counts_only_while_it_has_its_actor(tmp_path, files, expected):
    text = ""
    for step in range(1, 40):
        text += f"local_global_step_folder: {tmp_path}/global_step_{step}\n" * (step in (10, 20))
        text += verl(step, **{"response_length/mean": 300.0 if step < 30 else 1.0})
    for file in "global_step_10/actor/model.pt", *(f"global_step_20/{one}" for one in ("data.pt", *files)):
        write(tmp_path, file, "x")
    assert named(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["step_20.pt", "step_35.pt"], "ckpt/step_20.pt"),
        (["checkpoint-20/model.pt", "checkpoint-35/model.pt"], "ckpt/checkpoint-20"),
        (["checkpoint-1/model.pt", "checkpoint-2/model.pt"], None),
    ],
    ids=["files", "folders", "numbered by epoch"],
)
def test_a_plain_loops_checkpoints_are_found_in_its_output_folder(tmp_path, files, expected):
    write(tmp_path, "c.toml", f"[[job]]\nname = 'j'\ncommand = ['true']\noutput_dir = '{tmp_path}/ckpt'")
    for file in "train.log", *(f"ckpt/{one}" for one in files):
        write(tmp_path, file, "\n")
    assert named(tmp_path, config=tmp_path / "c.toml") == expected


@pytest.mark.parametrize(("age_seconds", "expected"), [(0, "ckpt/step-20"), (3600, None)])
def test_a_folder_with_no_records_must_date_from_this_launch(tmp_path, age_seconds, expected):
    write(tmp_path, "c.toml", f"[[job]]\nname = 'j'\ncommand = ['true']\noutput_dir = '{tmp_path}/ckpt'")
    write(tmp_path, "train.log", "")
    write(tmp_path, "ckpt/step-20/model.pt", "x")
    os.utime(tmp_path / "ckpt/step-20/model.pt", (time.time() - age_seconds,) * 2)
    assert named(tmp_path, config=tmp_path / "c.toml") == expected
