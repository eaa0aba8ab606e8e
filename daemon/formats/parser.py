"""Turns one stream's lines into rows and marks: it takes off prefixes and bars, and offers the rest to each format."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from rollwatch.daemon.formats.base import DocumentFormat, LineFormat, Said
from rollwatch.daemon.formats.console import bars
from rollwatch.daemon.formats.console.complaints import complaint_in
from rollwatch.daemon.formats.console.completions import Completions
from rollwatch.daemon.formats.console.configs import Configs
from rollwatch.daemon.formats.console.custom import OUT_OF_TIME, CustomFormat, Pattern, meanings_of
from rollwatch.daemon.formats.console.dicts import Dicts, batch_after
from rollwatch.daemon.formats.console.errors import Errors
from rollwatch.daemon.formats.console.freeform import Loop
from rollwatch.daemon.formats.console.launcher import LauncherLines
from rollwatch.daemon.formats.console.milestones import EndMarkers, Milestones
from rollwatch.daemon.formats.console.prefixes import NOBODY, Speaker, strip_prefix
from rollwatch.daemon.formats.console.sample_blocks import SampleBlocks
from rollwatch.daemon.formats.console.slime import Slime
from rollwatch.daemon.formats.console.verl import Verl
from rollwatch.daemon.formats.files.catalogue import DOCUMENT_FORMATS, FRAME_FORMATS
from rollwatch.daemon.formats.prefilter import Filtered, Line, Numbers, numbers_in, one_by_one
from rollwatch.daemon.formats.stretches import Stretch
from rollwatch.daemon.formats.trimode import MARK, TriMode
from rollwatch.daemon.sources.binary import Frames
from rollwatch.daemon.sources.framing import TOO_LONG_TEXT
from rollwatch.processors.assembly.items import Bar, Item, Row, Saved, Wiped
from rollwatch.processors.complaints import kind_of
from rollwatch.processors.events import Complaint, Error, Skipped
from rollwatch.processors.trimode.events import RankRouting

LINE_FORMATS: dict[str, type[LineFormat]] = {
    "launcher": LauncherLines,
    "configs": Configs,  # before dicts, since verl's settings begin as a dict does
    "dicts": Dicts,
    "verl": Verl,
    "slime": Slime,
    "completions": Completions,
    "end_markers": EndMarkers,
    "milestones": Milestones,
    "errors": Errors,  # last, since it follows a traceback through whatever no other format wants
}


_MOST_PREFIXES = 64
_SHORTEST_WIPE = 11
_LINES_AFTER_A_DEATH = 40  # a launcher sums up in this many
_TRIMODE_MARK = MARK.decode()
_WIPED = Wiped()

_FILE_FORMATS: dict[str, type] = DOCUMENT_FORMATS | FRAME_FORMATS

if TYPE_CHECKING:
    Formats = Any
else:
    Formats = msgspec.defstruct(
        "Formats",
        [
            *((name, kind | None, None) for name, kind in _FILE_FORMATS.items()),
            *((name, kind, field(default_factory=kind)) for name, kind in LINE_FORMATS.items()),
        ],
        module=__name__,
    )


class ParserState(Struct, gc=False):
    formats: Formats = field(default_factory=Formats)
    trimode: TriMode = field(default_factory=TriMode)
    loop: Loop = field(default_factory=Loop)
    blocks: SampleBlocks = field(default_factory=SampleBlocks)
    at_start_of_file: bool = True
    document: str | None = None  # the format that has claimed this file
    torn_bar: str = ""  # `srun` cuts a long line anywhere, and the rest comes under a new label
    prefix_times: tuple[str, str] | None = None
    trainer_times: tuple[str, str] | None = None

    def file_format(self, name: str) -> Any:
        """Return a file format's state. It is made on first use, since each of a thousand streams needs one at most."""
        if getattr(self.formats, name) is None:
            setattr(self.formats, name, _FILE_FORMATS[name]())
        return getattr(self.formats, name)

    def time_range(self) -> tuple[str, str] | None:
        return self.trainer_times or self.prefix_times


