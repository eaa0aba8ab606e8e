import base64
import json

import pytest

from tests.support.logs import TRACEBACK, append, collapsed, trl
from tests.support.processes import eventually, http_get, rollwatch

COLLAPSE = trl(1, 30) + collapsed(31, 33)


def command(daemon, *arguments):
    return rollwatch(*arguments, "--state-dir", daemon.state_dir)


def test_an_acknowledgement_outlives_a_restart_and_lapses_when_things_get_worse(start_daemon, tmp_path):
    append(log := tmp_path / "train.log", COLLAPSE)
    daemon = start_daemon(log)
    assert daemon.read("train", 33)["incidents"][0]["acknowledged_at"] is None
    assert command(daemon, "ack", "train", "--note", "on it").stdout == "Acknowledged 1 incident.\n"
    daemon.kill(), daemon.start()
    (incident,) = daemon.runs()["train"]["incidents"]
    assert (bool(incident["acknowledged_at"]), incident["note"], incident["is_false_alarm"]) == (True, "on it", False)
    append(log, TRACEBACK)
    eventually(lambda: daemon.runs()["train"]["state"] == "crashed")
    assert daemon.runs()["train"]["incidents"][-1]["acknowledged_at"] is None
    assert "no run named other" in command(daemon, "ack", "other").stderr


def test_a_false_alarm_prints_the_override_that_would_have_kept_it_quiet(start_daemon, tmp_path):
    append(log := tmp_path / 'run[1] "x".log', COLLAPSE)
    daemon = start_daemon(tmp_path)
    daemon.read(log.stem, 33)
    (config := tmp_path / "quiet.toml").write_text(command(daemon, "ack", log.stem, "--false-alarm").stdout)
    assert rollwatch("report", log, "--fail-on", "warning").returncode == 1
    assert rollwatch("report", log, "--fail-on", "warning", "--config", config).returncode == 0


def test_a_mute_holds_back_messages_and_jobs_and_what_is_still_open_follows_it(start_daemon, tmp_path, receiver):
    (config := tmp_path / "rollwatch.toml").write_text("[[job]]\nname = 'j'\non = 'alert'\ncommand = ['true', '{run}']")
    daemon = start_daemon(tmp_path, "--webhook", receiver.url, "--config", config)
    assert command(daemon, "mute", "sweep-*", "--for", "2h").returncode == 0
    append(tmp_path / "sweep-open.log", COLLAPSE), append(tmp_path / "sweep-healed.log", COLLAPSE + trl(34, 70))
    daemon.read("sweep-open", 33), daemon.read("sweep-healed", 70)
    daemon.kill(), daemon.start()
    append(tmp_path / "other.log", COLLAPSE)
    assert ([note["run"] for note in receiver.firing(1)], [job["run"] for job in daemon.jobs()]) == (
        ["other"],
        ["other"],
    )
    assert [mute["rule"] for mute in daemon.runs()["sweep-open"]["mutes"]] == [None]
    command(daemon, "mute", "sweep-*", "--for", "1s")
    eventually(lambda: len(daemon.jobs("ok")) == 2 and daemon.metric("rollwatch_outbox_depth") == 0)
    assert (
        [note["run"] for note in receiver.received]
        == [job["run"] for job in daemon.jobs()][::-1]
        == ["other", "sweep-open"]
    )


def test_a_mute_of_one_rule_lets_a_crash_through(start_daemon, tmp_path, receiver):
    daemon = start_daemon(log := tmp_path / "train.log", "--webhook", receiver.url)
    command(daemon, "mute", "train", "--for", "1h30m", "--rule", "eos_collapse")
    append(log, COLLAPSE), daemon.read("train", 33)
    assert (daemon.metric("rollwatch_outbox_depth"), receiver.received) == (0, [])
    append(log, TRACEBACK)
    assert "crash" in receiver.firing(1)[0]["rules"]
    assert "no rule named" in command(daemon, "mute", "train", "--for", "1h", "--rule", "eos").stderr
    assert "with its unit" in command(daemon, "mute", "train", "--for", "2").stderr


@pytest.mark.parametrize("token", [None, "s\u00e9same"])
def test_a_change_needs_the_secret_in_a_header_that_no_other_page_can_send(start_daemon, tmp_path, token):
    daemon = start_daemon(tmp_path, env={"ROLLWATCH_TOKEN": f"{token}\n"} if token else {})
    secret = (token or (daemon.state_dir / "secret").read_text()).encode()
    bearer, basic = b"Bearer " + secret, b"Basic " + base64.b64encode(b":" + secret)

    def post(authorization, **body):
        headers = {"Authorization": authorization} if authorization else {}
        return http_get(f"{daemon.url}/api/mute", headers, json.dumps({"runs": "*", "seconds": 60} | body).encode())[0]

    assert [post(one) for one in (None, b"Bearer wrong", basic, bearer)] == [403, 403, 403, 200]
    assert (post(bearer, seconds=-1), daemon.get("/api/runs", {"Authorization": basic})[0]) == (400, 200)
    assert (daemon.state_dir / "secret").stat().st_mode & 0o077 == 0
