"""The real Apprise, against servers on loopback."""

import asyncio
import email
import email.policy
import socketserver
import threading
from pathlib import Path

import pytest
from apprise.plugins.dingtalk import NotifyDingTalk
from apprise.plugins.feishu import NotifyFeishu
from apprise.plugins.telegram import NotifyTelegram
from apprise.plugins.wecombot import NotifyWeComBot

from rollwatch.daemon.config.settings import Config, Webhook
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.service.relay import relay
from rollwatch.daemon.service.webhooks import receivers_of
from rollwatch.daemon.workers.relay import Outcome, Request
from rollwatch.daemon.workers.relay_by_apprise import send
from tests.daemon.service.notify.test_notifications import note
from tests.support.logs import TRACEBACK, append, trl
from tests.support.processes import eventually


class Mail(socketserver.StreamRequestHandler):
    """Just enough SMTP. It answers the recipient with the next of the server's `answers`."""

    def handle(self):
        self.server.on_call()
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                text = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.mails.append(email.message_from_bytes(text, policy=email.policy.default))
            is_refused = line.upper().startswith(b"RCPT") and self.server.answers
            self.wfile.write(self.server.answers.pop(0) + b"\r\n" if is_refused else b"250 fine\r\n")


@pytest.fixture
def smtp():
    with socketserver.TCPServer(("127.0.0.1", 0), Mail) as server:
        server.mails, server.answers, server.on_call = [], [], lambda: None
        server.url = f"mailto://127.0.0.1:{server.server_address[1]}?from=me@lab.example&to=s3cret@lab.example"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_mail_waits_in_our_outbox_and_its_url_shows_nowhere(start_daemon, tmp_path, smtp):
    daemon, workers = start_daemon(log := tmp_path / "train.log", env={"ROLLWATCH_WEBHOOK_URL": smtp.url}), []

    def note_the_worker():
        lists = Path(f"/proc/{daemon.process.pid}/task").glob("*/children")
        workers.extend(Path(f"/proc/{pid}/cmdline").read_text() for one in lists for pid in one.read_text().split())

    smtp.answers, smtp.on_call = [b"451 later"], note_the_worker
    append(log, trl(1, 9) + TRACEBACK.replace("solution", "<b>@all</b>"))
    eventually(lambda: daemon.metric("rollwatch_notifications_total", outcome="sent"))
    ((mail,), delays) = smtp.mails, daemon.events("notification_delayed")
    assert (mail["Subject"], mail.get_content_type(), len(delays)) == ("CRITICAL: crash in train", "text/plain", 1)
    assert mail.get_content().startswith("Action: look")
    assert not any(markup in mail.get_content() for markup in ("<b>", "@all"))
    assert "apprise" in workers[0]
    assert "s3cret" not in "".join(workers) + daemon.log_text()
    assert all(b"s3cret" not in path.read_bytes() for path in daemon.state_dir.iterdir())


def test_a_mail_that_is_refused_for_good_is_not_tried_again(smtp):
    smtp.answers = [b"550 no such user"]
    delivery = asyncio.run(relay(smtp.url, note()))
    assert (delivery.error, delivery.may_retry) == ("SMTP 550", False)


@pytest.mark.parametrize(("status", "may_retry"), [(403, False), (429, True)])
def test_only_a_passing_refusal_is_tried_again(receiver, status, may_retry):
    receiver.refusal = (status, {})
    delivery = asyncio.run(relay(receiver.url.replace("http", "json"), note()))
    assert (str(status) in delivery.error, delivery.may_retry) == (True, may_retry)


@pytest.mark.parametrize(
    ("plugin", "url", "field"),
    [
        (NotifyFeishu, "feishu://abc123", "code"),
        (NotifyDingTalk, "dingtalk://abc123", "errcode"),
        (NotifyWeComBot, "wecombot://abc123", "errcode"),
    ],
)
def test_apprise_does_not_take_a_refusal_for_a_delivery(plugin, url, field, receiver, monkeypatch):
    monkeypatch.setattr(plugin, "notify_url", receiver.url)
    receiver.answer = lambda *_: {field: 0 if receiver.requests else 40008}
    refused, taken = (send(Request(url, "title", "text")) for _ in range(2))
    assert (refused.code, taken) == (40008, Outcome())


def test_telegram_gets_text_and_its_complaint_does_not_give_the_token_away(receiver, monkeypatch):
    monkeypatch.setattr(NotifyTelegram, "notify_url", f"{receiver.url}/bot")
    receiver.refusal, receiver.answer = (400, {}), lambda *_: {"ok": False, "description": "No bot 123456:t0ken_x"}
    outcome = send(Request("tgram://123456:t0ken_x/987", "title", "a & b"))
    assert "a &amp; b" in receiver.requests[0][2]["text"].replace("&nbsp;", " ")
    assert ("No bot *:*_*" in outcome.error, outcome.code) == (True, 400)


@pytest.mark.parametrize("webhook", [Webhook("htps://s3cret.example/x"), Webhook("json://s3cret", format="slack")])
def test_a_url_that_cannot_work_is_refused_at_the_start_and_not_quoted(webhook):
    with pytest.raises(UserError, match="http://") as refusal:
        receivers_of(Config(webhooks=(webhook,)))
    assert "s3cret" not in str(refusal.value)
