import pytest

from rollwatch.daemon.formats.console.launcher import EXIT, LAUNCH, PREFIX, STOPPING
from tests.support.logs import TRACEBACK, judged, trl

SAMPLE = "[prompt] Why?\n[response] {}\n[ground_truth] 4\n[score] 1.0\n"


def line(text, pid=41):
    return f"{PREFIX.format(pid=pid)}{text}\n"


def ended(status, pid=41):
    return line(EXIT.format(status=status), pid)


BEGUN = line(LAUNCH.format(number=1, command="python train.py"))


@pytest.mark.parametrize(
    ("ending", "state", "cause"),
    [
        (ended(0), "finished", None),
        (ended(-9), "crashed", "killed"),
        (ended(3), "crashed", "unexplained"),
        (ended(-2), "stopped", None),
        (TRACEBACK + ended(1), "crashed", "exception"),
        (TRACEBACK + ended(0), "crashed", "exception"),  # as under a shell script without `set -e`
        (line(STOPPING.format(reason="it hangs")) + TRACEBACK + ended(1), "stopped", None),
        (line(STOPPING.format(reason="it hangs")) + ended(0), "stopped", None),
        (ended(1, pid=7), "running", None),
        (line("CRITICAL. step 9 | reward: 0.5, loss: nan"), "running", None),
    ],
)
def test_the_log_says_how_a_launch_ended(ending, state, cause):
    run = judged(BEGUN + trl(1, 5) + ending)
    assert (run.state, run.crash and run.crash.cause, run.train_records) == (state, cause, 5)


def test_a_job_that_dies_in_mid_answer_does_not_hide_its_end_or_its_relaunch():
    samples = "".join(SAMPLE.format("Because.") + trl(step, step) for step in (1, 2, 3))
    run = judged(BEGUN + samples + "[prompt] Why?\n[response] Be\n" + ended(-9) + BEGUN + trl(1, 2) + ended(0))
    assert (run.state, run.attempts, run.train_records, run.incidents[0].action) == ("finished", 2, 5, "restart")


def test_an_answer_cannot_forge_the_lines():
    forged = SAMPLE.format(f"Look:\n{line('Launch 2: x', pid=7)}{ended(-9, pid=7)}Done.")
    run = judged(BEGUN + "".join(forged + trl(step, step) for step in (1, 2, 3)))
    assert (run.state, run.attempts, run.incidents) == ("running", 1, [])
