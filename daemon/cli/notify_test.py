"""`rollwatch notify-test`: shows that each webhook works, before a run needs it to."""

import argparse
import asyncio
import secrets
import socket
from pathlib import Path

from msgspec.structs import replace

from rollwatch.daemon.config.settings import WEBHOOK_VARIABLE, Webhook, load_config
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.service.deliveries import Delivery
from rollwatch.daemon.service.webhooks import receivers_of
from rollwatch.exporters.chat import Notification
from rollwatch.exporters.views import link_to


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="test this config's webhooks")
    parser.add_argument("--webhook", action="append", default=[], metavar="URL", help="test this URL")


def main(args: argparse.Namespace) -> int:
    config = load_config(args.config)
    receivers = receivers_of(replace(config, webhooks=(*config.webhooks, *(Webhook(url) for url in args.webhook))))
    if not receivers:
        raise UserError(f"no webhook to test: give --webhook, a --config with a [[webhook]], or {WEBHOOK_VARIABLE}")
    test_id = f"test-{secrets.token_hex(6)}"
    note = Notification(
        id=test_id,
        incident=test_id,
        status="firing",
        run="test",
        rule="test",
        severity="warning",
        message="This is a test from rollwatch. Nothing is wrong.",
        host=socket.gethostname(),
        # A service may refuse any part of an alert, so the test has them all.
        source="/test/train.log",
        rules=["test"],
        step=20,
        onset_step=10,
        checkpoint="/test/checkpoint-5",
        sample="<answer>42</answer>",
        link=link_to(config.http.public_url, "test"),
        action="look",
    )
    status = Exit.DONE
    for receiver in receivers:
        delivery = asyncio.run(receiver.send(note))
        print(f"{receiver.name} ({receiver.format}): {_outcome(delivery)}")
        status = Exit.CHECK_FAILED if delivery.error else status
    return status


def _outcome(delivery: Delivery) -> str:
    if delivery.error:
        return f"failed, {delivery.error}"
    return "delivered" if delivery.is_confirmed else "accepted; the service tells no more, so check that it arrived"
