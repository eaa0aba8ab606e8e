import asyncio
import json
import os
import time
from typing import get_args

import pytest

from rollwatch.daemon.config.settings import Config, Webhook
from rollwatch.daemon.service.webhooks import receivers_of
from rollwatch.exporters.chat import Notification
from rollwatch.exporters.chat_formats import FORMATTERS
from rollwatch.processors.incidents.alerts import Ending
from tests.support.logs import FINISHED, TRACEBACK, append, collapsed, trl
from tests.support.processes import eventually, rollwatch

COLLAPSE = trl(1, 30) + collapsed(31, 40)
HOSTILE = "<!channel> <@U1> @everyone [x](http://evil) **b** ```" + "&<" * 4000


def note(**fields):
    usual = {"id": "1", "incident": "1", "status": "firing", "run": "r", "rule": "crash", "severity": "critical"}
    return Notification(**usual | {"message": "m", "host": "h"} | fields)


def test_one_failure_is_one_notification_and_its_recovery_another(start_daemon, tmp_path, receiver):
    daemon = start_daemon(log := tmp_path / "train.log", "--webhook", receiver.url)
    append(log, trl(1, 30))
    for step in range(31, 41):
        append(log, collapsed(step, step))
        daemon.read("train", step)
    append(log, trl(41, 60))
    eventually(lambda: len(receiver.received) >= 2)
    firing, resolved = receiver.received
    assert {"status": "firing", "run": "train", "rule": "eos_collapse", "severity": "critical"}.items() < firing.items()
    assert (resolved["status"], resolved["incident"], resolved["ending"]) == (
        "resolved",
        firing["incident"],
        "recovered",
    )
    assert resolved["id"] != firing["id"]


def test_a_notification_survives_an_outage_and_a_restart_and_its_url_stays_secret(start_daemon, tmp_path, receiver):
    receiver.refusal = (503, {})
    daemon = start_daemon(log := tmp_path / "train.log", env={"ROLLWATCH_WEBHOOK_URL": receiver.url})
    append(log, COLLAPSE)
    eventually(lambda: daemon.events("notification_delayed"))
    assert daemon.metric("rollwatch_outbox_depth") == 1
    shown = daemon.log_text() + "".join(daemon.get(path)[1] for path in ("/metrics", "/api/runs", "/dashboard.json"))
    daemon.kill()
    assert "s3cret" not in shown
    assert all(b"s3cret" not in path.read_bytes() for path in daemon.state_dir.iterdir())
    receiver.refusal = None
    daemon.start()
    eventually(lambda: receiver.received and daemon.metric("rollwatch_outbox_depth") == 0)
    assert len({body["id"] for _, _, body in receiver.requests}) == len(receiver.received) == 1


def test_a_final_refusal_is_dropped_and_counted(start_daemon, tmp_path, receiver):
    receiver.refusal = (404, {})
    daemon = start_daemon(log := tmp_path / "train.log", "--webhook", receiver.url)
    append(log, COLLAPSE)
    eventually(lambda: daemon.metric("rollwatch_notifications_total", outcome="dropped"))
    assert (len(receiver.requests), daemon.metric("rollwatch_outbox_depth")) == (1, 0)


def test_retry_after_is_read_and_a_redirect_is_not_followed(receiver):
    (sender,) = receivers_of(Config(webhooks=(Webhook(receiver.url),)))
    receiver.refusal = (429, {"Retry-After": "37"})
    delivery = asyncio.run(sender.send(note()))
    assert (delivery.may_retry, delivery.retry_after_seconds) == (True, 37)
    receiver.refusal = (307, {"Location": receiver.url})
    assert (asyncio.run(sender.send(note())).may_retry, len(receiver.requests)) == (False, 2)


def test_of_the_logs_found_at_start_only_a_live_failure_notifies(start_daemon, tmp_path, receiver):
    logs = {
        "finished": COLLAPSE + FINISHED,
        "crashed": trl(1, 9) + TRACEBACK,
        "old": COLLAPSE,
        "recovered": COLLAPSE + trl(41, 60),
        "alive": COLLAPSE,
    }
    for name, text in logs.items():
        append(tmp_path / f"{name}.log", text)
        os.utime(tmp_path / f"{name}.log", (time.time() - (7200 if name == "old" else 30),) * 2)
    daemon = start_daemon(tmp_path, "--webhook", receiver.url)
    eventually(
        lambda: (
            daemon.metric("rollwatch_train_records_total") == 189
            and daemon.metric("rollwatch_alert_firing", rule="crash")
        )
    )
    eventually(lambda: receiver.received and daemon.metric("rollwatch_outbox_depth") == 0)
    assert [(one["run"], one["status"]) for one in receiver.received] == [("alive", "firing")]


