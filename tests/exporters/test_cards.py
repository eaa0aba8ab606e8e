import pytest
from msgspec.structs import replace

from rollwatch.exporters.cards import card_of, cards_of
from rollwatch.processors.snapshot import Mute
from tests.support.histories import verl_steps
from tests.support.logs import FINISHED, TRACEBACK, Watch, collapsed, trl

NOW = 2e9
DAY = 86_400


def run(name, text, seconds_ago):
    watch = Watch()
    watch.now = NOW - seconds_ago
    return replace(watch.write(text).wait(5).run, name=name)


def test_new_trouble_comes_first_and_old_failures_are_with_the_ended():
    runs = [
        run("a-old-failure", trl(1, 40) + TRACEBACK, 9 * DAY),
        run("b-done", trl(1, 40) + FINISHED, 600),
        run("c-fine", trl(1, 40), 9),
        run("d-collapsed-last-night", trl(1, 40) + collapsed(41, 60), DAY / 2),
        run("e-new-warning", trl(1, 40, format=0.0), 6),
        run("f-just-crashed", trl(1, 40) + TRACEBACK, 9),
    ]
    assert [(card.name[0], card.group, card.is_new) for card in cards_of(runs, NOW)] == [
        ("f", "attention", True),
        ("e", "attention", True),
        ("d", "attention", False),
        ("c", "running", False),
        ("b", "ended", False),
        ("a", "ended", False),
    ]


def test_a_death_that_is_found_days_later_is_not_new():
    for ending in TRACEBACK, "":
        watch = Watch()
        watch.now = NOW - 9 * DAY
        (card,) = cards_of([watch.write(trl(1, 40) + ending).wait(9 * DAY).run], NOW)
        assert (card.health, card.group) == ("critical", "ended")


def test_a_run_that_is_behind_says_so():
    (card,) = cards_of([replace(run("late", trl(1, 40), 9), is_behind=True)], NOW)
    assert card.flags == ["behind"]


def test_silence_is_dated_from_when_it_became_a_stall_however_late_it_is_found():
    watch = Watch()
    watch.now = NOW - 7200
    (card,) = cards_of([watch.write(trl(1, 40)).wait(7200).run], NOW)
    assert (card.state, card.group, card.is_new) == ("stalled", "attention", False)
    assert card.trouble_at == pytest.approx(NOW - 7200 + 600, abs=5)


def test_the_stall_of_a_slow_run_is_new_when_it_is_called():
    watch = Watch()
    for step in range(1, 9):
        watch.wait(1800 * (step > 1)).write(verl_steps(step, step, timing_s__step=1800.0))
    (card,) = cards_of([watch.wait(6 * 1800).run], watch.now)
    assert (card.state, card.is_new) == ("stalled", True)


def test_a_warning_that_turns_critical_is_new_again():
    watch = Watch()
    watch.now = NOW - 7200
    watch.write(trl(1, 60) + trl(61, 80, importance_ratio=5.0))
    watch.now = NOW - 60
    (warned,) = cards_of([watch.write(trl(81, 82, importance_ratio=5.0)).run], NOW)
    (worse,) = cards_of([watch.write(collapsed(83, 92)).run], NOW)
    assert len(watch.run.incidents) == 1
    assert [(card.health, card.is_new) for card in (warned, worse)] == [("warning", False), ("critical", True)]


def test_a_run_needs_no_attention_while_a_mute_covers_its_incident():
    failing = run("failing", trl(1, 40) + collapsed(41, 60), 9)
    muted = (replace(failing, mutes=[Mute(rule, NOW + 60)]) for rule in (None, "eos_collapse", "stall"))
    assert [card_of(one, NOW).group for one in muted] == ["running", "running", "attention"]


def test_a_run_that_has_ended_is_not_to_be_stopped():
    runs = (run("run", trl(1, 40) + collapsed(41, 100) + ending, 9) for ending in ("", FINISHED))
    assert [card_of(one, NOW).action for one in runs] == ["stop", "look"]


def test_a_finished_run_whose_log_goes_on_with_an_error_is_not_ok_while_that_awaits_its_verdict():
    assert Watch(trl(1, 40) + FINISHED + TRACEBACK + "exiting\n").run.health == "unknown"


def test_each_of_the_latest_crashes_keeps_its_own_traceback():
    text = "".join(verl_steps(1, 3) + TRACEBACK.replace("solution", f"key-{launch}") for launch in range(22))
    crashes = [one.crash and one.crash.error for one in Watch(text).end().run.incidents]
    assert crashes == [None, None, *(f"KeyError: 'key-{launch}'" for launch in range(2, 22))]
