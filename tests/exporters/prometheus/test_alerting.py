"""From a log to a person: three daemons, Prometheus and Alertmanager, with the shipped files on a faster clock."""

import json
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest

from rollwatch.daemon.cli.setup.monitoring import alertmanager_config
from tests.support.logs import FINISHED, TRACEBACK, append, collapsed, trl
from tests.support.processes import eventually, http_get, rollwatch
from tests.support.servers import Alertmanager, Prometheus, install, rewrite

TOKEN = "a-token-for-the-test"


def start_monitoring(servers, folder, daemons, receiver):
    install("alertmanager", folder, "--webhook", receiver.url)
    rewrite(folder / "alertmanager.yml", {"group_wait: 30s": "group_wait: 1s", "interval: 1m": "interval: 1s"})
    alertmanager = servers.enter_context(Alertmanager(folder))
    (folder / "token").write_text(TOKEN)
    targets = [f"--target={daemon.url.removeprefix('http://')}" for daemon in daemons]
    install("prometheus", folder, "--token-file", folder / "token", "--alertmanager", alertmanager.address, *targets)
    rewrite(folder / "prometheus.yml", {"interval: 15s": "interval: 1s"})
    rewrite(folder / "rollwatch.rules.yml", {"interval: 15s": "interval: 500ms", "[5m]": "[6s]", "for: 2m": "for: 5s"})
    return servers.enter_context(Prometheus(folder)), alertmanager


@pytest.mark.parametrize("chat", ["slack", "discord"])
def test_a_closed_alert_does_not_read_as_good_news_in_chat(tmp_path, receiver, chat):
    (tmp_path / "alertmanager.yml").write_text(alertmanager_config(receiver.url, chat))
    rewrite(tmp_path / "alertmanager.yml", {"group_wait: 30s": "group_wait: 0s", "interval: 1m": "interval: 1s"})
    alert = {"labels": {"alertname": "RollwatchRunCrashed", "run": "qwen"}, "annotations": {"summary": "qwen died."}}
    with Alertmanager(tmp_path) as alertmanager:
        for count in 1, 2:
            ending = {"endsAt": datetime.now(UTC).isoformat()} if count == 2 else {}
            body, headers = json.dumps([alert | ending]).encode(), {"Content-Type": "application/json"}
            assert http_get(f"http://{alertmanager.address}/api/v2/alerts", headers, body)[0] == 200
            eventually(lambda count=count: len(receiver.received) >= count)
    firing, closed = map(json.dumps, receiver.received[:2])
    assert "FIRING: RollwatchRunCrashed qwen" in firing and "qwen died." in firing
    assert "CLOSED: RollwatchRunCrashed qwen" in closed and "need not be a recovery" in closed
    assert "resolved" not in closed.lower() and '"good"' not in closed


