"""Notifications waiting to be delivered: at least once, in order per receiver, through outages and restarts."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from itertools import islice

from rollwatch.daemon.logs import log
from rollwatch.daemon.service.webhooks import Receiver
from rollwatch.daemon.store.schema import StoredLetter
from rollwatch.daemon.store.store import Store
from rollwatch.exporters.chat import Notification, digest_of

MAX_WAITING = 10_000
MAX_AGE_SECONDS = 3 * 86400
_BACKOFF_SECONDS = (1.0, 60.0)
_DIGEST_LETTERS = 6


class Outbox:
    def __init__(self, store: Store, spawn: Callable[[Coroutine[None, None, None]], None]) -> None:
        self.outcomes = Counter(dict.fromkeys(("sent", "retried", "dropped"), 0))
        self.letters = dict(sorted(store.load("notification", StoredLetter).items(), key=lambda item: item[1].order))
        self._store, self._spawn = store, spawn
        self._receivers: list[Receiver] = []
        self._sending: set[str] = set()
        self._order = max((letter.order for letter in self.letters.values()), default=0)

    def configure(self, receivers: list[Receiver]) -> None:
        self._receivers = receivers
        keys = {receiver.key for receiver in receivers}
        for key, letter in list(self.letters.items()):
            if letter.receiver not in keys:
                self._drop(key, "its webhook is no longer configured")
        for receiver in receivers:
            self._wake(receiver)

    def post(self, note: Notification, now: float) -> None:
        for receiver in self._receivers:
            if receiver.wants(note):
                self._order += 1
                key = f"{receiver.key} {note.id}"
                self.letters[key] = StoredLetter(receiver.key, note, now, self._order)
                self._store.put("notification", key, self.letters[key])
                self._wake(receiver)
        while len(self.letters) > MAX_WAITING:
            self._drop(next(iter(self.letters)), "the outbox is full")

    def _wake(self, receiver: Receiver) -> None:
        if receiver.key not in self._sending:
            self._sending.add(receiver.key)
            self._spawn(self._send_all(receiver))

    async def _send_all(self, receiver: Receiver) -> None:
        try:
            await self._send_while_any_wait(receiver)
        finally:
            self._sending.discard(receiver.key)

    async def _send_while_any_wait(self, receiver: Receiver) -> None:
        pause, longest = _BACKOFF_SECONDS
        while keys := self._next_for(receiver):
            letters = [self.letters[key] for key in keys]
            receiver = next(one for one in self._receivers if one.key == receiver.key)  # a reload may change its URL
            # Saved first, so that a restart sends it under the same id. If the disk is full it goes all the same.
            await self._store.commit()
            delivery = await receiver.send(
                letters[0].note if len(keys) == 1 else digest_of([one.note for one in letters])
            )
            if delivery.error is None:
                for key in keys:
                    self._remove(key, "sent")
                await self._store.commit()
                pause = _BACKOFF_SECONDS[0]
                await asyncio.sleep(receiver.pause_seconds)
            elif delivery.may_retry and time.time() - letters[-1].queued_at < MAX_AGE_SECONDS:
                self.outcomes["retried"] += 1
                if pause == _BACKOFF_SECONDS[0]:
                    log.warning("notification_delayed", receiver=receiver.name, error=delivery.error)
                await asyncio.sleep(max(pause, delivery.retry_after_seconds))
                pause = min(2 * pause, longest)
            else:
                for key in keys:
                    self._drop(key, f"{receiver.name} refused it: {delivery.error}")

    def _next_for(self, receiver: Receiver) -> list[str]:
        """One letter, or for a chat channel that would be flooded, all that wait."""
        waiting = (key for key, letter in self.letters.items() if letter.receiver == receiver.key)
        keys = list(islice(waiting, 1 if receiver.format == "json" else None))
        return keys if len(keys) >= _DIGEST_LETTERS else keys[:1]

    def _drop(self, key: str, reason: str) -> None:
        if letter := self.letters.get(key):
            log.error("notification_dropped", run=letter.note.run, rule=letter.note.rule, reason=reason)
            self._remove(key, "dropped")

    def _remove(self, key: str, outcome: str) -> None:
        self.letters.pop(key, None)
        self._store.put("notification", key, None)
        self.outcomes[outcome] += 1
