import asyncio
from contextlib import closing

import pytest

from rollwatch.daemon.config.settings import Config, Webhook
from rollwatch.daemon.service.outbox import Outbox
from rollwatch.daemon.service.webhooks import receivers_of
from rollwatch.daemon.store.database import Database
from rollwatch.daemon.store.store import Store
from rollwatch.exporters.chat import Notification

NOTE = Notification(
    id="1", incident="1", status="firing", run="r", rule="crash", severity="critical", message="m", host="h"
)


@pytest.mark.parametrize(
    ("refusal", "waits"),
    [((503, {}), [1, 2, 4, 8, 16, 32, 60, 60]), ((429, {"Retry-After": "37"}), [37, 37, 37, 37, 37, 37, 60, 60])],
)
def test_a_retry_waits_twice_as_long_each_time_or_as_the_receiver_asks(tmp_path, receiver, monkeypatch, refusal, waits):
    waited, sleep, receiver.refusal = [], asyncio.sleep, refusal

    async def note_the_wait(seconds):
        waited.extend([seconds] if seconds else [])
        if len(receiver.requests) == len(waits):
            receiver.refusal = None
        await sleep(0)

    async def deliver():
        with closing(Store(Database(tmp_path))) as store:
            async with asyncio.TaskGroup() as tasks:
                outbox = Outbox(store, tasks.create_task)
                outbox.configure(receivers_of(Config(webhooks=(Webhook(receiver.url),))))
                outbox.post(NOTE, now=4e9)

    monkeypatch.setattr(asyncio, "sleep", note_the_wait)
    asyncio.run(deliver())
    assert (waited, len(receiver.received)) == (waits, 1)
