import json

from tests.support.logs import append, collapsed, trl
from tests.support.processes import eventually, rollwatch


def test_status_leads_with_what_is_not_watched_and_then_with_trouble(start_daemon, tmp_path):
    append(tmp_path / "a-fine.log", trl(1, 60))
    append(tmp_path / "b-shrunk.log", trl(1, 40) + collapsed(41, 60))
    daemon = start_daemon(tmp_path, tmp_path / "elsewhere")
    daemon.read("a-fine", 60), daemon.read("b-shrunk", 60)
    problems = eventually(lambda: daemon.json("/api/runs")["problems"])
    text = rollwatch("status", "--url", daemon.url).stdout
    assert text.index("has no logs yet") < text.index("b-shrunk") < text.index("a-fine")
    assert json.loads(rollwatch("status", "--url", daemon.url, "--json").stdout)["problems"] == problems