def test_a_run_that_began_and_crashed_while_we_were_down_notifies(start_daemon, tmp_path, receiver):
    daemon = start_daemon(tmp_path, "--webhook", receiver.url)
    daemon.stop()
    append(tmp_path / "train.log", trl(1, 9) + TRACEBACK)
    daemon.start()
    assert eventually(lambda: receiver.received)[0]["rule"] == "crash"


def test_a_webhook_takes_only_its_runs_and_its_severity():
    (sender,) = receivers_of(
        Config(webhooks=(Webhook("https://hooks.slack.com/x", severity="critical", runs="team-*"),))
    )
    assert sender.format == "slack"
    assert [
        sender.wants(one) for one in (note(run="team-a"), note(run="other"), note(run="team-a", severity="warning"))
    ] == [True, False, False]


def test_slack_text_is_plain_escaped_and_within_its_limits():
    body = FORMATTERS["slack"](note(run=HOSTILE, message=HOSTILE, sample=HOSTILE))
    assert "<" not in json.dumps(body)
    texts = [block["text"] for block in body["blocks"] if "text" in block]
    assert {text["type"] for text in texts} == {"plain_text"}
    assert [len(text["text"]) for text in texts] == [150, 3000, 1000]
    assert body["mrkdwn"] is False


def test_discord_text_is_escaped_and_within_its_limits():
    body = FORMATTERS["discord"](note(run=HOSTILE, message=HOSTILE, sample=HOSTILE, source=HOSTILE))
    (embed,) = body["embeds"]
    texts = [embed["title"], embed["description"], embed["fields"][0]["value"]]
    assert body["allowed_mentions"] == {"parse": []}
    assert not any(markup in text for text in texts for markup in ("@everyone", "<@", "](", "**", "```"))
    assert sum(map(len, [*texts, embed["footer"]["text"]])) < 6000


@pytest.mark.parametrize(("refusal", "status"), [(None, 0), ((403, {}), 1)])
def test_the_test_command_says_whether_each_webhook_works(tmp_path, receiver, refusal, status):
    receiver.refusal = refusal
    (tmp_path / "url").write_text(receiver.url + "\n")
    (config := tmp_path / "rollwatch.toml").write_text(f"[[webhook]]\nurl_file = '{tmp_path}/url'\nformat = 'discord'")
    done = rollwatch("notify-test", "--config", config)
    assert (done.returncode, "s3cret" in done.stdout + done.stderr) == (status, False)
    assert receiver.requests[0][0].endswith("?wait=true")


def test_a_run_has_not_recovered_while_it_has_another_fault(start_daemon, tmp_path, receiver):
    (config := tmp_path / "rollwatch.toml").write_text("[[job]]\nname = 'j'\ncommand = ['test', '-e', 'mended']")
    daemon = start_daemon(log := tmp_path / "train.log", "--config", config, "--webhook", receiver.url, cwd=tmp_path)
    append(log, COLLAPSE), receiver.firing(1)
    for _ in range(2):
        rollwatch("trigger", "j", "--run", "train", "--wait", "--state-dir", daemon.state_dir)
        (tmp_path / "mended").touch()
    eventually(lambda: receiver.received[-1]["status"] == "resolved")
    assert receiver.received[-1]["message"].startswith("This has cleared, but the run has another fault")


@pytest.mark.parametrize("ending", get_args(Ending))
def test_only_a_recovery_reads_as_good_news(ending):
    closed, recovered = (note(status="resolved", ending=one) for one in (ending, "recovered"))
    embed, good_news = (FORMATTERS["discord"](one)["embeds"][0] for one in (closed, recovered))
    signs = FORMATTERS["slack"](closed)["text"].startswith("RESOLVED"), embed["color"] == good_news["color"]
    assert signs == (ending == "recovered",) * 2
