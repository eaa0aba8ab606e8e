import json
import math
import random
import tomllib

import msgspec
import pytest

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.runs.pipeline import Pipeline
from tests.support.logs import ABSENT, FINISHED, TRACEBACK, Watch, judged, trl, verl

INTERRUPT = 'Traceback (most recent call last):\n  File "train.py", line 1, in <module>\nKeyboardInterrupt\n'


def config(text):
    return msgspec.convert(tomllib.loads(text), Config)


def check(settings, key="tool_success", more=""):
    return config(f"check = [{{name = 'tools', key = '{key}', {settings}}}]\n{more}")


def tools(first, last, value):
    return trl(first, last, tool_success=value)


def evaluation(value, epoch):
    return f"{ {'eval_loss': 0.3, 'eval_pass': value, 'epoch': epoch / 1e6} }\n"


def found(run):
    return [(alert.severity, alert.record, alert.message) for alert in run.alerts if alert.rule == "tools"]


def test_a_bound_fires_on_the_last_of_its_records_and_resolves():
    watch = Watch(tools(1, 20, 0.9) + tools(21, 29, 0.2) + tools(30, 40, 0.9), check("below = 0.5, records = 10"))
    assert found(watch.write(tools(41, 49, 0.2)).run) == []
    assert found(watch.write(tools(50, 50, 0.2)).run) == [
        ("warning", 50, "tool_success is below 0.5, at 0.2 where it had been 0.9, from about step 41.")
    ]
    assert (watch.run.health, watch.run.incidents[0].rule) == ("warning", "tools")
    assert "tool_success" not in watch.run.signals
    assert watch.write(tools(51, 60, 0.9)).firing == {}


@pytest.mark.parametrize(("value", "says"), [(0.1, "below 0.2"), (0.2, None), (0.8, None), (True, "above 0.8")])
def test_two_bounds_make_a_band(value, says):
    alerts = found(judged(tools(1, 5, value), check("below = 0.2, above = 0.8")))
    assert [message.split(",")[0] for *_, message in alerts] == ([f"tool_success is {says}"] if says else [])


def test_nan_breaks_a_bound_only_when_it_lasts():
    rule = check("below = 0.5, records = 3")
    assert found(judged(tools(1, 30, lambda step: math.nan if step % 3 else 0.9), rule)) == []
    assert found(judged(tools(1, 9, 0.9) + tools(10, 15, math.nan), rule)) == [
        ("warning", 12, "tool_success is not a finite number, from about step 10.")
    ]


def test_our_signal_wins_over_a_key_of_its_name():
    log = "".join(verl(step, length=5) for step in range(1, 6))
    assert found(judged(log, check("below = 10", "length"))) == []
    assert found(judged(log, check("above = 299", "length")))
    assert found(judged(log, check("above = 299", "response_length/mean")))


def test_a_row_that_is_both_a_record_and_an_evaluation_counts_once():
    rows = [verl(step, **{"val-core/a/acc/mean@1": 0.3}) for step in range(1, 5)]
    [(_, record, _)] = found(judged("".join(rows), check("below = 0.5, records = 4", "val-core/a/acc/mean@1")))
    assert record == 4


def test_keys_of_evaluations_count_even_after_the_end():
    rule, training = check("below = 0.5, records = 2", "eval_pass"), trl(1, 30) + evaluation(0.2, 30) + trl(31, 60)
    assert found(judged(training, rule)) == []
    for ending in evaluation(0.2, 60) + FINISHED, FINISHED + evaluation(0.2, 60):
        run = judged(training + ending, rule)
        assert (len(found(run)), run.health) == (1, "warning")


@pytest.mark.parametrize("lag", [0, 0.5])
def test_keys_of_rows_that_are_no_records_count(lag):
    rows = []
    for step in range(2, 42, 2):
        rows += [{"step": step, "loss": 0.1, "reward": 0.5}, {"step": step + int(2 * lag), "queue": step}]
    log = "".join(json.dumps(row) + "\n" for row in rows)
    assert [alert[1] for alert in found(judged(log, check("above = 30, records = 3", "queue")))] == [18]


@pytest.mark.parametrize(("test", "sign", "verb"), [("falls", 1, "fell"), ("rises", -1, "rose")])
def test_a_change_is_told_from_noise_and_from_progress(test, sign, verb):
    def around(level):
        return lambda step: sign * random.Random(-step).gauss(level, 0.05)

    watch = Watch(tools(1, 40, around(0.3)) + tools(41, 300, around(0.8)), check(f"{test} = true"))
    assert found(watch.run) == []
    [(_, record, message)] = found(watch.write(tools(301, 320, around(0.35))).run)
    assert record <= 306
    assert message.startswith(f"tool_success {verb} from ")
    assert message.endswith("from about step 301.")
    assert watch.write(tools(321, 350, around(0.8))).firing == {}


def test_a_key_that_stops_arriving():
    watch = Watch(tools(1, 40, lambda step: ABSENT if step % 5 else 0.9), check("keeps_arriving = true, records = 5"))
    assert found(watch.run) == []
    assert found(watch.write(tools(41, 46, None)).run) == [
        ("warning", 46, "tool_success has not been logged for 5 records, from about step 41.")
    ]
    assert watch.write(tools(47, 55, 0.9)).firing == {}


