import math

from rollwatch.daemon.config.settings import Config, Override
from rollwatch.processors.incidents.alerts import Alert, AlertLog
from tests.support.logs import FINISHED, TRACEBACK, Watch, alerts, collapsed, judged, trl


def test_one_failure_is_one_incident_led_by_its_cause():
    run = judged(trl(1, 40) + collapsed(41, 90))
    (incident,) = run.incidents
    assert incident.rule == "eos_collapse"
    assert {"length_collapse", "reward_collapse", "reward_zero"} < set(incident.rules)
    assert incident.message.startswith("Answers collapsed to 1 token (baseline 30")
    assert "from about step 41" in incident.headline
    assert incident.message.endswith("EOS handling.")
    assert {alert.incident for alert in run.alerts} == {1}


def test_nan_and_the_crash_that_it_causes_are_one_incident():
    (incident,) = judged(trl(1, 20) + trl(21, 21, grad_norm=math.nan) + TRACEBACK).incidents
    assert incident.rules == ["non_finite", "crash"]


def test_a_crash_long_after_a_collapse_is_news_of_its_own():
    assert [one.rule for one in judged(trl(1, 40) + collapsed(41, 90) + TRACEBACK).incidents] == [
        "eos_collapse",
        "crash",
    ]


def test_a_reward_that_goes_missing_is_not_lost_in_an_older_incident():
    run = judged(trl(1, 40, truncated=1.0, length=512.0) + trl(41, 50, truncated=1.0, length=512.0, accuracy=None))
    assert [one.rule for one in run.incidents] == ["truncation", "reward_missing"]


def test_a_grave_turn_long_after_the_last_is_announced_again():
    watch = Watch(trl(1, 20) + trl(21, 90, truncated=1.0, length=512.0))
    (incident,) = watch.write(trl(91, 95, truncated=1.0, length=512.0, accuracy=0.05, format=0.05)).run.incidents
    assert (incident.rules, incident.revision) == (["truncation", "reward_collapse"], 2)


def test_a_standing_warning_does_not_hide_a_later_failure():
    run = judged(trl(1, 60, format=0.0) + trl(61, 70, format=0.0, accuracy=0.0))
    assert [(one.severity, one.record) for one in run.alerts if one.rule == "reward_zero"] == [
        ("warning", 30),
        ("critical", 65),
    ]
    assert len(run.incidents) == 2


def test_an_alert_escalates_and_keeps_the_moment_that_it_first_fired():
    watch = Watch(trl(1, 40) + trl(41, 45, length=400.0, truncated=0.5))
    assert watch.firing == {"truncation": "warning"}
    run = watch.write(trl(46, 50, length=512.0, truncated=1.0)).run
    assert ([(one.severity, one.record) for one in run.alerts], run.incidents[0].revision) == ([("critical", 43)], 2)


def test_an_incident_resolves_only_when_the_recovery_lasts():
    watch = Watch(trl(1, 40) + collapsed(41, 50) + trl(51, 52) + collapsed(53, 55))
    assert [one.status for one in watch.run.incidents] == ["firing"]
    run = watch.write(trl(56, 70)).run
    assert ([one.ending for one in run.incidents], run.health) == (["recovered"], "ok")


def test_an_alert_resolves_on_the_fifth_clear_record_and_not_before():
    watch = Watch(trl(1, 40) + trl(41, 50, accuracy=None) + trl(51, 54))
    assert "reward_missing" in watch.firing
    assert "reward_missing" not in watch.write(trl(55, 55)).firing


def test_a_baseline_does_not_sink_with_a_long_failure():
    assert Watch(trl(1, 40) + trl(41, 600, entropy=3.0, accuracy=0.05, format=0.05)).firing.keys() == {
        "entropy_explosion",
        "reward_collapse",
    }


def test_the_end_closes_an_incident_without_calling_the_run_healthy():
    run = judged(trl(1, 40) + collapsed(41, 50) + FINISHED)
    assert (run.incidents[0].ending, run.health) == ("run_ended", "critical")


