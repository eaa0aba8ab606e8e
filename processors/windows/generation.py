"""What the model writes: how long its answers are, how they end, and whether they degenerate."""

import re
import zlib

from msgspec import Struct

from rollwatch.processors.windows.signals import SignalSet

_LOOP_CHARS = 40
_ENDS_IN_LOOP = re.compile(r"(.{1,12}?)\1+", re.DOTALL)


class GenerationWindow(Struct, frozen=True):
    length_tokens: float | None
    eos_ratio: float | None
    truncated_ratio: float | None
    one_token_ratio: float | None
    bracket_then_eos_ratio: float | None
    repetition_ratio: float | None


def generation_window(signals: SignalSet, last: int) -> GenerationWindow:
    probed_eos = signals.mean("probe_eos", last)
    loop_shares = [signals.mean(name, last) for name in ("repetition", "repeat_loop")]
    return GenerationWindow(
        length_tokens=signals.mean("length", last),
        eos_ratio=signals.mean("eos", last) if probed_eos is None else probed_eos,
        truncated_ratio=signals.mean("truncated", last),
        one_token_ratio=signals.mean("one_token", last),
        bracket_then_eos_ratio=signals.mean("bracket_then_eos", last),
        repetition_ratio=max((share for share in loop_shares if share is not None), default=None),
    )


def loops(text: str) -> bool:
    """Whether a completion ends in a short cycle, or its end says the same thing over and over."""
    ending = text[-_LOOP_CHARS:][::-1]
    cycle = _ENDS_IN_LOOP.match(ending)
    if cycle and cycle.end() >= 0.75 * _LOOP_CHARS:
        return True
    if len(text) < 400:
        return False
    tail = text[-2000:].encode(errors="replace")
    return len(zlib.compress(tail, 1)) < 0.15 * len(tail)
