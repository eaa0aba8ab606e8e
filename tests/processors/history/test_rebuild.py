"""A later release may be unable to use a run's stored windows, and must then carry on as if it could."""

import pytest
from msgspec import to_builtins

from rollwatch.daemon.cli.demo import toy_steps
from tests.support.comparing import rounded
from tests.support.consoles import unbuffered
from tests.support.logs import TRACEBACK, Watch, collapsed, trl, verl

LOGS = {
    "a collapse": (trl(1, 300) + collapsed(301, 303), collapsed(304, 310) + trl(311, 330)),
    "a restart": (trl(1, 40), trl(1, 20) + TRACEBACK),
    "a second attempt": (trl(1, 40) + trl(1, 10), trl(11, 30, accuracy=None)),
    "a crash": (trl(1, 9) + TRACEBACK, trl(1, 9)),
    "own steps": ("".join(map(verl, range(1, 30))), "".join(map(verl, [30, 31, 5, 6]))),
    "a bar": (unbuffered(1, 50, 100, 5), unbuffered(51, 100, 100, 5).split("\r", 2)[2]),
    "TriMode": (
        "".join(list(toy_steps(60, collapse_step=40))[:30]),
        "".join(list(toy_steps(60, collapse_step=40))[30:]),
    ),
}


@pytest.mark.parametrize("name", LOGS)
def test_a_run_goes_on_from_its_history_as_it_would_have_from_its_memory(name):
    before, after = LOGS[name]
    unbroken, recalled = Watch(before), Watch(before).restart(keeps_memory=False)
    for field in "train_records", "attempts", "step", "state", "alerts", "totals", "checkpoints":
        assert getattr(recalled.run, field) == getattr(unbroken.run, field)
    assert rounded(to_builtins(recalled.run.signals)) == rounded(to_builtins(unbroken.run.signals))
    unbroken, recalled = unbroken.write(after).end().run, recalled.write(after).end().run
    for field in "train_records", "attempts", "step", "state", "verdict", "totals":
        assert getattr(recalled, field) == getattr(unbroken, field)
    assert [(one.rule, one.record, one.ending) for one in recalled.alerts] == [
        (one.rule, one.record, one.ending) for one in unbroken.alerts
    ]
