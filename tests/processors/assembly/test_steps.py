from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import consoles
from tests.support.logs import TRACEBACK, Watch, bar, judged, trl

every = st.sampled_from([1, 2, 5, 10])
layouts = st.sampled_from([consoles.unbuffered, consoles.buffered])


def steps_of(text):
    return [(row.attempt, row.step) for row in Watch(text).end().history.rows("records")]


@settings(max_examples=40)
@given(layouts, every, st.integers(3, 40))
def test_a_dict_gets_the_step_at_which_it_was_written(layout, every, records):
    total = every * records
    assert steps_of(layout(1, total, total, every)) == [(1, step) for step in range(every, total + 1, every)]


@settings(max_examples=40)
@given(layouts, every, st.integers(2, 20), st.integers(0, 5), st.sampled_from(["", "\n", "\n" + TRACEBACK]))
def test_a_resume_in_the_same_log_goes_on_from_its_checkpoint(layout, every, saved, lost, ending):
    total, saved, died = 30 * every, saved * every, (saved + lost) * every
    expected = [(1, step) for step in range(every, died + 1, every)]
    expected += [(2, step) for step in range(saved + every, total + 1, every)]
    assert steps_of(layout(1, died, total, every) + ending + layout(saved + 1, total, total, every)) == expected


@settings(max_examples=40)
@given(every, st.integers(3, 12), st.integers(20, 70), st.integers(0, 9))
def test_the_copy_that_wandb_keeps_ends_near_its_last_step_and_never_past_it(every, burst, records, extra):
    total = every * records + extra % every
    run = judged(consoles.as_wandb_copies_it(1, total, total, every, burst=burst))
    assert (run.train_records, run.attempts, run.total_steps) == (records, 1, total)
    assert total - 2 * every <= run.step <= total


def test_a_record_that_is_glued_to_a_cut_off_bar_is_read():
    for cut in range(8, len(bar(2, 9))):
        assert judged(trl(1, 1) + bar(2, 9)[:cut] + trl(2, 3)).train_records == 3, bar(2, 9)[:cut]
