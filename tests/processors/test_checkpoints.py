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
