"""TriMode's `[OPSD-*]` diagnostics."""

import msgspec
from msgspec import Struct

from rollwatch.daemon.formats.transcript import UNPARSABLE, Transcript
from rollwatch.daemon.formats.trimode_fields import (
    HEADER,
    UNKNOWN_STEP,
    Fields,
    mode_counts,
    probe,
    rank_routing,
    unquote,
)
from rollwatch.processors import limits
from rollwatch.processors.events import (
    Event,
    GenerationStats,
    Losses,
    Probe,
    RewardStats,
    Routing,
    Sample,
    SampleReward,
)

MARK = "[OPSD-"

_generation_fields = Fields(*GenerationStats.__struct_fields__[1:])
_routing_fields = Fields("completion_mode_counts", "opsd_mask_ratio", "has_correct")
_reward_fields = Fields(r"\w{1,60}_zero_rate", r"\w{1,60}_sum", "weighted_mean")
_sample_reward_fields = Fields("format", "acc", "context")
_sample_fields = Fields("effective_tokens", "text", "decode_skip_special")
_loss_fields = Fields("grpo_loss_scalar", "opsd_loss_scalar", "opsd_loss")


class TriMode(Struct):
    step: int = 0
    wants_sample: bool = True

    def decode(self, line: str, transcript: Transcript) -> None:
        try:
            event = rank_routing(line.encode()) if line.startswith("[OPSD-DEBUG]") else self._event(line, transcript)
        except (ValueError, KeyError, TypeError):
            event = UNPARSABLE
        if event is not None:
            transcript.events.append(event)

    def _event(self, line: str, transcript: Transcript) -> Event | None:
        header = HEADER.match(line)
        if header is None:
            if line.startswith("[OPSD-DETAIL] periodic"):
                transcript.note_format("trimode")
                transcript.start()
            return None
        kind, rank, step, _, message = header.groups()
        if step is not None:
            self.step = int(step)
        if message == "raw generate summary " and (summary := probe(line)):
            return self.placed(summary, transcript)
        if rank != "0":
            return None
        if message == "sample" and (kind == "DETAIL" or (self.wants_sample and line.startswith("[0]", header.end()))):
            fields = _sample_fields(line, header.end())
            text, tokens = fields.get("text") or fields["decode_skip_special"], fields.get("effective_tokens", "")
            return Sample(self.step, unquote(text), int(tokens) if tokens.isdecimal() and len(tokens) < 10 else None)
        return self._detail(line, header.end(), message, transcript) if kind == "DETAIL" else None

    def placed(self, summary: Probe, transcript: Transcript) -> Probe:
        """A probe says which step the trainer is at, unless it prints a question mark."""
        if summary.step == UNKNOWN_STEP:
            summary = msgspec.structs.replace(summary, step=self.step)
        self.step = summary.step
        transcript.note_format("trimode")
        if summary.training:
            transcript.steps.hint = self.step + 1
        # A completion from every step would double the cost of a probe, so a healthy run gives one now and then.
        is_odd = summary.one_token_count or summary.paren_then_eos_count or summary.repeat_loop_count
        self.wants_sample = bool(is_odd or (summary.eos_terminated_rate or 0) < 0.7 or self.step % 10 == 5)
        return summary

    def _detail(self, line: str, start: int, message: str, transcript: Transcript) -> Event | None:
        step = self.step
        match message:
            case "mode routing summary ":
                fields = _routing_fields(line, start)
                transcript.note_format("trimode")
                mask_ratio = float(fields["opsd_mask_ratio"]) if "opsd_mask_ratio" in fields else None
                has_correct = fields["has_correct"][: limits.LABEL_CHARS] if "has_correct" in fields else None
                return Routing(step, mode_counts(fields["completion_mode_counts"]), mask_ratio, has_correct)
            case "aggregate reward stats ":
                numbers = {key: float(value) for key, value in _reward_fields(line, start).items()}
                numbers.pop("advantage_zero_rate", None)  # of advantages, which are no reward component
                return RewardStats(
                    step, _by_stem(numbers, "_zero_rate"), _by_stem(numbers, "_sum"), numbers.get("weighted_mean")
                )
            case "per_sample":
                return SampleReward(
                    step, {key: float(value) for key, value in _sample_reward_fields(line, start).items()}
                )
            case "completion mask summary ":
                return msgspec.convert(_generation_fields(line, start) | {"step": step}, GenerationStats, strict=False)
            case "GRPO / OPSD loss breakdown ":
                losses = {key: float(value) for key, value in _loss_fields(line, start).items()}
                return Losses(
                    step, losses.get("grpo_loss_scalar"), losses.get("opsd_loss_scalar", losses.get("opsd_loss"))
                )
        return None


def _by_stem(numbers: dict[str, float], suffix: str) -> dict[str, float]:
    stems = [(key.removesuffix(suffix), value) for key, value in numbers.items() if key.endswith(suffix)]
    return dict(stems[: limits.LABELS])