@pytest.mark.parametrize("ending", ["", FINISHED, INTERRUPT])
def test_a_final_value_is_judged_only_at_the_end(ending):
    rule, learning = check("below = 0.8, records = 5, final = true"), tools(1, 20, 0.1) + tools(21, 30, 0.7)
    assert found(Watch(learning, rule).wait(100).run) == []
    assert found(judged(learning + tools(31, 35, 0.9) + ending, rule)) == []
    assert found(judged(learning + tools(31, 31, 0.9) + ending, rule)) == [
        ("warning", 31, "tool_success ended below 0.8, at 0.74 as the mean of its last 5 values.")
    ]


def test_a_live_run_may_evaluate_once_more_after_it_finishes():
    rule, log = check("below = 0.8, final = true", "eval_pass"), trl(1, 20) + evaluation(0.5, 20) + FINISHED
    assert found(Watch(log, rule).wait(30).write(evaluation(0.9, 21)).wait(100).run) == []
    assert Watch(log, rule).wait(100).restart().wait(1).firing == {"tools": "warning"}


@pytest.mark.parametrize("ending", ["", FINISHED, INTERRUPT])
def test_a_typo_is_a_note_while_the_run_lasts_and_then_an_alert(ending):
    watch = Watch(tools(1, 30, 0.9), check("below = 0.5, severity = 'critical'", "tool_sucess"))
    assert (watch.firing, watch.run.health) == ({"tools": "info"}, "ok")
    run = watch.write(ending).end().run
    assert (run.health, run.verdict) == (
        "critical",
        "Check tools has nothing to judge: tool_sucess was never logged. The nearest name is tool_success.",
    )


def test_a_key_that_never_arrives_is_one_alert_with_the_near_names():
    log = trl(1, 30, **{"env/all/tool_success/mean": 0.9})
    [(_, _, message)] = found(judged(log, check("keeps_arriving = true, records = 5")))
    assert message.endswith("The nearest name is env/all/tool_success/mean.")


def test_a_note_does_not_become_a_second_alert():
    run = judged(trl(1, 30) + FINISHED, check("keeps_arriving = true, records = 20"))
    assert [severity for severity, *_ in found(run)] == ["info", "warning"]


def test_a_key_that_holds_text_says_so():
    assert judged(tools(1, 5, "yes"), check("below = 0.5")).verdict.endswith("It is there, but holds no number.")


def test_a_crash_is_not_blamed_on_what_it_cut_short():
    assert found(judged(trl(1, 30) + TRACEBACK, check("below = 0.5, final = true", "eval_pass"))) == []


@pytest.mark.parametrize(
    ("settings", "more", "severities"),
    [
        ("runs = 'other'", "", []),
        ("runs = 'r*'", "rules.tools.severity = 'critical'", ["critical"]),
        ("records = 2", "override = [{runs = 'run', rules.tools.below = 0.1}]", []),
        ("records = 2", "override = [{runs = 'other', rules.tools.below = 0.1}]", ["warning"]),
        ("records = 2", "override = [{runs = 'run', rules.tools.enabled = false}]", []),
    ],
)
def test_it_is_set_like_any_rule(settings, more, severities):
    run = judged(tools(1, 5, 0.2), check(f"below = 0.5, {settings}", more=more))
    assert [severity for severity, *_ in found(run)] == severities


def test_a_restart_of_the_daemon_keeps_a_streak_and_an_upgrade_keeps_an_alert():
    watch = Watch(tools(1, 20, 0.9) + tools(21, 25, 0.2), check("below = 0.5, records = 10")).restart()
    assert watch.write(tools(26, 30, 0.2)).firing == {"tools": "warning"}
    watch.restart(keeps_memory=False).write(trl(31, 50)).write(tools(51, 52, 0.2))
    assert (watch.firing, len(found(watch.run))) == ({"tools": "warning"}, 1)


def test_a_check_that_is_added_late_knows_that_its_key_was_logged():
    watch = Watch(tools(1, 30, 0.9) + FINISHED)
    watch.pipeline = Pipeline(watch.pipeline.state, check("below = 0.5"))
    assert found(watch.wait(100).run) == []


def test_exported_keys_are_capped_and_the_rest_counted():
    rule = config("metrics = {keys = ['tool_*', 'score[0]', 'length'], keys_per_run = 4}")
    watch = Watch(trl(1, 3, length=7.0, tool_a=1, tool_text="x", **{"score[0]": 2, "tool_" + "x" * 100: 1}), rule)
    assert (watch.run.values, watch.run.values_left_out) == ({"length": 7, "tool_a": 1, "score[0]": 2}, 1)
    watch.restart().write(trl(4, 4, length=8.0, tool_b=3, tool_c=4, tool_d=5))
    assert (watch.run.values, watch.run.values_left_out) == ({"length": 8, "tool_a": 1, "score[0]": 2, "tool_b": 3}, 3)
    watch.pipeline = Pipeline(watch.pipeline.state, Config())
    assert (watch.run.values, watch.run.values_left_out) == ({}, None)
