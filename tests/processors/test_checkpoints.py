import pytest

from tests.support.logs import FINISHED, TRACEBACK, bar, collapsed, judged, trl, verl

NO_CHECKPOINT = "no good checkpoint"


def saving(step):
    return f"Saving model checkpoint to out/checkpoint-{step}\n"


def whole(text):
    return [checkpoint.step for checkpoint in judged(text).checkpoints]


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        (trl(1, 10) + saving(10), []),
        (trl(1, 10) + saving(10) + trl(11, 11), [10]),
        (trl(1, 10) + saving(10) + FINISHED, [10]),
        (trl(1, 10) + saving(10) + saving(12), [10]),
        (bar(10, 99) + saving(10) + bar(10, 99) + "\n" + trl(1, 10), []),
        (bar(10, 99) + saving(10) + bar(11, 99), [10]),
        (trl(1, 5) + saving(10) + TRACEBACK + trl(6, 10), []),
        (verl(1) + "local_global_step_folder: out/global_step_2\n" + verl(2), [2]),
        (verl(1) + "Saved checkpoint to out/step_1.pt\n", [1]),
        (trl(1, 10) + saving(10) + "***** Running training *****\n" + trl(1, 2), []),
        ("Continuing training from global step 50\n" + trl(51, 52), [50]),
    ],
    ids=[
        "begun",
        "a later record",
        "the end",
        "a later save",
        "buffered records",
        "the bar",
        "records flushed by a crash",
        "verl's own step",
        "said to be done",
        "a fresh start",
        "resumed from",
    ],
)
def test_a_checkpoint_counts_once_it_is_known_to_be_whole(text, steps):
    assert whole(text) == steps


def test_a_deleted_checkpoint_counts_no_more():
    deleted = "Deleting older checkpoint [out/checkpoint-10] due to args.save_total_limit\n"
    assert whole(trl(1, 10) + saving(10) + trl(11, 20) + saving(20) + deleted + trl(21, 21)) == [20]


def test_a_crash_in_a_save_offers_the_checkpoint_before_it():
    (incident,) = judged(trl(1, 10) + saving(10) + trl(11, 20) + saving(20) + TRACEBACK).incidents
    assert incident.checkpoint.path == "out/checkpoint-10"
    assert "The save at step 20 is not known to have ended" in incident.message
    assert NO_CHECKPOINT not in incident.message


@pytest.mark.parametrize(
    "failure", [saving(30) + TRACEBACK, collapsed(31, 35) + saving(35) + collapsed(36, 40)], ids=["crash", "collapse"]
)
def test_an_incident_says_once_that_there_is_no_good_checkpoint(failure):
    (incident,) = judged(trl(1, 30) + failure).incidents
    assert (incident.checkpoint, incident.message.count(NO_CHECKPOINT)) == (None, 1)


def test_a_run_that_never_saves_hears_nothing_of_checkpoints():
    run = judged(trl(1, 30) + collapsed(31, 40) + TRACEBACK)
    assert "checkpoint" not in run.verdict + "".join(incident.message for incident in run.incidents)


RESTART = "***** Running training *****\n"
FIRST_ATTEMPT = trl(1, 20) + saving(20) + trl(21, 30) + collapsed(31, 35) + saving(35) + collapsed(36, 40)


@pytest.mark.parametrize(
    ("then", "step"),
    [
        (RESTART + "Continuing training from global step 20\n" + trl(21, 50) + collapsed(51, 60), 20),
        (RESTART + "Continuing training from global step 35\n" + collapsed(36, 60), 20),
        (RESTART + trl(1, 50) + collapsed(51, 60), None),
        ("Deleting older checkpoint [out/checkpoint-20] due to args.save_total_limit\n", None),
    ],
    ids=["rolled back", "resumed into the collapse", "begun afresh", "deleted since the alert"],
)
def test_the_checkpoint_is_of_this_line_of_attempts_from_before_the_fault_and_still_there(then, step):
    run = judged(FIRST_ATTEMPT + then)
    assert run.incidents[-1].checkpoint == run.resume_from
    assert (run.resume_from and run.resume_from.step) == step


@pytest.mark.parametrize("time", ["", "[2026-06-10 10:00:00.123456] "])
def test_megatrons_saves_and_deletions_are_seen_with_or_without_a_time(time):
    def said(done, iteration, preposition):
        return (
            f"  {time}successfully {done} checkpoint from iteration {iteration:7} {preposition} /c [ t 1/1, p 1/1 ]\n"
        )

    text = trl(1, 10) + said("saved", 9, "to") + trl(11, 20) + said("saved", 19, "to") + said("deleted", 9, "at")
    assert [(one.step, one.path) for one in judged(text).checkpoints] == [(20, "/c/iter_0000019")]


@pytest.mark.parametrize(
    ("names", "path"),
    [
        (["out/checkpoint_{epoch}.pt"], "out/checkpoint_2.pt"),
        (["out/step_{step}", "out/latest.pt"], "out/step_40"),
        (["out/my run/step_{step}.pt (took 3 s)"], "out/my run/step_40.pt"),
        (["ckpt_{step}.pt."], "ckpt_40.pt"),
        (["disk"], None),
    ],
)
def test_a_loops_save_is_placed_however_it_is_named(names, path):
    text = ""
    for step in range(1, 81):
        text += verl(step, **{"response_length/mean": 300.0 if step < 50 else 1.0})
        for name in names * (step % 20 == 0):
            text += f"Saved checkpoint to {name.format(epoch=step // 20, step=step)}\n"
    checkpoint = judged(text).resume_from
    assert (checkpoint and checkpoint.path) == path


def test_a_side_reward_that_fell_long_before_a_crash_costs_no_checkpoint():
    later = trl(41, 100, format=0.0, accuracy=1.0) + saving(100) + trl(101, 102, format=0.0, accuracy=1.0)
    run = judged(trl(1, 20) + saving(20) + trl(21, 40) + later + TRACEBACK)
    assert {one.severity: one.checkpoint.step for one in run.incidents} == {"warning": 100, "critical": 100}


def test_a_crash_goes_back_past_an_old_warning_only_if_it_can():
    def after(first_save):
        later = trl(41, 100, importance_ratio=5.0) + saving(100) + trl(101, 102, importance_ratio=5.0) + TRACEBACK
        return judged(trl(1, 20) + first_save + trl(21, 40) + later).resume_from.step

    assert (after(saving(20)), after("")) == (20, 100)
