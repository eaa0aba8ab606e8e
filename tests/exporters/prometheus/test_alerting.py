"""From a log to a person: three daemons, Prometheus and Alertmanager, with the shipped files on a faster clock."""

from contextlib import ExitStack

from tests.support.logs import FINISHED, TRACEBACK, append, collapsed, trl
from tests.support.processes import eventually
from tests.support.servers import Alertmanager, Prometheus, install, rewrite

TOKEN = "a-token-for-the-test"


def start_monitoring(servers, folder, daemons, receiver):
    install("alertmanager", folder, "--webhook", receiver.url)
    rewrite(folder / "alertmanager.yml", {"group_wait: 30s": "group_wait: 1s", "interval: 1m": "interval: 1s"})
    alertmanager = servers.enter_context(Alertmanager(folder))
    (folder / "token").write_text(TOKEN)
    targets = [f"--target={daemon.url.removeprefix('http://')}" for daemon in daemons]
    install("prometheus", folder, "--token-file", folder / "token", *targets)
    rewrite(folder / "prometheus.yml", {"127.0.0.1:9093": alertmanager.address, "interval: 15s": "interval: 1s"})
    rewrite(folder / "rollwatch.rules.yml", {"interval: 15s": "interval: 500ms", "[5m]": "[6s]", "for: 2m": "for: 5s"})
    return servers.enter_context(Prometheus(folder))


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
        prometheus = start_monitoring(servers, tmp_path / "monitoring", daemons, receiver)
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
