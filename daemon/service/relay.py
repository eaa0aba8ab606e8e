"""Sends a notification through Apprise, which knows e-mail, Telegram and many more. A worker loads it, not we."""

import asyncio
import subprocess
import sys
from contextlib import suppress
from functools import cache

import msgspec

from rollwatch.daemon.service.deliveries import Delivery, is_busy
from rollwatch.daemon.workers.relay import Outcome, Request
from rollwatch.exporters.chat import Notification, state_of
from rollwatch.exporters.chat_formats import inert, text_of, title_of

# The request goes on stdin, since every user can read a command line.
_WORKER = (sys.executable, "-P", "-m", "rollwatch.daemon.workers.relay_by_apprise")
_KINDS = {"critical": "failure", "warning": "warning", "resolved": "success"}


@cache
def check_url(url: str) -> None:
    """Raise ValueError unless Apprise can make a service of this URL. It sends nothing."""
    done = subprocess.run(_WORKER, input=msgspec.json.encode(Request(url)), capture_output=True)
    if error := _outcome(done.stdout).error:
        raise ValueError(error)


async def relay(url: str, note: Notification) -> Delivery:
    request = Request(url, inert(title_of(note), 200), text_of(note), _KINDS.get(state_of(note), "info"))
    try:
        worker = await asyncio.create_subprocess_exec(
            *_WORKER, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
        )
    except OSError as error:
        return Delivery(f"cannot start Apprise: {error.strerror}", may_retry=True)
    try:
        outcome = _outcome((await worker.communicate(msgspec.json.encode(request)))[0])
    finally:
        with suppress(ProcessLookupError):
            worker.kill()
    if outcome.error is None:
        return Delivery(is_confirmed=False)  # a mail can bounce, and not every service says what became of a message
    return Delivery(outcome.error, not outcome.is_final and (outcome.code is None or is_busy(outcome.code)))


def _outcome(output: bytes) -> Outcome:
    try:
        return msgspec.json.decode(output, type=Outcome)
    except msgspec.DecodeError:
        return Outcome("Apprise gave no answer")
