"""Puts TriMode's `[OPSD-*]` diagnostics in their place in the run."""

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.daemon.formats.transcript import Transcript
from rollwatch.daemon.formats.trimode.lines import UNKNOWN_STEP, Diagnostic, read
from rollwatch.processors.events import Probe, RankRouting, Skipped, Started

_OF_NO_STEP = (RankRouting, Skipped)


class TriMode(Struct):
    step: int = 0
    wants_sample: bool = True

    def add(self, event: Diagnostic | bytes | None, transcript: Transcript) -> None:
        """Take what `parse` made of a line."""
        if isinstance(event, bytes):
            event = read(event) if self.wants_sample else None
        if event is None:
            return
        if isinstance(event, _OF_NO_STEP):
            transcript.events.append(event)
            return
        transcript.note_format("trimode")
        if isinstance(event, Started):
            transcript.start()
            return
        if event.step == UNKNOWN_STEP:
            event = replace(event, step=self.step)
        self.step = event.step
        if isinstance(event, Probe):
            if event.training:
                transcript.steps.hint = self.step + 1
            # A completion from every step would double the cost of a probe, so a healthy run gives one now and then.
            is_odd = event.one_token_count or event.paren_then_eos_count or event.repeat_loop_count
            self.wants_sample = bool(is_odd or (event.eos_terminated_rate or 0) < 0.7 or self.step % 10 == 5)
        transcript.events.append(event)
