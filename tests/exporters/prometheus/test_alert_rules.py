"""`promtool test rules` cases. Each lists everything that fires, so a second alert for one failure fails it."""

import json
import re
from importlib.resources import files

import pytest
import yaml

from rollwatch.exporters.prometheus.metrics import DAEMON_METRICS, RUN_METRICS
from rollwatch.processors.rules import RULES_BY_NAME
from tests.support.processes import program
from tests.support.servers import passes

RULES = files("rollwatch.exporters") / "prometheus/files/rollwatch.rules.yml"
DAEMON = 'job="rollwatch",instance="node:9466"'
RUN = 'run="r"'


def incident(rule, severity="critical", number=1):
    return f'rollwatch_incident_open{{{RUN},incident="{number}",rule="{rule}",severity="{severity}"}}'


def alert(name, rule, severity="critical", number=1):
    return f'Rollwatch{name}{{{RUN},incident="{number}",rule="{rule}",severity="{severity}"}}'


def quiet(how, severity="critical"):
    return f'rollwatch_incident_{how}{{{RUN},incident="1",severity="{severity}"}}'


MUTE = f'rollwatch_mute_end_timestamp_seconds{{{RUN},rule="*"}}'
COLLAPSE = alert("Degeneration", "eos_collapse")
WARNING = alert("Incident", "no_signal", "warning")
ATTENDED = f'RollwatchAttended{{{RUN},incident="1",severity="none"}}'
CRASH_AT_MINUTE_2 = {
    f"rollwatch_last_crash_timestamp_seconds{{{RUN}}}": "_ _ 120x30",
    f'rollwatch_alert_firing{{{RUN},rule="crash",severity="critical"}}': "_ _ 0x30",
}
ENDS_BADLY_AT_MINUTE_2 = {
    f"rollwatch_run_health{{{RUN}}}": "0 0 3x40",
    f'rollwatch_run_state{{{RUN},state="finished"}}': "_ _ 1x40",
    f"rollwatch_last_event_timestamp_seconds{{{RUN}}}": "0 60 120x40",
}

