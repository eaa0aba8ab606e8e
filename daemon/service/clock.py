"""Notices when the wall clock jumps, as after a correction or a suspend, so that the jump is not taken for silence."""

import time

from rollwatch.processors.life import Life

_JUMP_SECONDS = 5.0


class Clock:
    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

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
