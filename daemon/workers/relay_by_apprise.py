"""Sends one message with Apprise. The request comes on stdin, and the outcome goes to stdout."""

import logging
import re
import signal
import sys
from contextlib import redirect_stdout
from urllib.parse import unquote

import apprise
import msgspec

from rollwatch.daemon.workers.relay import Outcome, Request

_LONGEST_SECONDS = 60
_WORD = re.compile(r"[^\W_]+")
# Apprise gives the reason for a failure only in its log.
_CODE = re.compile(r"\b(?:error|code)=(-?\d{1,10})\b")
_SMTP_REFUSAL = re.compile(r"\((5\d\d), b?['\"]")


def send(request: Request) -> Outcome:
    asset = apprise.AppriseAsset(app_id="rollwatch", app_desc="rollwatch", image_url_mask="", image_url_logo="")
    service = apprise.Apprise.instantiate(request.url, asset)
    if service is None:
        return Outcome("Apprise cannot use this URL", is_final=True)
    if request.text is None:
        return Outcome()
    if service.overflow_mode == apprise.OverflowMode.UPSTREAM:
        service.overflow_mode = apprise.OverflowMode.TRUNCATE  # or the service may refuse a long message whole
    logging.getLogger("apprise").setLevel(logging.DEBUG)  # for the answer of a mail server
    result = apprise.Apprise(service, asset).notify(
        request.text, request.title, request.kind, apprise.NotifyFormat.TEXT, log_level=logging.DEBUG
    )
    if result:
        return Outcome()
    logs = list(result.logs())
    exceptions = (one.message for one in logs if "Exception" in one.message.partition(":")[0])
    if refusal := next(filter(None, map(_SMTP_REFUSAL.search, exceptions)), None):
        return Outcome(f"SMTP {refusal[1]}", is_final=True)
    warning = next((one.message for one in logs if one.level in ("WARNING", "ERROR")), "Apprise gave no reason")
    code = _CODE.search(warning)
    return Outcome(_without_words_of(request.url, warning)[:200], int(code[1]) if code else None)


def _without_words_of(url: str, text: str) -> str:
    """Mask a URL's words in a text. Any part of it may be its secret, and a service may repeat it."""
    secret = url.partition("://")[2].casefold()
    words = {*_WORD.findall(secret), *_WORD.findall(unquote(secret))}
    masked = _WORD.sub(lambda word: "*" if word[0].casefold() in words else word[0], text)
    return "".join(one if one.isprintable() else " " for one in masked)


if __name__ == "__main__":
    signal.alarm(_LONGEST_SECONDS)  # which also ends a worker whose daemon has died
    with redirect_stdout(sys.stderr):
        outcome = send(msgspec.json.decode(sys.stdin.buffer.read(), type=Request))
    sys.stdout.buffer.write(msgspec.json.encode(outcome))