# Series, with a value each minute; then what fires at some of those minutes.
CASES = {
    "a healthy daemon with a healthy run is silent": (
        {
            "up{}": "1x20",
            "rollwatch_ready{}": "1x20",
            "rollwatch_runs_refused{}": "0x20",
            "rollwatch_reload_failures_total{}": "2x20",
            'rollwatch_notifications_total{outcome="retried"}': "0+1x20",
            f"rollwatch_run_health{{{RUN}}}": "0x20",
            f'rollwatch_run_state{{{RUN},state="finished"}}': "1x20",
            f"rollwatch_last_event_timestamp_seconds{{{RUN}}}": "0+60x20",
            f'rollwatch_job_last_outcome{{{RUN},name="check",outcome="ok"}}': "1x20",
        },
        {1: [], 20: []},
    ),
    "an incident seen once is held past group_wait": (
        {incident("eos_collapse"): "_ 1 stale"},
        {0: [], 1: [COLLAPSE], 5: [COLLAPSE], 7: []},
    ),
    "a new leading rule is no new alert": (
        {incident("eos_collapse"): "1 1 stale", incident("reward_missing"): "_ _ 1x10 stale"},
        {1: [COLLAPSE], 2: [COLLAPSE], 12: [COLLAPSE], 18: []},
    ),
    "a warning that turns critical is named anew": (
        {incident("no_signal", "warning"): "1 1 stale", incident("eos_collapse"): "_ _ 1x10"},
        {1: [alert("Incident", "no_signal", "warning")], 8: [COLLAPSE]},
    ),
    "two incidents of a run are two alerts": (
        {incident("eos_collapse"): "1x3", incident("job_failed", "warning", 2): "1x3"},
        {2: [COLLAPSE, alert("Incident", "job_failed", "warning", 2)]},
    ),
    "a dead daemon raises its own alert and resolves nothing": (
        {incident("eos_collapse"): "1 1 stale", "up{}": "1 1 0x17 1x5", "rollwatch_ready{}": "1 1 stale _x17 0 1x5"},
        {3: [COLLAPSE], 4: [COLLAPSE, 'RollwatchDown{severity="critical"}'], 20: [COLLAPSE], 22: []},
    ),
    "what is still open at the end of its mute then fires": (
        {incident("eos_collapse"): "1x9", quiet("muted"): "1 1 1 0x6"},
        {0: [], 2: [], 3: [COLLAPSE]},
    ),
    "an incident that closes while muted never fires": (
        {incident("eos_collapse"): "1 1 stale", quiet("muted"): "1 1 stale"},
        {minute: [] for minute in range(9)},
    ),
    "an acknowledged warning goes on firing, and is attended until it turns critical": (
        {incident("no_signal", "warning"): "1 1 1 stale", quiet("acknowledged", "warning"): "0 1 1 stale"}
        | {incident("eos_collapse"): "_ _ _ 1x5", quiet("acknowledged"): "_ _ _ 0x5"},
        {0: [WARNING], 1: [WARNING, ATTENDED], 3: [WARNING, COLLAPSE], 8: [COLLAPSE]},
    ),
    "a mute resolves nothing, and the end of the incident does": (
        {incident("eos_collapse"): "1x20 stale", quiet("muted"): "0 1x19 stale"},
        {0: [COLLAPSE], 1: [COLLAPSE, ATTENDED], 24: [COLLAPSE, ATTENDED], 26: []},
    ),
    "a mute does not resolve the alerts that have no incident": (
        CRASH_AT_MINUTE_2
        | ENDS_BADLY_AT_MINUTE_2
        | {MUTE: "_ _ _ 7200x9", quiet("muted"): "_ _ _ 1x9"}
        | {f'rollwatch_job_last_outcome{{{RUN},name="a",outcome="could_not_check"}}': "1x9"}
        | {f'rollwatch_job_last_outcome{{{RUN},name="b",outcome="could_not_check"}}': "_ _ _ _ 1x5"},
        {
            9: [
                f'RollwatchRunCrashed{{{RUN},rule="crash",severity="critical"}}',
                f'RollwatchRunEndedBadly{{{RUN},severity="critical"}}',
                f'RollwatchJobCouldNotCheck{{{RUN},name="a",outcome="could_not_check",severity="warning"}}',
            ]
        },
    ),
    "a dead daemon lifts no mute": (
        {incident("eos_collapse"): "1 1 stale", quiet("muted"): "1 1 stale", "up{}": "1 1 0x17"},
        {15: ['RollwatchDown{severity="critical"}']},
    ),
    "a mute covers a crash that no scrape saw open": (CRASH_AT_MINUTE_2 | {MUTE: "7200x9"}, {3: []}),
    "a mute covers a collapse in the last seconds": (ENDS_BADLY_AT_MINUTE_2 | {quiet("muted"): "_ _ 1x9"}, {3: []}),
    "a restart of the daemon is no alert": ({"up{}": "1 0 1 1"}, {1: [], 3: []}),
    "a crash that no scrape saw open still fires": (
        CRASH_AT_MINUTE_2,
        {1: [], 2: [f'RollwatchRunCrashed{{{RUN},rule="crash",severity="critical"}}'], 13: []},
    ),
    "a crash that was seen open fires once": (
        CRASH_AT_MINUTE_2 | {incident("crash"): "_ _ 1 stale"},
        {3: [alert("RunCrashed", "crash")], 9: [], 18: []},
    ),
    "a crash that follows NaN is part of that incident": (
        CRASH_AT_MINUTE_2 | {incident("non_finite"): "_ _ 1x5"},
        {3: [alert("Incident", "non_finite")]},
    ),
    "a collapse in the last seconds of a run still fires": (
        ENDS_BADLY_AT_MINUTE_2,
        {1: [], 2: [f'RollwatchRunEndedBadly{{{RUN},severity="critical"}}'], 13: []},
    ),
    "a collapse that was seen does not fire again however long its log goes on": (
        ENDS_BADLY_AT_MINUTE_2
        | {incident("eos_collapse"): "_ 1 stale", f"rollwatch_last_event_timestamp_seconds{{{RUN}}}": "0+60x40"},
        {3: [COLLAPSE], 9: [], 20: []},
    ),
    "an old log of a failed run is no news": (
        ENDS_BADLY_AT_MINUTE_2
        | CRASH_AT_MINUTE_2
        | {f"rollwatch_last_{event}_timestamp_seconds{{{RUN}}}": "-3600x9" for event in ("event", "crash")},
        {3: []},
    ),
    "a job reaches no verdict": (
        {f'rollwatch_job_last_outcome{{{RUN},name="check",outcome="could_not_check"}}': "1 1 stale"},
        {1: [f'RollwatchJobCouldNotCheck{{{RUN},name="check",outcome="could_not_check",severity="warning"}}'], 2: []},
    ),
    "a job of no run fails": (
        {'rollwatch_job_last_outcome{name="tick",outcome="failed"}': "1 1 stale"},
        {1: ['RollwatchJobFailed{name="tick",outcome="failed",severity="warning"}'], 2: []},
    ),
    "state cannot be saved": (
        {"rollwatch_ready{}": "0x6 1"},
        {4: [], 5: ['RollwatchNotReady{severity="critical"}'], 7: []},
    ),
    "two logs that stay behind are one alert": (
        {f'rollwatch_behind_bytes{{run="{name}"}}': "5000x11 0" for name in "ab"},
        {4: [], 10: ['RollwatchFallingBehind{severity="warning"}'], 12: []},
    ),
    "a burst that is caught up with is no alert": (
        {f"rollwatch_behind_bytes{{{RUN}}}": "0 9000x6 0 9000x6"},
        {7: [], 15: []},
    ),
    "a notification waits too long": (
        {"rollwatch_outbox_oldest_timestamp_seconds{}": "0x12 stale"},
        {10: [], 11: ['RollwatchNotificationsFailing{severity="critical"}'], 13: []},
    ),
    "a notification is dropped": (
        {'rollwatch_notifications_total{outcome="dropped"}': "0 0 1x20"},
        {1: [], 2: ['RollwatchNotificationsFailing{severity="critical"}'], 18: []},
    ),
    "a config is refused": (
        {"rollwatch_reload_failures_total{}": "0 0 1x20"},
        {1: [], 2: ['RollwatchReloadFailed{severity="warning"}'], 18: []},
    ),
    "logs are refused from the start": (
        {"rollwatch_runs_refused{}": "3 3 0"},
        {0: ['RollwatchRunsRefused{severity="warning"}'], 2: []},
    ),
    "a folder stays unreadable": (
        {"rollwatch_sources_unreadable{}": "1x6 0"},
        {4: [], 5: ['RollwatchSourceUnreadable{severity="warning"}'], 7: []},
    ),
    "bugs in two parts are one alert": (
        {f'rollwatch_internal_errors_total{{part="{part}"}}': "0 0 1x20" for part in ("rule", "job")},
        {1: [], 2: ['RollwatchInternalErrors{severity="warning"}'], 18: []},
    ),
}
NAMES_BY_RULE = {
    **dict.fromkeys(("eos_collapse", "length_collapse", "truncation", "repetition", "invalid_outputs"), "Degeneration"),
    **dict.fromkeys(("reward_missing", "reward_zero"), "MissingRewards"),
    "crash": "RunCrashed",
}


