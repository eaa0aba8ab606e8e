import base64
import json
import math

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


def test_a_note_and_a_false_alarm_belong_to_one_incident(start_daemon, tmp_path):
    append(log := tmp_path / "train.log", trl(1, 60) + trl(61, 120, kl=20.0))
    daemon = start_daemon(log)
    daemon.read("train", 120)

    def after(*arguments):
        assert command(daemon, "ack", "train", *arguments).returncode == 0
        incidents = daemon.runs()["train"]["incidents"]
        return [(bool(one["acknowledged_at"]), one["note"], one["is_false_alarm"]) for one in incidents]

    after("--note", "beta is low")
    append(log, trl(121, 130, kl=20.0, loss=math.nan, grad_norm=math.nan)), daemon.read("train", 130)
    assert "1 is kl_blowup (warning); 2 is non_finite" in command(daemon, "ack", "train", "--false-alarm").stderr
    assert after("--incident", "1", "--false-alarm") == [(True, "beta is low", True), (False, None, False)]
    assert after("--note", "on it") == after() == [(True, "beta is low", True), (True, "on it", False)]
    assert after("--incident", "1", "--no-false-alarm", "--note", "") == [(True, None, False), (True, "on it", False)]
    assert after("--undo") == [(False, None, False), (False, "on it", False)]
    assert "no incident 3" in command(daemon, "ack", "train", "--incident", "3").stderr


def test_an_incident_that_has_got_worse_keeps_its_note_and_refuses_what_was_said_before(start_daemon, tmp_path):
    append(log := tmp_path / "train.log", trl(1, 60) + trl(61, 80, importance_ratio=5.0))
    daemon = start_daemon(log)
    (seen,) = daemon.read("train", 80)["incidents"]
    command(daemon, "ack", "train", "--note", "harmless", "--false-alarm")
    append(log, collapsed(81, 90)), daemon.read("train", 90)
    late = json.dumps({"run": "train", "incident": 1, "revision": seen["revision"], "false_alarm": True}).encode()
    bearer = {"Authorization": f"Bearer {(daemon.state_dir / 'secret').read_text()}"}
    status, text = http_get(f"{daemon.url}/api/ack", bearer, late)
    (worse,) = daemon.runs()["train"]["incidents"]
    assert (status, "got worse" in text) == (400, True)
    assert (worse["acknowledged_at"], worse["note"], worse["is_false_alarm"]) == (None, "harmless", False)


def test_lifting_a_mute_says_only_what_it_has_done(start_daemon, tmp_path):
    append(tmp_path / "sweep-1.log", COLLAPSE), append(tmp_path / "sweep-2.log", COLLAPSE)
    daemon = start_daemon(tmp_path)
    daemon.read("sweep-1", 33), daemon.read("sweep-2", 33)
    command(daemon, "mute", "sweep-*", "--for", "2h")
    assert "still muted" in command(daemon, "mute", "sweep-1", "--for", "0", "--rule", "crash").stdout
    assert command(daemon, "mute", "sweep-1", "--for", "0").stdout == "Lifted.\n"
    assert "No such mute" in command(daemon, "mute", "sweep-1", "--for", "0").stdout
    daemon.kill(), daemon.start()
    assert [name for name, run in daemon.runs().items() if run.get("mutes")] == ["sweep-2"]
    assert "sweep-*, but not sweep-1" in command(daemon, "status").stdout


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