def test_each_failure_reaches_the_receiver_once(tmp_path, start_daemon, receiver):
    nodes = [tmp_path / name for name in ("one", "two", "three")]
    homes = {"collapsing": 0, "worsening": 0, "shifting": 0, "crashing": 1, "ending": 1, "healthy": 2}
    logs = {name: nodes[node] / f"{name}.log" for name, node in homes.items()}
    for log in logs.values():
        log.parent.mkdir(exist_ok=True)
        log.write_text(trl(1, 60))
    daemons = [start_daemon(node, env={"ROLLWATCH_TOKEN": TOKEN}) for node in nodes]

    def heard(run):
        notes = (note for note in receiver.received if note["groupLabels"].get("run") == run)
        return [(note["status"], *(one["labels"]["alertname"] for one in note["alerts"])) for note in notes]

    with ExitStack() as servers:
        prometheus, _ = start_monitoring(servers, tmp_path / "monitoring", daemons, receiver)
        eventually(lambda: len(prometheus.query("rollwatch_train_records_total == 60")) == len(logs))

        append(logs["collapsing"], collapsed(61, 70))
        append(logs["worsening"], trl(61, 80, importance_ratio=5.0))
        append(logs["shifting"], trl(61, 70, accuracy=0.0, format=0.0))
        append(logs["crashing"], TRACEBACK)
        append(logs["ending"], collapsed(61, 70) + FINISHED)
        daemons[2].kill()
        eventually(lambda: heard("collapsing") and heard("worsening") and heard("shifting"))

        append(logs["shifting"], collapsed(71, 80))  # a new leading cause for the same incident
        append(logs["worsening"], collapsed(81, 90))
        eventually(lambda: prometheus.query('rollwatch_incident_open{run="shifting",rule="eos_collapse"}'))
        eventually(lambda: len(heard("worsening")) == 2)
        # The warning ends while its incident is still open, which must not be announced.
        eventually(lambda: not prometheus.query('ALERTS{run="worsening",severity="warning"}'))

        append(logs["collapsing"], trl(71, 140))
        eventually(lambda: len(heard("collapsing")) > 1 and heard("crashing") and heard("ending") and heard(None))

    assert heard("collapsing") == [("firing", "RollwatchDegeneration"), ("resolved", "RollwatchDegeneration")]
    assert heard("worsening") == [("firing", "RollwatchIncident"), ("firing", "RollwatchDegeneration")]
    assert heard("shifting") == [("firing", "RollwatchMissingRewards")]
    assert heard("crashing") == [("firing", "RollwatchRunCrashed")]
    assert heard("ending") == [("firing", "RollwatchRunEndedBadly")]
    assert heard("healthy") == []
    assert heard(None) == [("firing", "RollwatchDown")]
    down = next(note for note in receiver.received if "run" not in note["groupLabels"])
    assert f"http://{down['groupLabels']['instance']}" == daemons[2].url


def test_a_check_is_told_with_its_figures_unless_it_is_muted_or_acknowledged(tmp_path, start_daemon, receiver):
    (config := tmp_path / "rollwatch.toml").write_text(
        "http.public_url = 'https://rollwatch.example'\nmetrics.keys = ['tool_*']\n"
        "check = [{name = 'tools', key = 'tool_success', below = 0.5, records = 10}]"
    )
    (logs := tmp_path / "logs").mkdir()
    for name in "loud", "muted":
        (logs / f"{name}.log").write_text(trl(1, 60, tool_success=0.9))
    daemon = start_daemon(logs, "--config", config, env={"ROLLWATCH_TOKEN": TOKEN})

    def command(*arguments):
        assert rollwatch(*arguments, "--state-dir", daemon.state_dir).returncode == 0

    def told():
        return [(note["groupLabels"].get("run"), note["status"]) for note in receiver.received]

    with ExitStack() as servers:
        prometheus, alertmanager = start_monitoring(servers, tmp_path / "monitoring", [daemon], receiver)
        eventually(lambda: len(prometheus.query('rollwatch_value{key="tool_success"} == 0.9')) == 2)
        command("mute", "mut*", "--for", "2h")
        for name in "muted", "loud":
            append(logs / f"{name}.log", trl(61, 70, tool_success=0.2))
        eventually(lambda: told() and len(prometheus.query("rollwatch:incident")) == 2)
        assert prometheus.query('count_over_time(ALERTS{run="muted"}[5m])') == []

        command("ack", "loud")
        inhibited = f"http://{alertmanager.address}/api/v2/alerts?active=false&silenced=false"
        eventually(lambda: [one["labels"]["run"] for one in json.loads(http_get(inhibited)[1])] == ["loud"])
        command("mute", "mut*", "--for", "1s")
        eventually(lambda: len(told()) == 2)
        assert told() == [("loud", "firing"), ("muted", "firing")]
        append(logs / "loud.log", trl(71, 120, tool_success=0.9))
        eventually(lambda: len(told()) == 3)

    assert told()[2] == ("loud", "resolved")
    [alert] = receiver.received[0]["alerts"]
    assert alert["labels"].keys() == {"alertname", "job", "instance", "run", "incident", "rule", "severity"}
    assert alert["annotations"]["description"] == (
        "tools is firing. It began at step 61. tool_success is 0.2, and was 0.9. The run has reached step 70. "
        "The evidence is at https://rollwatch.example/#run=loud"
    )
