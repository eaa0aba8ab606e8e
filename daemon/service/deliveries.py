"""Reads a receiver's answer. Many refuse a message with HTTP 200, so the status alone proves no delivery."""

import re
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from time import time
from typing import Any

import msgspec

_LONGEST_WAIT_SECONDS = 3600.0
_ALWAYS_GIVE_A_CODE = ("feishu", "dingtalk", "wecom")
_BUSY_CODES = {
    *(408, 425, 429, *range(500, 600)),  # HTTP's, which some repeat in the body
    *(2200, 11232, 11233, 230020),  # Feishu's
    *(-1, 130101, 410100, 660026),  # DingTalk's
    *(45009, 45033),  # WeCom's
}
_FEISHU_BUSY = b"too many request"  # under the code 9499, which it also gives for a bad request
_KEYWORD_OR_SECRET = "check the bot's keyword, signing secret and allowed addresses"
_REMEDIES = dict.fromkeys((19021, 19022, 19024, 310000), _KEYWORD_OR_SECRET)
_TEAMS_ERROR = re.compile(rb"Microsoft Teams endpoint returned HTTP error (\d{3})")


@dataclass(frozen=True)
class Delivery:
    error: str | None = None  # never quotes an answer, which may repeat the URL
    may_retry: bool = False
    retry_after_seconds: float = 0.0
    is_confirmed: bool = True  # False if the receiver has only taken it, and may yet fail unseen


def is_busy(code: int) -> bool:
    """Whether an HTTP status or a service's error code asks us to try again later."""
    return code in _BUSY_CODES


def delivery_of(body_format: str, status: int, retry_after: str | None, body: bytes) -> Delivery:
    """Judge an answer by its status, its `Retry-After` header and the start of its body."""
    fields = _fields(body)
    code = _code(fields, body)
    error = f"error code {code}" if code and not _is_success(code) else None
    if error and code in _REMEDIES:
        error += f"; {_REMEDIES[code]}"
    if not _is_success(status):
        error = ", ".join(filter(None, (f"HTTP {status}", error)))
    elif error is None and fields.get("ok") is False:
        error = "the answer says `ok: false`"
    if error:
        may_retry = is_busy(status) or is_busy(code or 0) or _FEISHU_BUSY in body
        return Delivery(error, may_retry, _seconds_to_wait(retry_after, fields) if may_retry else 0.0)
    if body_format in _ALWAYS_GIVE_A_CODE and code is None:
        # DingTalk shows a web page to an address that sends too often.
        return Delivery("the answer has no code", may_retry=True) if body else Delivery(is_confirmed=False)
    return Delivery(is_confirmed=status != HTTPStatus.ACCEPTED)


def _is_success(status: int) -> bool:
    return 200 <= status < 300


def _fields(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body.decode("utf-8-sig", "replace"), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return {}


def _code(fields: dict[str, Any], body: bytes) -> int | None:
    """Return the number that an answer gives as its outcome. A word in its place may mean anything."""
    if in_teams := _TEAMS_ERROR.search(body):
        return int(in_teams[1])
    given = (str(fields.get(name)) for name in ("errcode", "code", "StatusCode"))
    return max((int(code) for code in given if re.fullmatch(r"-?[0-9]{1,10}", code)), key=abs, default=None)


def _seconds_to_wait(header: str | None, fields: dict[str, Any]) -> float:
    """Return the wait that is asked for: seconds or a date in the header, or Discord's seconds in the body."""
    seconds = 0.0
    with suppress(TypeError, ValueError, OverflowError):
        if header:
            seconds = float(header) if header[0].isdigit() else parsedate_to_datetime(header).timestamp() - time()
        else:
            seconds = float(fields.get("retry_after", 0))
    return min(seconds, _LONGEST_WAIT_SECONDS) if seconds > 0 else 0.0  # NaN is not above 0
