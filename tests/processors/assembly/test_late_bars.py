"""Steps under `srun --label`, where each dict arrives at once and the bar comes late, in pieces."""

import pytest

from tests.support.consoles import one_stream, under_srun
from tests.support.folders import reported, write
from tests.support.logs import Watch


@pytest.mark.parametrize("line_bytes", [700, 811, 1024, 1200])
@pytest.mark.parametrize(("first", "every"), [(1, 1), (1, 5), (31, 1), (31, 5)])
def test_records_have_their_own_steps_once_the_bar_has_first_come(first, every, line_bytes):
    watch = Watch(under_srun(first, 150, 200, every, line_bytes=line_bytes)).end()
    steps, logged = (
        [row.step for row in watch.history.rows("records")],
        [n for n in range(first, 151) if n % every == 0],
    )
    assert (len(steps), steps[10:]) == (len(logged), logged[10:])


def test_a_requeued_job_whose_bar_was_cut_in_two_ends_at_its_last_step(tmp_path):
    def labelled(bars):
        return "".join(f"0: {bars[at : at + 1024]}\n" for at in range(0, len(bars), 1024))

    death = "srun: error: n1: task 0: Terminated\n"
    write(tmp_path, "job.err", labelled(one_stream("err", 1, 37, 90)) + death + labelled(one_stream("err", 31, 90, 90)))
    write(tmp_path, "job.out", one_stream("out", 1, 37, 90) + one_stream("out", 31, 90, 90))
    (run,) = reported(tmp_path)
    assert (run["train_records"], run["attempts"], run["step"], run["state"]) == (97, 2, 90, "finished")
