"""A log has been rotated, and some process still writes to the old file."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollwatch.daemon.sources.framing import Reading
from rollwatch.processors.events import Arrival
from tests.support.files import records
from tests.support.logs import TRACEBACK, Watch, collapsed, trl

BANNER = "***** Running training *****\n"


def numbered(first, last, **changes):
    return trl(first, last, step=lambda step: step, **changes)


either_axis = pytest.mark.parametrize("rows", [trl, numbered], ids=["epochs", "steps"])


class Rotating(Watch):
    """Its files are numbered from 1, in the order in which they were rotated away."""

    rotations = 0

    def rotate(self, text):
        self.rotations += 1
        return self._read(text, begins_file=True, overtakes=(self.rotations,))

    def old(self, text, file=1):
        return self._read(text, late_file=file)

    def new(self, text):
        return self._read(text)

    def _read(self, text, **traits):
        return self.take(Reading(text.encode(), **traits), Arrival(self.now, len(text), live=True))


@either_axis
@pytest.mark.parametrize("keeps_memory", [True, False])
def test_steps_that_both_files_give_in_any_order_make_the_records_of_one_log(rows, keeps_memory):
    watch = Rotating(rows(1, 5)).rotate(rows(6, 20)).old(rows(6, 40)).restart(keeps_memory=keeps_memory)
    watch.new(rows(21, 60)).old(rows(41, 62))
    assert records(watch) == records(Watch(rows(1, 62)))
    assert (watch.run.skipped, watch.run.alerts) == ({"repeated": 55}, [])


@either_axis
@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(["old", "new"]), st.integers(1, 12)), max_size=5))
def test_neither_files_pace_changes_the_records(rows, turns):
    watch, reached = Rotating(rows(1, 5)).rotate(rows(6, 6)), {"old": 5, "new": 6}
    for file, count in turns:
        getattr(watch, file)(rows(reached[file] + 1, reached[file] + count))
        reached[file] += count
    assert records(watch) == records(Watch(rows(1, max(reached.values()))))


@either_axis
def test_a_collapse_that_only_the_old_file_shows_is_caught(rows):
    watch = Rotating(rows(1, 20)).rotate(rows(21, 30)).old(rows(31, 35, length=1.0, accuracy=0.0, format=0.0))
    assert "eos_collapse" in watch.firing


@either_axis
@pytest.mark.parametrize("first", [30, 31])
def test_a_nan_that_only_the_old_file_shows_is_caught(rows, first):
    watch = Rotating(rows(1, 20)).rotate(rows(21, 30)).old(rows(21, first - 1))
    assert "non_finite" in watch.old(rows(first, first + 1, loss=math.nan)).firing


@either_axis
def test_steps_that_a_buffer_kept_until_after_the_rotation_reach_the_history(rows):
    watch = Rotating(rows(1, 5)).rotate(rows(8, 12)).old(rows(6, 7)).new(rows(13, 14))
    losses = [fields["loss"] for *_, fields in records(watch)]
    losses += [one.fields["loss"] for one in watch.history.rows("extras")]
    assert sorted(losses) == sorted(fields["loss"] for *_, fields in records(Watch(rows(1, 14))))
    assert (watch.run.attempts, watch.run.skipped) == (1, {})


@either_axis
def test_the_old_file_is_the_log_for_as_long_as_the_new_one_does_not_train(rows):
    watch = Rotating(rows(1, 5)).rotate("Reopened the log\n").old(rows(6, 30)).old(rows(1, 10))
    watch.new(rows(11, 12)).old(rows(11, 14))
    assert records(watch) == records(Watch(rows(1, 30) + rows(1, 14)))


@either_axis
def test_the_last_words_of_a_job_do_not_count_against_the_launch_that_has_taken_its_log(rows):
    watch = Rotating(rows(1, 50)).rotate(rows(1, 5)).old(rows(51, 52)).new(rows(6, 8))
    assert records(watch) == records(Watch(rows(1, 50) + rows(1, 8)))
    run = watch.old(TRACEBACK).pause().wait(120).run
    assert (run.skipped, run.state, run.alerts) == ({"stray": 2}, "running", [])


def test_an_error_in_the_old_file_is_the_jobs_own():
    assert Rotating(trl(1, 5)).rotate(trl(6, 9)).old(TRACEBACK).pause().wait(120).run.state == "crashed"


def test_a_restart_in_the_new_file_is_seen_though_the_old_one_was_ahead():
    watch = Rotating(trl(1, 5)).rotate(trl(6, 9)).old(trl(6, 12)).new(trl(1, 30) + collapsed(31, 35))
    assert (watch.run.attempts, "eos_collapse" in watch.firing) == (2, True)


@either_axis
def test_nor_do_its_last_words_count_against_a_relaunch_that_is_still_loading(rows):
    watch = Rotating(rows(1, 50)).rotate(BANNER).old(rows(51, 52) + TRACEBACK).pause().wait(120).new(rows(1, 8))
    assert (records(watch), watch.run.alerts) == (records(Watch(rows(1, 50) + rows(1, 8))), [])


@either_axis
def test_a_job_that_was_replaced_stays_so_through_another_rotation(rows):
    watch = Rotating(rows(1, 50)).rotate(rows(1, 5)).rotate(rows(6, 8)).old(rows(51, 55)).old(rows(6, 9), file=2)
    assert records(watch.new(rows(9, 12))) == records(Watch(rows(1, 50) + rows(1, 12)))


@either_axis
def test_a_job_whose_banner_goes_to_the_new_file_may_begin_again_in_the_old_one(rows):
    watch = Rotating(rows(1, 50)).rotate(BANNER).old(rows(1, 20)).old(rows(21, 30))
    assert records(watch) == records(Watch(rows(1, 50) + rows(1, 30)))


@either_axis
def test_a_job_that_writes_to_both_files_is_one_job_after_a_restart_too(rows):
    watch = Rotating(rows(1, 20)).rotate(rows(21, 30)).new(rows(1, 5)).old(rows(21, 31)).old(rows(1, 8))
    assert records(watch) == records(Watch(rows(1, 30) + rows(1, 8)))
    assert watch.old(TRACEBACK).pause().wait(120).run.state == "crashed"


@pytest.mark.parametrize("pauses", [True, False])
def test_a_step_that_the_parser_holds_back_is_late_like_the_others_of_its_file(pauses):
    def blocks(first, last):
        return "".join(f"=== Step {n} ===\nMean reward: 0.{n + 40}\nLoss: 0.1\n" for n in range(first, last + 1))

    watch = Rotating(blocks(1, 5)).pause(may_go_on=True).rotate(blocks(6, 20)).old(blocks(6, 8))
    run = (watch.pause(may_go_on=True) if pauses else watch).new(blocks(21, 25)).pause().run
    assert (run.attempts, run.train_records) == (1, 25)


@either_axis
def test_a_rank_that_never_moves_to_the_new_file_is_heard_after_a_resume(rows):
    def of(rank, *steps):
        return "".join(f"[rank{rank}]: {line}\n" for line in rows(*steps).splitlines())

    watch = Rotating(of(0, 1, 20) + of(1, 1, 20)).rotate(of(0, 21, 30)).old(of(1, 21, 30))
    watch.new(of(0, 11, 15)).old(of(1, 11, 17))
    assert records(watch) == records(Watch(rows(1, 30) + rows(11, 17)))
