"""A notification in each chat service's format, within its limits. Text from a log can neither mention nor mark up."""

import re
from collections.abc import Callable
from typing import Any

from rollwatch.exporters.chat import Notification, state_of
from rollwatch.processors.incidents.actions import action_sentence
from rollwatch.processors.wording import cut

_COLOURS = {"critical": 0xD92D20, "warning": 0xF79009, "resolved": 0x12B76A, "finished": 0x2E90FA}
_GREY = 0x667085
_CARD_COLOURS = {"critical": "attention", "warning": "warning", "resolved": "good", "finished": "accent"}
_LONGEST_LINK = 500
_TEXT_BYTES = 4000  # Telegram takes 4,096 characters
_WECOM_BYTES = 2048
_DISCORD_MARKUP = re.compile(r"[\\*_~`|>#\[\]()<:@-]")
# Discord refuses a whole message whose title links to any other kind of host, such as `login1`.
_HAS_DOTTED_HOST = re.compile(r"https?://[a-z0-9-]+(?:\.[a-z0-9-]+)+(?::\d+)?/", re.IGNORECASE)
_LOOK_ALIKES = str.maketrans({"<": "\u2039", ">": "\u203a", "*": "\u2217", "`": "\u02cb"})
_OPENS_EMPHASIS = re.compile(r"(?<![^\W_])_(?=.*_(?![^\W_]))")  # not the underscores inside a word or a path
# Inside a mention, a link, an address, an entity, a strike or a spoiler, and before a heading.
_INSIDE_MARKUP = re.compile(
    r"(?<=@)|(?<=\])(?=[(:])|(?<=:)(?=//)|(?<=&)(?=#?\w+;)|(?<=~)(?=~)|(?<=\|)(?=\|)|^(?=#)", re.M
)


def title_of(note: Notification) -> str:
    about = note.run if note.rule == "finished" else f"{note.rule} in {note.run}"
    return f"{state_of(note).upper()}: {' '.join(about.split())}"


def inert(text: str, most_bytes: int) -> str:
    """Return a text that reads the same and means nothing to a service, for those that have no escapes."""
    text = _OPENS_EMPHASIS.sub("\u02cd", text[:most_bytes].translate(_LOOK_ALIKES))
    encoded = _INSIDE_MARKUP.sub("\u200b", text).encode(errors="replace")
    if len(encoded) < most_bytes:
        return encoded.decode()
    return encoded[: most_bytes - len("…".encode())].decode(errors="ignore") + "…"


def text_of(note: Notification, most_bytes: int = _TEXT_BYTES) -> str:
    """Return all but the title as plain text. The message is what gets cut, so the action and the link always fit."""
    last = [*([] if note.sample is None else [inert(_sample(note), 300)]), inert(_origin(note), 200), _link(note)]
    ending = "".join(f"\n{line}" for line in last if line)
    return inert(_message(note), most_bytes - len(ending.encode())) + ending


def _titled_text(note: Notification, most_bytes: int = _TEXT_BYTES) -> str:
    title = inert(title_of(note), 200) + "\n"
    return title + text_of(note, most_bytes - len(title.encode()))


def _message(note: Notification) -> str:
    return f"{action_sentence(note.action)}\n{note.message}" if note.action else note.message


def _sample(note: Notification) -> str:
    return f"Sample completion: {' '.join((note.sample or '').split()) or '(empty)'}"


def _origin(note: Notification) -> str:
    """Say who sends it. Our name is in every message, so it can be the keyword that a bot demands."""
    return " ".join(f"rollwatch on {note.host} {note.source or ''}".split())


def _link(note: Notification) -> str | None:
    """Return the link to the run or, if that is too long, to the page. A name in it is percent-encoded."""
    links = (note.link, note.link.partition("#")[0]) if note.link else ()
    return next((link for link in links if len(link.encode()) <= _LONGEST_LINK), None)


def _slack(note: Notification) -> dict[str, Any]:
    def plain(text: str, most: int) -> dict[str, Any]:
        escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        return {"type": "plain_text", "text": cut(escaped, most), "emoji": False}

    blocks: list[dict[str, Any]] = [
        {"type": "header", "text": plain(title_of(note), 150)},
        {"type": "section", "text": plain(_message(note), 3000)},
    ]
    if note.sample is not None:
        blocks.append({"type": "section", "text": plain(_sample(note), 1000)})
    if link := _link(note):
        blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": f"<{link}|Open in rollwatch>"}})
    blocks.append({"type": "context", "elements": [plain(_origin(note), 500)]})
    # Mattermost takes this format too, but shows only `text`, and as Markdown.
    text = _titled_text(note)
    return {"text": text, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False, "blocks": blocks}


def _discord(note: Notification) -> dict[str, Any]:
    def plain(text: str, most: int) -> str:
        return cut(_DISCORD_MARKUP.sub(r"\\\g<0>", text).replace("@", "@\u200b"), most)

    embed: dict[str, Any] = {
        "title": plain(title_of(note), 256),
        "description": plain(_message(note), 3500),
        "color": _COLOURS.get(state_of(note), _GREY),
        "footer": {"text": cut(_origin(note), 500)},
    }
    if (link := _link(note)) and _HAS_DOTTED_HOST.match(link):
        embed["url"] = link
    elif link:
        embed["description"] += f"\n{link}"
    if note.sample is not None:
        embed["fields"] = [{"name": "Sample completion", "value": plain(note.sample.strip() or "(empty)", 1024)}]
    return {"embeds": [embed], "allowed_mentions": {"parse": []}}


def _teams(note: Notification) -> dict[str, Any]:
    def paragraph(text: str, **style: object) -> dict[str, Any]:
        # Unlike a TextBlock, a TextRun is not read as Markdown.
        return {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text, **style}]}

    title = paragraph(inert(title_of(note), 200), weight="bolder", color=_CARD_COLOURS.get(state_of(note), "default"))
    link = _link(note)
    card = {
        "type": "AdaptiveCard",
        "version": "1.4",  # Workflows fail on a later one
        "body": [title, *(paragraph(line) for line in text_of(note).split("\n") if line and line != link)],
        "actions": [{"type": "Action.OpenUrl", "title": "Open in rollwatch", "url": link}] if link else [],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}


FORMATTERS: dict[str, Callable[[Notification], Any]] = {
    "json": lambda note: note,
    "slack": _slack,
    "discord": _discord,
    "teams": _teams,
    "feishu": lambda note: {"msg_type": "text", "content": {"text": _titled_text(note)}},
    "dingtalk": lambda note: {"msgtype": "text", "text": {"content": _titled_text(note)}},
    "wecom": lambda note: {"msgtype": "text", "text": {"content": _titled_text(note, _WECOM_BYTES)}},
}
