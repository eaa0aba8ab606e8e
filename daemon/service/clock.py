"""Notices when the wall clock jumps or the daemon is paused, so that neither is taken for something that a run did."""

import time

from rollwatch.processors.lifecycle import Life

_JUMP_SECONDS = 5.0
_PAUSE_SECONDS = 2.5  # between ticks, which come every second
_CATCH_UP_SECONDS = 1.0


class Clock:
    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()
        self._ticked_at = self._attentive_from = time.time()

    def tick(self, now: float) -> None:
        if now - self._ticked_at > _PAUSE_SECONDS:
            self._attentive_from = now + _CATCH_UP_SECONDS
        self._ticked_at, self._attentive_from = now, min(self._attentive_from, now + _CATCH_UP_SECONDS)

    def is_attentive(self) -> bool:
        """Whether what is read now was written just now."""
        return self._attentive_from <= time.time() <= self._ticked_at + _PAUSE_SECONDS

    def jump(self) -> float:
        """How far it has jumped since this was last asked."""
        before, self._offset = self._offset, time.time() - time.monotonic()
        return self._offset - before if abs(self._offset - before) > _JUMP_SECONDS else 0.0


def shift_life(life: Life, seconds: float, now: float) -> None:
    """Move the times that silence is measured from. Those taken since the jump are right as they are."""

    def shifted(time: float | None) -> float | None:
        return time if time is None or abs(now - time) < _JUMP_SECONDS else min(time + seconds, now)

    life.now, life.first_arrival, life.last_arrival = now, shifted(life.first_arrival), shifted(life.last_arrival)
    life.last_progress, life.last_record_at = shifted(life.last_progress), shifted(life.last_record_at)
    if life.suspect is not None:
        life.suspect.time = shifted(life.suspect.time) or now