class Parser:
    """Turns a stream's lines into items. With `on_error`, a bug in a format costs one line, and is not raised."""

    def __init__(
        self,
        state: ParserState,
        customs: Sequence[CustomFormat] = (),
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        self.state = state
        state.loop.meanings = state.formats.dicts.meanings = meanings_of(customs)
        self._on_error = on_error
        self._patterns = [Pattern(custom.pattern) for custom in customs if custom.pattern is not None]
        formats: list[LineFormat] = [*self._patterns, *(getattr(state.formats, name) for name in LINE_FORMATS)]
        self._readers = [one.read for one in formats]
        self._reads_loops = not self._patterns  # a user's pattern says which lines are records
        self._bar: Bar | None = None
        self._items: list[Item] = []

    def begin_file(self) -> None:
        self.state.at_start_of_file, self.state.document = True, None

    def pause(self, may_go_on: bool = False) -> Sequence[Item]:
        """Give what was held back, since the stream has ended or has stopped growing for now."""
        state = self.state
        if state.document is not None:
            return self._document(state.document).pause(may_go_on)
        self._end_samples(may_go_on=may_go_on)
        items, self._items = self._items, []
        return [*items, *self._death_in(state.blocks.held_lines()), *state.loop.pause(may_go_on)]

    def _end_samples(self, *, may_go_on: bool) -> None:
        while True:  # what is handed back may itself begin a sample
            self.state.blocks.pause(may_go_on=may_go_on)
            if not self._take_from_blocks():
                break

    def _death_in(self, held: Sequence[str]) -> list[Item]:
        """Return the error with which held lines end, since a job can be killed with half an answer written.

        The model may as well have written it, so only a long silence will confirm it.
        """
        errors = Errors()
        said = [errors.read(line, NOBODY) or () for line in held if line.strip()]
        found = (item for items in said[-_LINES_AFTER_A_DEATH:] for item in items if isinstance(item, Error))
        return [replace(error, reach="unknown") for error in found]

    def parse(self, filtered: Filtered) -> list[Item]:
        """Return the items of a block."""
        self._parse_lines(filtered.lines)
        items, self._items = self._items, []
        if (edges := filtered.edges) is not None:
            if edges.times:
                self.state.trainer_times = (self.state.trainer_times or edges.times)[0], edges.times[1]
            if edges.sync_points.points:
                items.append(edges.sync_points)
        return items

    def _parse_lines(self, lines: Iterable[Line]) -> None:
        state, items = self.state, self._items
        for line in lines:
            if type(line) is RankRouting:
                items.append(line)
                continue
            try:
                # Otherwise a line may mean more than the prefilter could tell.
                is_plain = not (state.at_start_of_file or state.document or self._patterns or state.blocks.draft.part)
                if type(line) is Bar and is_plain:
                    self._add_bar(line)
                elif type(line) is bytes:
                    if is_plain and len(line) > _SHORTEST_WIPE and line.isspace():
                        items.append(_WIPED)
                    elif not (is_plain and line == b"\n"):  # only a sample needs its blank lines
                        self._parse_line(line[:-1].decode("utf-8", "replace"))
                elif type(line) is Numbers and is_plain:
                    self._add_numbers(line, None)
                elif type(line) is Bar or type(line) is Numbers:
                    self._parse_line(line.text)
                elif type(line) is Stretch:
                    self._add_stretch(line, is_plain=is_plain)
                elif type(line) is Frames:
                    items += state.file_format(line.kind).read(line)
                else:
                    items += state.trimode.place(line)  # type: ignore[arg-type]
            except Exception as error:
                if self._on_error is None:
                    raise
                self._on_error(error)

    def _add_stretch(self, stretch: Stretch, *, is_plain: bool) -> None:
        """Take a stretch as a batch, if the dict before it shows what each of its own would become."""
        before = self._items[-2 if stretch.last_bar else -1 :][:1]
        if is_plain and before and type(before[0]) is Row and (batch := batch_after(before[0], stretch)):
            self._items.append(batch)
        else:
            self._parse_lines(one_by_one(stretch.block[stretch.start : stretch.end]))

    def _parse_line(self, line: str) -> None:
        state = self.state
        is_in_document = (state.at_start_of_file or state.document) and not line.startswith(_TRIMODE_MARK)
        if is_in_document and self._as_document(line.lstrip("\ufeff")):
            return
        if state.formats.launcher.has_written(line):  # the job may have died in mid-answer
            self._end_samples(may_go_on=False)
            self._items += state.loop.pause(may_go_on=False)
        whole, blocks, size = line, state.blocks, len(self._items)
        holds_bars = blocks.holds_bars_too
        line, speaker = self._bare(line)
        if (
            (line or holds_bars or (blocks.is_in_a_text and not whole))
            and not self._patterns
            and blocks.read(whole, line, speaker)
        ):
            if (holds_bars and blocks.holds_bars_too) or blocks.handed_back[-1:] == [whole]:
                del self._items[size:]
            self._take_from_blocks()
        elif line:
            self._take_from_blocks()
            size = len(self._items)
            self._offer(whole, line, speaker)
            if said := [item for item in self._items[size:] if not isinstance(item, Complaint | Skipped)]:
                blocks.hear_of_training(is_a_record=Row in map(type, said))
                self._items[size:size] = self._finished_samples()

    def _take_from_blocks(self) -> bool:
        """Add the samples that have been finished, and read the lines that proved to be no part of one."""
        blocks = self.state.blocks
        if not (blocks.finished or blocks.handed_back):
            return False
        self._items += self._finished_samples()
        lines, blocks.handed_back = blocks.handed_back, []
        for line in lines:
            self._parse_line(line)
        return True

    def _finished_samples(self) -> list[Item]:
        finished, self.state.blocks.finished = self.state.blocks.finished, []
        return list(finished)

    def _offer(self, whole: str, line: str, speaker: Speaker) -> None:
        """Give a line, without its prefixes and bars, to the first format that wants it."""
        state = self.state
        if line.startswith(_TRIMODE_MARK):
            self._items += state.trimode.read(line)
            return
        if speaker.time:
            state.prefix_times = (state.prefix_times or (speaker.time,))[0], speaker.time
        if line == TOO_LONG_TEXT:
            self._items.append(Skipped("too_long"))
            return
        was_hidden_from_the_prefilter = line is not whole and line[0] == "{" and not self._patterns
        if was_hidden_from_the_prefilter and (numbers := numbers_in(line)):
            self._add_numbers(numbers, speaker.rank)
            return
        for read in self._readers:
            if (said := read(line, speaker)) is not None:
                self._add(said)
                if said is not OUT_OF_TIME:  # the line may still be an error, or a trainer's record
                    return
        if self._reads_loops and state.loop.trainer_gives != "reward":
            self._items += state.loop.read(line, speaker)
        if complaint := complaint_in(whole, line):
            self._add_complaint(complaint)

    def _add_complaint(self, complaint: Complaint) -> None:
        """Add a complaint after the loop's held rows, which were printed first. A flood of like lines is one item."""
        if self.state.loop.steps.held:
            self._items += self.state.loop.steps.release()
        if self._items and type(last := self._items[-1]) is Complaint and kind_of(last.text) == kind_of(complaint.text):
            self._items[-1] = Complaint(complaint.text, last.count + complaint.count)
        else:
            self._items.append(complaint)

    def _add_numbers(self, line: Numbers, rank: int | None) -> None:
        self._add(self.state.formats.dicts.read_fields(line.fields, "trainer", rank, len(line.text)))

    def _add(self, said: Sequence[Item]) -> None:
        if self.state.loop.trainer_gives != "reward":
            self._items += self.state.loop.hear(said)
        self._items += said

    def _bare(self, line: str) -> tuple[str, Speaker]:
        """The line without the prefixes and bars in front of it, and who printed it."""
        speaker = NOBODY
        for _ in range(_MOST_PREFIXES):
            if not line or line[0] == "{" or line.startswith(_TRIMODE_MARK):
                break
            if line.isspace():
                self._items += [_WIPED] if len(line) >= _SHORTEST_WIPE else []
                return "", speaker
            if line[3:5] != "%|" and (stripped := strip_prefix(line, speaker)):
                line, speaker = stripped
                continue
            if self.state.torn_bar and (whole := bars.parse(self.state.torn_bar + line)):
                line = bars.after(whole, self.state.torn_bar + line)
                self._add_bar(whole)
                continue
            if "%" not in line:
                break
            if self._bar is None or not line.startswith(self._bar.text):  # else it is a redraw
                self._bar = bars.parse(line)
            if self._bar is not None:
                self._add_bar(self._bar)
                line = bars.after(self._bar, line)
            elif (rest := bars.after_cut_bar(line)) is not None:
                line = rest
            else:
                self.state.torn_bar = line if bars.is_torn(line) else self.state.torn_bar
                break
        return line, speaker

    def _add_bar(self, bar: Bar) -> None:
        self.state.torn_bar = ""
        self._items += (Saved(), bar) if bar.title and bars.has_saved_the_model(bar) else (bar,)
        if self.state.loop.trainer_gives != "reward" and self._reads_loops and ("=" in bar.text or "." in bar.title):
            self._items += self.state.loop.read_bar(bar)

    def _as_document(self, line: str) -> bool:
        """Whether the line belongs to a file that is one document."""
        state, said = self.state, None
        if state.document is not None:
            said = self._document(state.document).read(line)
        elif not line.strip() or line.startswith(("```", "//")):
            return True
        else:
            state.at_start_of_file = False
            claims = ((name, self._claim(name, line)) for name in DOCUMENT_FORMATS)
            state.document, said = next((claim for claim in claims if claim[1] is not None), (None, None))
        if said is None:
            state.document = None
        self._items += said or ()
        return said is not None

    def _claim(self, name: str, line: str) -> Said:
        """Offer a file's first line to a format. One that declines, and has learnt nothing, is not kept."""
        said = (document := self._document(name)).open(line)
        if said is None and document == DOCUMENT_FORMATS[name]():
            setattr(self.state.formats, name, None)
        return said

    def _document(self, name: str) -> DocumentFormat:
        document: DocumentFormat = self.state.file_format(name)
        return document
