"""Turns what is read of one stream into items. It knows nothing of the stream's run, so its items can be stored."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from itertools import pairwise
from pathlib import PurePath

from msgspec import Struct, field, to_builtins

from rollwatch.daemon import own_secrets
from rollwatch.daemon.formats.console.custom import CustomFormat
from rollwatch.daemon.formats.files.catalogue import DATABASE_LAYOUTS
from rollwatch.daemon.formats.parser import Parser, ParserState
from rollwatch.daemon.formats.prefilter import TAIL_BYTES, Filtered, prefilter, unfiltered
from rollwatch.daemon.runs.selection import Selection
from rollwatch.daemon.sources.framing import Block, Reading
from rollwatch.daemon.sources.stream_id import StreamId
from rollwatch.daemon.sources.whole import CHUNK_BYTES, read_whole
from rollwatch.daemon.text import clean_text
from rollwatch.processors import lazy
from rollwatch.processors.assembly.batching import batched
from rollwatch.processors.assembly.items import Item, Rotated, Row, TimeRange, as_late
from rollwatch.processors.events import Arrival, EndOfInput, Error, LastLines, Rollouts, Skipped
from rollwatch.processors.masking import excerpt, mask, masked_fields

_PACKED = b"\r"  # which no block holds
_MOST_HELD_BYTES = 64 * 2**10  # that a parser can give up, and a cache can mask, in a moment
_SHOWN_LINES = 20
_SHOWN_CHARS = 240
_READS_AFTER_AN_ERROR = 50  # a dying job has said its last within this many
_FRAME_AT_THE_END = lazy.pattern(rb'  File "[^\n]*+(?:\n[^\n]{0,200}?    [^\n]*+){0,3}\s*+\Z')
_CUT_SHORT = Error("unexplained", "caught", "a traceback that stops before its error")


class IngestState(Struct):
    parser: ParserState = field(default_factory=ParserState)
    selection: Selection = field(default_factory=Selection)
    reads_to_show: int = 0  # how many more are followed by the stream's last lines
    has_guessed: bool = False  # a lull made the parser take loose lines for records
    held_bytes: int = 0  # of a document, read since it last gave anything
    late_file: int | None = None  # the rotated file that the parser's latest lines came from

    @classmethod
    def of(cls, stream: StreamId, source: str) -> "IngestState":
        state = cls()
        format_of, file_name = state.parser.file_format, clean_text(PurePath(stream.path).name)
        if stream.part and stream.curve:
            format_of("tensorboard").curve = stream.part, f"{stream.part}/{clean_text(stream.curve[1])}"
        if stream.path.endswith(".table.json"):
            format_of("wandb_table").file_name = file_name
        if stream.kind == "table":
            format_of("table").part, format_of("table").file_name = stream.part, file_name
        if stream.series == "swanlab":
            format_of("swanlab_config").is_expected = True
        if stream.kind == "checkpoints":
            format_of("json").state_file.output_dir = source
        return state

    def masked(self) -> object:
        """Return it as it may be cached. What a parser holds back has not been masked on its way to the log."""
        return masked_fields({"state": to_builtins(self, builtin_types=(bytes, bytearray))})["state"]


class Ingest:
    """Turns a stream's reads into items. With `on_error`, a bug in a format costs one line, and is not raised."""

    def __init__(
        self,
        state: IngestState,
        formats: Sequence[CustomFormat] = (),
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        self.state, self.formats = state, formats
        self._parser = Parser(state.parser, formats, on_error)
        self._tail = self._unfinished = b""  # not masked, so never saved

    @property
    def has_misread(self) -> bool:
        """Whether a trainer's own records have shown that the lines taken for records before them were none."""
        return self.state.has_guessed and self.state.parser.loop.trainer_gives == "reward"

    @property
    def holds_much(self) -> bool:
        """Whether the parser may be amid something that it gives all at once, such as a notebook's cell."""
        return self.state.held_bytes > _MOST_HELD_BYTES

    def may_take_long(self, reading: Reading) -> bool:
        """Whether a read may cost far more than a chunk does. A Parquet file unpacks to many times its size."""
        block = reading.block
        is_packed = not isinstance(block, bytes) and block.kind == "parquet"
        return is_packed or self.holds_much or _size_of(block) + len(reading.unfinished) > CHUNK_BYTES

    def take(self, reading: Reading, arrival: Arrival | None = None) -> list[Item]:
        """Return the items of one read, after its arrival."""
        return self._take(reading, self._filtered(reading.block), arrival)

    def _filtered(self, block: Block) -> Filtered:
        is_a_dump = self.state.parser.document == "rollouts"  # in which the prefilter would find nothing
        return unfiltered(block, may_hold_trimode=False) if is_a_dump else prefilter(block)

    def _take(self, reading: Reading, filtered: Filtered, arrival: Arrival | None) -> list[Item]:
        state, times_before = self.state, self.state.parser.time_range()
        left = self._change_file(reading) if reading.late_file != state.late_file or reading.overtakes else []
        if reading.begins_file:
            self._parser.begin_file()
        parsed = batched(self._selected(self._parser.parse(filtered)))
        state.held_bytes = state.held_bytes + filtered.size_bytes if state.parser.document and not parsed else 0
        items: list[Item] = [arrival, *left] if arrival else left
        items += as_late(parsed, state.late_file)
        if len(tail := _unpacked(self._tail) + filtered.tail) >= TAIL_BYTES:
            tail = tail[-TAIL_BYTES:].partition(b"\n")[2]  # half a line may begin inside a secret
        self._tail = tail
        if (times := state.parser.time_range()) and times != times_before:
            items.append(TimeRange(*times))
        items += [Skipped("cut_short")] * reading.lines_cut
        errors = self._errors_in(unfinished) if (unfinished := own_secrets.removed_from(reading.unfinished)) else []
        items += errors
        self._unfinished = unfinished if errors else b"" if filtered.tail else self._unfinished
        if reading.ended:
            return [*self._with_last_lines(items + self._held_back(may_go_on=False)), EndOfInput()]
        return self._with_last_lines(items) if filtered.tail or errors else items

    def pause(self, *, may_go_on: bool) -> list[Item]:
        """Return what waited for a next line, now that the stream has ended or has stopped growing."""
        items = as_late(self._held_back(may_go_on=may_go_on), self.state.late_file)
        self.state.held_bytes *= not items
        self._tail = _PACKED + zlib.compress(_unpacked(self._tail))  # each of a thousand idle runs holds one
        self.state.has_guessed |= may_go_on and any(isinstance(one, Row) and one.format == "loop" for one in items)
        return self._with_last_lines(items) if items else items

    def skip(self, blocks: Iterable[Block], *, was_paused: bool) -> None:
        """Find the parser's place again in a file whose items are stored already. If the file is gone, guess it."""
        for block in blocks:
            self._selected(self._parser.parse(prefilter(block)))
        self.state.parser.at_start_of_file = False
        if was_paused:
            self._parser.pause(may_go_on=True)

    def read_whole(self, stream: StreamId, chunk_bytes: int = CHUNK_BYTES) -> Iterator[tuple[list[Item], int]]:
        """Yield the items of each read from the first byte to the last, with the number of bytes that it took."""
        if stream.run_id is not None:
            from rollwatch.daemon.sources.database import read_run  # which few reports need

            for reading in read_run(stream, DATABASE_LAYOUTS, chunk_bytes):
                yield self.take(reading, Arrival(0.0, reading.size_bytes, False)), 0
        for path in stream.files():
            for number, (block, file_bytes) in enumerate(read_whole(path, chunk_bytes)):
                filtered, arrival = self._filtered(block), Arrival(0.0, _size_of(block), False)
                yield self._take(Reading(block, begins_file=not number), filtered, arrival), file_bytes
                del filtered  # only now, for the sake of `Stretch.values`
        yield self.pause(may_go_on=False), 0

    def _change_file(self, reading: Reading) -> list[Item]:
        """Go over to another of a rotated log's files. What the parser holds back belongs to the one before."""
        if not (reading.block or reading.overtakes):
            return []
        held = self.pause(may_go_on=True) if reading.late_file != self.state.late_file else []
        self.state.late_file = reading.late_file
        return [*held, *map(Rotated, reading.overtakes)]

    def _selected(self, items: list[Item]) -> list[Item]:
        select = self.state.selection.of
        return (
            [select(one) if type(one) is Rollouts else one for one in items] if Rollouts in map(type, items) else items
        )

    def _held_back(self, *, may_go_on: bool) -> list[Item]:
        # A kill or a full disk can end a log amid the frames.
        is_cut_short = (
            self.state.parser.formats.errors.open
            and not self._unfinished
            and _FRAME_AT_THE_END.search(_unpacked(self._tail))
        )
        return [*self._selected(list(self._parser.pause(may_go_on))), *[_CUT_SHORT] * bool(is_cut_short)]

    def _errors_in(self, unfinished: bytes) -> list[Error]:
        """Read a line that has no newline yet. The rest may come, so a copy reads it, and believes only an error."""
        parser, trial = self.state.parser, ParserState(at_start_of_file=False)
        trial.formats.errors = deepcopy(parser.formats.errors)
        items = () if parser.document else Parser(trial).parse(prefilter(unfinished + b"\n"))
        return [item for item in items if isinstance(item, Error)]

    def _with_last_lines(self, items: list[Item]) -> list[Item]:
        has_error = Error in map(type, items)
        self.state.reads_to_show = _READS_AFTER_AN_ERROR if has_error else max(self.state.reads_to_show - 1, 0)
        lines = _last_lines(_unpacked(self._tail) + self._unfinished[:TAIL_BYTES]) if self.state.reads_to_show else []
        return [*items, LastLines(lines)] if lines else items


def _size_of(block: Block) -> int:
    return len(block) if isinstance(block, bytes) else sum(map(len, block.payloads))


def _unpacked(tail: bytes) -> bytes:
    return zlib.decompress(tail[len(_PACKED) :]) if tail.startswith(_PACKED) else tail


def _last_lines(tail: bytes) -> list[str]:
    """Return a log's last lines, masked. Of a bar that was drawn several times running, only the last drawing."""
    text = mask(tail.decode(errors="replace"))  # whole, since a secret may stand on the line after its name
    lines = [line for line in text.split("\n") if line.strip()]
    shown = [line for line, after in pairwise([*lines, ""]) if not ("%|" in line and "%|" in after)]
    return [excerpt(line.rstrip(), _SHOWN_CHARS) for line in shown[-_SHOWN_LINES:]]
