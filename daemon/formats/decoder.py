"""Sends each line to the decoder for its format, which the start of the line tells.

Nothing is looked for in the middle of a line, because that is where logs quote the model.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from msgspec import Struct, field

from rollwatch.daemon.formats import completions, milestones, slime, verl
from rollwatch.daemon.formats import dicts as trainer
from rollwatch.daemon.formats.custom import CustomDecoder, CustomFormat
from rollwatch.daemon.formats.sieve import Line, Numbers, Sifted
from rollwatch.daemon.formats.slime import Slime
from rollwatch.daemon.formats.state_file import StateFile
from rollwatch.daemon.formats.text import mappings
from rollwatch.daemon.formats.text.bars import Frame, parse_frame
from rollwatch.daemon.formats.text.errors import Errors
from rollwatch.daemon.formats.text.prefixes import NOBODY, Speaker, strip_prefix
from rollwatch.daemon.formats.transcript import Position, Transcript
from rollwatch.daemon.formats.trimode import lines as trimode_lines
from rollwatch.daemon.formats.trimode.edges import Ends
from rollwatch.daemon.formats.trimode.format import TriMode
from rollwatch.daemon.sources.lines import TOO_LONG
from rollwatch.processors.events import Event, RankRouting, Sample, Skipped

_LINES_AT_ONCE = 128  # so that their events are still in the CPU's cache when they are judged
_MOST_PREFIXES = 64
_TOO_LONG = TOO_LONG.decode()
_TRIMODE_MARK = trimode_lines.MARK.decode()


class DecoderState(Struct):
    position: Position = field(default_factory=Position)
    state_file: StateFile = field(default_factory=StateFile)
    trimode: TriMode = field(default_factory=TriMode)
    ends: Ends = field(default_factory=Ends)
    slime: Slime = field(default_factory=Slime)
    table: completions.CompletionsTable = field(default_factory=completions.CompletionsTable)
    errors: Errors = field(default_factory=Errors)
    at_start_of_file: bool = True
    first_time: str | None = None
    last_time: str | None = None

    def time_range(self) -> tuple[str, str] | None:
        first, last = self.ends.first_time or self.first_time, self.ends.last_time or self.last_time
        return (first, last) if first and last else None


class Decoder:
    def __init__(
        self,
        state: DecoderState,
        formats: Iterable[CustomFormat] = (),
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        self.state = state
        self._on_error = on_error
        self._custom = CustomDecoder(formats)
        self._step_key = dict(self._custom.keys).get("step")
        self._transcript = Transcript(state.position, self._custom.keys)
        self._frame: Frame | None = None

    def begin_file(self) -> None:
        self.state.at_start_of_file = True

    def decode(self, sifted: Sifted) -> Iterator[Event]:
        if sifted.ends:
            self.state.ends.extend(sifted.ends)
        lines = iter(sifted.lines)
        while batch := list(islice(lines, _LINES_AT_ONCE)):
            yield from self._decode_lines(batch)

    def _decode_lines(self, lines: list[Line]) -> list[Event]:
        state, transcript = self.state, self._transcript
        for line in lines:
            try:
                if type(line) is RankRouting:
                    transcript.events.append(line)
                elif type(line) is bytes and line[:6] != trimode_lines.MARK:
                    self._decode_line(line[:-1].decode("utf-8", "replace"))
                elif type(line) is not Frame and type(line) is not Numbers:
                    state.trimode.add(line, transcript)
                elif state.at_start_of_file or state.state_file.reading or self._custom.patterns:
                    self._decode_line(line.text)  # here it may mean something else
                elif type(line) is Frame:
                    self._add_frame(line)
                else:
                    trainer.add_numbers(line.fields, len(line.text), None, transcript, self._step_key)
            except Exception as error:
                if self._on_error is None:
                    raise
                self._on_error(error)
        events, self._transcript.events = self._transcript.events, []
        return events

    def _decode_line(self, line: str) -> None:
        state, transcript = self.state, self._transcript
        if (state.at_start_of_file or state.state_file.reading) and self._as_document(line.lstrip("\ufeff")):
            return None
        speaker = NOBODY
        for _ in range(_MOST_PREFIXES):
            first = line[:1]
            if first == "{":
                break
            if first == "[" and line.startswith(_TRIMODE_MARK):
                return state.trimode.add(trimode_lines.parse(line.encode()), transcript)
            if not first or line.isspace():
                transcript.steps.wiped |= len(line) > 10
                return None
            if line[3:5] != "%|" and (stripped := strip_prefix(line, speaker)):
                line, speaker = stripped
                continue
            if self._frame is None or not line.startswith(self._frame.text):  # else it is a redraw
                self._frame = parse_frame(line) if "%|" in line else None
            if (frame := self._frame) is None:
                break
            self._add_frame(frame)
            if not (line := line[len(frame.text) :].lstrip(" ")):
                return None
        if speaker.time:
            state.first_time, state.last_time = state.first_time or speaker.time, speaker.time
        return self._decode_text(line, speaker)

    def _add_frame(self, frame: Frame) -> None:
        transcript = self._transcript
        if frame.title:
            milestones.decode(frame.text, transcript)
        if transcript.steps.add_frame(frame, transcript.events):
            transcript.forget_attempt()

    def _decode_text(self, line: str, speaker: Speaker) -> None:
        state, transcript = self.state, self._transcript
        if self._custom.patterns and self._custom.decode(line, transcript):
            return
        text = line.lstrip()
        if text.startswith("{"):
            if whole_state := trainer.decode(text, speaker.rank, transcript, self._step_key):
                state.state_file.decode_whole(whole_state, transcript)
        elif line.startswith("step:"):
            verl.decode(line, transcript)
        elif match := slime.LINE.match(text):
            state.slime.decode(match, transcript)
        elif line.startswith(completions.RESPONSE_MARK):
            transcript.events.append(Sample(transcript.steps.last, line.removeprefix(completions.RESPONSE_MARK)))
        elif line == _TOO_LONG:
            transcript.events.append(Skipped("too_long"))
        elif line[:1] in completions.BOX_CHARACTERS and (sample := state.table.decode(line)):
            transcript.events.append(sample)
        elif not milestones.decode(line, transcript) and (error := state.errors.decode(line, speaker)):
            transcript.steps.released |= error.reach in ("main", "process")
            transcript.events.append(error)

    def _as_document(self, line: str) -> bool:
        """Whether the line belongs to a file that is one JSON document."""
        state, transcript = self.state, self._transcript
        if not state.at_start_of_file:
            return state.state_file.decode(line, transcript)
        if not line.strip() or line.startswith(("```", "//")):
            return True
        state.at_start_of_file = False
        state.state_file.open(line)
        if line.startswith('[{"') and isinstance(history := mappings.parse(line), list):
            state.state_file.decode_whole({"log_history": history}, transcript)
            return True
        return state.state_file.reading
