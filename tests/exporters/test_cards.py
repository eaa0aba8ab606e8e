from msgspec.structs import replace

from rollwatch.exporters.cards import cards_of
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