def test_a_new_attempt_is_judged_afresh():
    run = judged(trl(1, 40) + collapsed(41, 50) + trl(1, 20, length=20.0))
    assert ([one.ending for one in run.incidents], run.health) == (["run_restarted"], "ok")


def test_a_rule_can_be_tuned_softened_or_switched_off_by_run_name():
    text = trl(1, 40) + trl(41, 50, length=5.0)
    assert "eos_collapse" not in alerts(text)
    tuned = {"eos_collapse": {"tokens": 6}}
    assert alerts(text, Config(rules=tuned))["eos_collapse"].record == 42
    harsh, off = {"eos_collapse": {"severity": "critical"}}, {"eos_collapse": {"enabled": False}}
    config = Config(rules=tuned, overrides=(Override("r*", harsh), Override("other", off)))
    assert alerts(text, config)["eos_collapse"].severity == "critical"
    assert "eos_collapse" not in alerts(text, Config(rules=tuned, overrides=(Override("r*", off),)))


def test_a_fault_that_survives_many_restarts_is_one_incident():
    watch = Watch(trl(1, 10, truncated=1.0, length=512.0) * 12)
    (incident,) = watch.run.incidents
    assert (watch.run.attempts, incident.status, incident.revision) == (12, "firing", 3)
    assert watch.write(trl(1, 50)).run.health == "critical"
    assert watch.write(trl(51, 51)).run.health == "ok"


def test_a_recurring_spike_is_one_incident():
    run = judged(trl(1, 700, grad_norm=lambda n: 900.0 if n % 200 in (50, 52, 54) else 0.5))
    assert ([alert.rule for alert in run.alerts], len(run.incidents)) == (["gradient_burst"] * 4, 1)


def test_the_headline_is_what_is_wrong_now():
    run = judged(trl(1, 40) + collapsed(41, 50) + trl(51, 90, accuracy=0.05, format=0.05))
    assert (run.incidents[0].rule, run.verdict[:16]) == ("reward_collapse", "Reward fell from")


def test_a_kl_that_was_always_absurd_has_no_baseline():
    assert "baseline" not in alerts(trl(1, 9, kl=5.75e13))["kl_blowup"].message


def test_overfitting_names_the_best_evaluation_and_its_checkpoint():
    epochs = (
        f"{{'loss': {2 / n}, 'step': {10 * n}}}\n{{'eval_loss': {loss}, 'step': {10 * n}}}\n"
        f"Saving model checkpoint to out/checkpoint-{10 * n}\n"
        for n, loss in enumerate([1.2, 1.05, 1.0, 1.1, 1.25, 1.35], 1)
    )
    (incident,) = judged("".join(epochs)).incidents
    assert "its best, 1 at step 30, to 1.35" in incident.message
    assert incident.checkpoint.path == "out/checkpoint-30"


def test_a_run_whose_reward_was_never_seen_is_not_ok():
    run = judged(
        "".join(f'{{"step": {n}, "loss": 0.1, "kl": 0.01, "entropy": 0.3, "payoff": 0.4}}\n' for n in range(9))
    )
    assert (run.health, "payoff" in run.verdict) == ("unknown", True)


def test_a_warning_does_not_reopen_a_critical_incident():
    def fired(key, severity, record):
        fields = dict(text="", advice="", step=record, step_estimated=False, onset_step=None, attempt=1, fired_at=None)  # noqa: C408
        alert_log.open(alert := Alert(key=key, rule=key, severity=severity, record=record, **fields), "symptom", 50)
        return alert

    alert_log = AlertLog()
    for alert in fired("grave", "critical", 10), fired("mild", "warning", 11):
        alert_log.close(alert, "recovered", 20, None)
    assert (fired("mild", "warning", 25).incident, alert_log.incidents[0].ending) == (2, "recovered")
    assert (fired("grave", "critical", 26).incident, alert_log.incidents[0].ending) == (1, None)
