"""Stand-ins for the chat services, which refuse what the real ones do."""

import base64
import hmac
import time
from urllib.parse import parse_qsl, urlsplit

import pytest

from rollwatch.daemon.cli import main
from tests.support.logs import TRACEBACK, append, trl
from tests.support.processes import eventually

SECRET = "SEC-signing-0123456789"


def signature(key, text):
    return base64.b64encode(hmac.new(key.encode(), text.encode(), "sha256").digest()).decode()


def feishu(_, body):
    if body.get("msg_type") != "text":
        return {"code": 19002}
    is_fresh = abs(int(body.get("timestamp", 0)) - time.time()) < 3600
    return {"code": 0 if is_fresh and body["sign"] == signature(f"{body['timestamp']}\n{SECRET}", "") else 19021}


def dingtalk(path, body):
    query = dict(parse_qsl(urlsplit(path).query))
    is_fresh = abs(int(query.get("timestamp", 0)) / 1000 - time.time()) < 3600
    is_signed = is_fresh and query["sign"] == signature(SECRET, f"{query['timestamp']}\n{SECRET}")
    return {"errcode": 0 if is_signed and query["access_token"] and "rollwatch" in body["text"]["content"] else 310000}


@pytest.fixture
def notify_test(tmp_path, receiver, capsys):
    def run(keys):
        (config := tmp_path / "rollwatch.toml").write_text(
            f"http.public_url = 'http://login1:9466'\n[[webhook]]\nurl = '{receiver.url}?access_token=t'\n{keys}"
        )
        return main(["notify-test", "--config", str(config)]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("bot", [feishu, dingtalk])
def test_a_bot_takes_only_a_signed_message_and_a_refusal_says_what_to_check(bot, receiver, notify_test, tmp_path):
    receiver.answer = bot
    status, said = notify_test(f"format = '{bot.__name__}'")
    assert (status, "failed" in said, "signing secret" in said) == (1, True, True)
    (tmp_path / "secret").write_text(SECRET + "\n")
    signed = notify_test(f"format = '{bot.__name__}'\nsecret_file = '{tmp_path}/secret'")
    assert signed == (0, f"webhook 1 ({bot.__name__}): delivered\n")


def test_teams_only_accepts_and_the_test_has_the_link_of_a_real_alert(receiver, notify_test):
    receiver.refusal = (202, {})
    status, said = notify_test("format = 'teams'")
    assert (status, "accepted" in said, "delivered" in said) == (0, True, False)
    card = receiver.requests[0][2]["attachments"][0]["content"]
    assert (card["type"], card["actions"][0]["url"]) == ("AdaptiveCard", "http://login1:9466/#run=test")


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("format = 'wecom'\nsecret_env = 'BOT'", "take a signing secret"),
        ("format = 'feishu'\nsecret_env = 'NOT_SET_ANYWHERE'", "empty or not set"),
        ("secret_env = 'A'\nsecret_file = 'b'", "only one of"),
    ],
)
def test_a_secret_that_cannot_be_used_is_refused(keys, complaint, notify_test, receiver, monkeypatch):
    monkeypatch.setenv("BOT", SECRET)
    status, said = notify_test(keys)
    assert (status, complaint in said, receiver.requests) == (2, True, [])


def test_an_alert_outlasts_a_rate_limit_and_its_secret_is_masked(start_daemon, tmp_path, receiver):
    receiver.answer = lambda path, body: feishu(path, body) if receiver.requests else {"code": 11232}
    (config := tmp_path / "rollwatch.toml").write_text(
        f"[[webhook]]\nurl = '{receiver.url}'\nformat = 'feishu'\nsecret_env = 'BOT'"
    )
    daemon = start_daemon(log := tmp_path / "train.log", "--config", config, env={"BOT": SECRET})
    append(log, trl(1, 9) + TRACEBACK.replace("solution", SECRET))
    eventually(lambda: daemon.metric("rollwatch_notifications_total", outcome="sent"))
    _, (_, _, body) = receiver.requests
    assert body["content"]["text"].startswith("CRITICAL: crash in train\nAction: look")
    assert SECRET not in str(body) + daemon.log_text()
