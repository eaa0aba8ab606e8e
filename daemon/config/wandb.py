"""The `[wandb]` table: how the W&B service is asked."""

from typing import Annotated

from msgspec import Meta, Struct


class WandbSettings(Struct, frozen=True, forbid_unknown_fields=True):
    poll_seconds: Annotated[float, Meta(ge=0.1, le=3600)] = 30.0
    requests_per_minute: Annotated[int, Meta(ge=1, le=100_000)] = 60
    timeout_seconds: Annotated[int, Meta(ge=1, le=3600)] = 90  # long enough to sit out a minute's rate limit
