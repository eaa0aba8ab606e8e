import json
import re

import pytest
from msgspec.structs import replace

from rollwatch.exporters.chat import Notification, digest_of
from rollwatch.exporters.chat_formats import FORMATTERS, inert

CHATS = sorted(FORMATTERS.keys() - {"json"})
LINK = "http://login1:9466/#run=a_b"
NOTE = Notification(
    id="1", incident="1", status="firing", run="r", rule="crash", severity="critical", message="m", host="h",
    link=LINK, action="restart",
)  # fmt: skip
MARKUP = ['<at user_id="all">', "<@all>", "<!here>", "@channel", "[x](y)", "http://y", "**b**", "_i_", "`c`", "~~s~~", "||s||", "&lt;", "\n# h"]  # fmt: skip


def written(name, note):
    return json.dumps(FORMATTERS[name](note), ensure_ascii=False)


@pytest.mark.parametrize("name", CHATS)
@pytest.mark.parametrize("text", ["m", "奖励" * 5000, "@" * 5000], ids=["short", "chinese", "mentions"])
def test_the_action_the_link_and_our_name_outlast_any_text(name, text):
    body = written(name, replace(NOTE, run=text, message=text, sample=text, source=text))
    assert all(part in body.replace("\\", "") for part in ("Action: restart", LINK, "rollwatch on h"))
    assert len(body.encode()) < {"slack": 40_000, "discord": 28_000}.get(name, 20_000)


@pytest.mark.parametrize("length", [*range(1650, 1660), 9000])
def test_wecom_gets_at_most_2048_bytes(length):
    note = replace(NOTE, message="奖" * 50 + "x" * length, sample="😀" * 200, link=LINK + "%E5" * 900)
    content = FORMATTERS["wecom"](note)["text"]["content"]
    assert len(content.encode()) <= 2048
    assert content.endswith("\nhttp://login1:9466/")


@pytest.mark.parametrize("name", ["feishu", "dingtalk", "wecom", "teams", "slack"])
def test_text_from_a_log_is_no_markup(name):
    text = " ".join(MARKUP)
    body = FORMATTERS[name](replace(NOTE, run=text, message=text, sample=text, source=text))
    shown = json.dumps(body["text"] if name == "slack" else body)
    assert [markup for markup in MARKUP if json.dumps(markup)[1:-1] in shown] == []


def test_a_path_can_still_be_copied():
    sentence = "Last checkpoint before this: /runs/qwen2.5_lr=1e-6/global_step_40 (reward_zero)."
    assert inert(sentence, 200) == sentence


@pytest.mark.parametrize(
    ("host", "is_in_title"), [("login1:9466", False), ("[::1]", False), ("10.0.0.7:9466", True), ("a.example", True)]
)
def test_discord_gets_a_link_without_a_dot_in_the_text(host, is_in_title):
    (embed,) = FORMATTERS["discord"](replace(NOTE, link=(link := f"http://{host}/#run=a.b")))["embeds"]
    assert (embed.get("url") == link, link in embed["description"]) == (is_in_title, not is_in_title)


def test_a_digest_gives_each_action_and_the_strongest_first():
    notes = [replace(NOTE, run=f"r{n}", action=action) for n, action in enumerate(["look"] * 20 + ["restart", "stop"])]
    assert re.findall(r"action: (\w+)", written("wecom", digest_of(notes)), re.I)[:3] == ["stop", "restart", "look"]