def run_promtool(folder, series, **checks):
    inputs = [{"series": name.replace("{", f"{{{DAEMON},"), "values": values} for name, values in series.items()]
    tests = [{"interval": "1m", "input_series": inputs, **checks}]
    path = folder / "cases.yml"
    path.write_text(json.dumps({"rule_files": [str(RULES)], "evaluation_interval": "15s", "tests": tests}))
    assert "SUCCESS" in passes(program("promtool"), "test", "rules", path)


def firing_at(minute, alerts):
    labels = (re.sub(r"(\w+)\{", rf'ALERTS{{alertname="\1",alertstate="firing",{DAEMON},', one) for one in alerts)
    samples = [{"labels": one, "value": 1} for one in labels]
    return {"expr": 'ALERTS{alertstate="firing"}', "eval_time": f"{minute}m", "exp_samples": samples}


@pytest.mark.parametrize("case", CASES)
def test_case(tmp_path, case):
    series, timeline = CASES[case]
    run_promtool(tmp_path, series, promql_expr_test=[firing_at(*moment) for moment in timeline.items()])


def test_each_of_the_daemons_rules_becomes_exactly_one_alert(tmp_path):
    numbered = list(enumerate([*RULES_BY_NAME, "a_check"]))
    series = {incident(rule, number=number): "1 1" for number, rule in numbered}
    alerts = [alert(NAMES_BY_RULE.get(rule, "Incident"), rule, number=number) for number, rule in numbered]
    assert NAMES_BY_RULE.keys() <= RULES_BY_NAME.keys()
    run_promtool(tmp_path, series, promql_expr_test=[firing_at(1, alerts)])


def test_an_alert_lists_what_fires_now(tmp_path):
    series = {incident("eos_collapse"): "1 1"} | {
        f'rollwatch_alert_firing{{{RUN},rule="{rule}",severity="critical"}}': values
        for rule, values in {"reward_zero": "1 1", "eos_collapse": "1 1", "stall": "0 0"}.items()
    }
    expected = {
        "exp_labels": dict(re.findall(r'(\w+)="(.*?)"', DAEMON + COLLAPSE)),
        "exp_annotations": {
            "summary": "The answers of r have degenerated (eos_collapse).",
            "description": "eos_collapse is firing. reward_zero is firing. The evidence is at http://node:9466/",
        },
    }
    check = {"eval_time": "1m", "alertname": "RollwatchDegeneration", "exp_alerts": [expected]}
    run_promtool(tmp_path, series, alert_rule_test=[check])


def test_every_alert_fires_in_some_case():
    shipped = {rule.get("alert") for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]}
    fired = {one.partition("{")[0] for _, timeline in CASES.values() for alerts in timeline.values() for one in alerts}
    assert shipped - {None} == fired | {f"Rollwatch{name}" for name in NAMES_BY_RULE.values()}


def test_the_rules_use_only_metrics_that_exist():
    exported = {metric.name for metric in (*RUN_METRICS, *DAEMON_METRICS)}
    assert set(re.findall(r"rollwatch_(\w+)", RULES.read_text())) - exported == set()


def test_the_rules_pass_the_linter():
    assert "SUCCESS" in passes(program("promtool"), "check", "rules", "--lint-fatal", RULES)
