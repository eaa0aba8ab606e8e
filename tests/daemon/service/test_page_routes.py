import json

from tests.support.logs import append, collapsed, trl
from tests.support.processes import rollwatch


def test_the_daemon_summarises_and_compares_as_the_commands_do(start_daemon, tmp_path):
    logs = [tmp_path / "base.log", tmp_path / "new.log"]
    for log in logs:
        append(log, trl(1, 40))
    daemon = start_daemon(tmp_path)
    daemon.read("base", 40), daemon.read("new", 40)
    assert [run["wasted_steps"] for run in daemon.json("/api/summary")["runs"]] == [0, 0]
    append(logs[0], trl(41, 60))
    append(logs[1], collapsed(41, 60))
    daemon.read("base", 60), daemon.read("new", 60)

    assert daemon.json("/api/summary") == json.loads(rollwatch("report", *logs[::-1], "--summary", "--json").stdout)
    assert daemon.json("/api/compare?name=base&name=new") == json.loads(rollwatch("compare", *logs, "--json").stdout)
    refused = ("/api/compare?name=base", "/api/compare?name=base&name=gone", "/page/run?name=gone", "/page/run")
    assert [daemon.get(path)[0] for path in refused] == [400, 404, 404, 404]
