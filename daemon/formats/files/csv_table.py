"""CSV and TSV: a row for each step, each value or each sample, or the runs of a W&B panel side by side."""

import re
from collections.abc import Iterable, Sequence
from operator import itemgetter
from zlib import crc32

from msgspec import Struct, field
from msgspec.structs import replace

from rollwatch.daemon.formats.base import UNPARSABLE, Said
from rollwatch.daemon.formats.files.cells import (
    DELIMITERS,
    AmbiguousError,
    AmbiguousRowError,
    Header,
    NumberReader,
    RecordJoiner,
    header_in,
    unclosed_quote,
)
from rollwatch.daemon.formats.files.console import ConsoleErrors
from rollwatch.daemon.formats.files.rollouts import Batches
from rollwatch.daemon.formats.files.samples import samples_in
from rollwatch.daemon.formats.files.wandb_history import WandbHistory
from rollwatch.daemon.formats.mappings import as_metrics
from rollwatch.daemon.sources.framing import TOO_LONG_TEXT
from rollwatch.processors import lazy, limits
from rollwatch.processors.assembly.items import Item, Row, Started
from rollwatch.processors.events import STRAY, Fields, Skipped, Unreadable
from rollwatch.processors.key_mapping.known import key_with_slashes
from rollwatch.processors.key_mapping.layout import as_step, layout_of
from rollwatch.processors.key_mapping.patterns import words_in

MOST_HELD_VALUES = 500_000

Steps = list[tuple[int, Fields]]


class LongTable(Struct):
    """A logger writes step after step. An export gives one key's every step first, so it is held until it ends."""

    held: dict[int, Fields] = {}
    values: int = 0
    last: tuple[int, str] | None = None
    is_by_step: bool = False

    def add(self, step: int, key: str, value: float) -> Steps:
        """The steps that are now known to be whole."""
        last_step, last_key = self.last or (step, key)
        self.is_by_step |= step == last_step and key != last_key and step == next(reversed(self.held), step)
        is_again = key in self.held.get(step, ())
        is_due = is_again or (self.is_by_step and step != last_step) or self.values == MOST_HELD_VALUES
        whole = self.release() if is_due else []
        self.held.setdefault(step, {})[key] = value
        self.values, self.last = self.values + 1, (step, key)
        return whole

    def release(self) -> Steps:
        whole, self.held, self.values = sorted(self.held.items()), {}, 0
        return whole


_FORMAT = "table"
_EXCELS_HINT = lazy.pattern(r'"?sep=(.)"?[,;\t]*')
# A spreadsheet gives every row all its cells. A printed config ends in one comma too, but is more than words.
_PADDED_TITLE = lazy.pattern(r'(?:"[^"]*+"|[^,;\t"]*+)(?:,,+|;;+|\t\t+)|[\w .-]*+[,;\t]')
_LOGGED_PAIR = lazy.pattern(r"(?:loss|reward|step)\W{0,2}[:=] ?[-\d]", re.IGNORECASE)
_MOST_LINES_ABOVE = 20
_LATEST_FIRST_STEP = 2  # a table that begins later may be sorted with its newest row first
_ONLY_OF_STEPS = frozenset({"loss", "grad_norm", "learning_rate", "reward_std"})
_TENSORBOARDS_DOWNLOAD = ["Wall time", "Step", "Value"]
_TAG_IN_ITS_NAME = lazy.pattern(
    r"(?:^|[-_])tag[-_](.+?)(?: ?\(\d+\))?\.csv(?:\.gz)?$"
)  # a browser numbers a second copy


class _Reading(Struct):
    """What is known of one file, from its first line on."""

    delimiters: str = DELIMITERS
    lines_above: int = 0
    header: Header | None = None
    records: RecordJoiner = field(default_factory=RecordJoiner)
    numbers: NumberReader = field(default_factory=NumberReader)
    rows: int = 0
    falling: list[tuple[int, list[str]]] | None = []  # the steps and cells of the rows so far, while none has risen
    is_reversed: bool = False
    runs: list[str] = []
    has_failed: bool = False


class _Given(Struct):
    """A table that gains a column, or a row at its top, is written again, and its old rows are no news."""

    keys: list[str] = []
    first_row: int = 0  # its hash
    rows: int = 0


class Table(Struct):
    part: str | None = None  # the run to read, of the several that the file holds
    file_name: str = ""  # where that says that it is a table
    reading: _Reading = field(default_factory=_Reading)
    given: _Given = field(default_factory=_Given)
    history: WandbHistory = field(default_factory=WandbHistory)
    long: LongTable = field(default_factory=LongTable)
    batches: Batches = field(default_factory=Batches)
    console: ConsoleErrors = field(default_factory=ConsoleErrors)

    def open(self, line: str) -> Said:
        self.reading = _Reading()
        return self._above_the_rows(line)

    def read(self, line: str) -> Said:
        reading = self.reading
        if reading.header is None:
            return self._above_the_rows(line)
        if reading.has_failed:
            return ()
        if line == TOO_LONG_TEXT:
            return [Skipped("too_long")]
        try:
            cells = reading.records.add(line, reading.header.delimiter)
            return self._record(line, cells, reading.header) if cells and any(cells) else ()
        except AmbiguousRowError as error:
            return [UNPARSABLE, Unreadable(str(error))]
        except AmbiguousError as error:
            reading.has_failed = True
            return [Unreadable(str(error))]

    def pause(self, may_go_on: bool = False) -> Sequence[Item]:
        try:
            items = self._release(is_whole=True) if self.reading.falling and not self.reading.has_failed else []
        except AmbiguousError as error:
            items = [Unreadable(str(error))]
        items += [*self._rows(self.long.release()), *self.batches.pause(may_go_on)]
        if (open_lines := self.reading.records.lines)[1:] and not (may_go_on or self.reading.has_failed):
            items.append(Unreadable(str(unclosed_quote(open_lines[0]))))
        return items

    def _above_the_rows(self, line: str) -> Said:
        reading = self.reading
        reading.lines_above += 1
        if hint := _EXCELS_HINT.fullmatch(line):
            reading.delimiters = hint[1] if hint[1] in DELIMITERS else DELIMITERS
        elif header := header_in(line.removeprefix("#"), self.part, reading.delimiters):
            header = reading.header = self._with_its_tag(header)
            return self._what_is_unclear(header)
        elif reading.lines_above > _MOST_LINES_ABOVE or not self._is_a_title(line):
            return None
        return ()

    def _is_a_title(self, line: str) -> bool:
        """Whether a line is a table's title. In what may be a console log, a plain line is taken for the log's."""
        is_plain = bool(self.file_name) and not line.lstrip().startswith(("{", "[")) and not _LOGGED_PAIR.search(line)
        return is_plain or line.startswith("# ") or bool(_PADDED_TITLE.fullmatch(line))

    def _with_its_tag(self, header: Header) -> Header:
        """Name the metric of TensorBoard's download, which is only in the file's name, with `_` for each `/`."""
        if header.keys != _TENSORBOARDS_DOWNLOAD or not (tag := _TAG_IN_ITS_NAME.search(self.file_name)):
            return header
        return replace(header, keys=["", "step", key_with_slashes(tag[1])], value=None)

    def _what_is_unclear(self, header: Header) -> list[Item]:
        if header.keys == _TENSORBOARDS_DOWNLOAD:
            cause = "TensorBoard's download does not say which metric it holds"
            return [Unreadable(f"{cause}. Rename its column Value, say to reward, or name the event file.")]
        if self.part is None and len(header.parts) > 1:
            self.reading.has_failed = True
            return [_several_runs(header.parts)]
        return []

    def _record(self, line: str, cells: list[str], header: Header) -> Said:
        reading = self.reading
        numbers = reading.numbers.read(cells, header.delimiter)
        step = None if header.step is None else _step_in(cells, numbers, header)
        if step is None and not (header.step is None and _is_mostly_numbers(cells, numbers)):
            return self._other_line(line, cells, header)
        if any(cells[len(header.keys) :]) and header.shape != "panel":
            raise AmbiguousRowError(
                f"The row {line[:40]!r} has {len(cells)} cells, and the header {len(header.keys)}. "
                "Name every column, and quote any cell that holds the delimiter."
            )
        if header.run is not None and header.run < len(cells):
            run = cells[header.run][: limits.LABEL_CHARS]
            if self.part not in (None, run):
                reading.rows = max(reading.rows, 1)
                return ()
            if run and reading.runs[-1:] != [run]:
                return [
                    *self._release(is_whole=True),
                    *self._next_run(run),
                    *self._in_order(step, cells, numbers, header),
                ]
        return self._in_order(step, cells, numbers, header)

    def _in_order(self, step: int | None, cells: list[str], numbers: list[float | None], header: Header) -> list[Item]:
        """Hold the rows back for as long as their steps only fall, since the table may be sorted newest first."""
        held = self.reading.falling
        if held is None or step is None or (step > held[-1][0] if held else step <= _LATEST_FIRST_STEP):
            return [*self._release(is_whole=False), *self._values(step, cells, numbers, header)]
        if len(held) * len(cells) > MOST_HELD_VALUES:
            raise AmbiguousError("This table is too long to be read backwards. Sort it by step, with the lowest first.")
        held.append((step, cells))
        return []

    def _release(self, *, is_whole: bool) -> list[Item]:
        reading, header = self.reading, self.reading.header
        held, reading.falling = reading.falling or [], None
        if is_whole and held and held[0][0] > held[-1][0]:
            held, reading.is_reversed = sorted(held, key=itemgetter(0)), True
        assert header is not None
        rows = ((step, cells, reading.numbers.read(cells, header.delimiter)) for step, cells in held)
        return [item for row in rows for item in self._values(*row, header)]

    def _other_line(self, line: str, cells: list[str], header: Header) -> Said:
        """Read a header again, a row of units or totals, or the console's text if the table was printed."""
        reading = self.reading
        if again := header_in(line, self.part, header.delimiter):
            reading.header = again
            return ()
        if len(cells) == len(header.keys):
            return [STRAY]
        return self.console.read(line + "\n") or [UNPARSABLE] if reading.rows else None

    def _next_run(self, run: str) -> list[Item]:
        """Begin the table's next run. With no part chosen, runs that follow one another are attempts."""
        runs = self.reading.runs
        if run in runs:
            raise AmbiguousError(_several_runs(runs).reason)
        runs[:] = [*runs[1 - limits.LABELS :], run]
        self.reading.falling, self.history = [], WandbHistory()
        return [*self._rows(self.long.release()), Started()] if runs[1:] else []

    def _values(self, step: int | None, cells: list[str], numbers: list[float | None], header: Header) -> list[Item]:
        self.reading.rows += 1
        columns = zip(header.keys, cells, numbers, strict=False)
        if header.sample_keys is not None:
            texts = header.sample_keys.texts()
            row = {key: cell if key in texts else number for key, cell, number in columns}
            return [
                item
                for one in samples_in(row, header.sample_keys)
                for item in self.batches.add(one, header.sample_keys)
            ]
        fields = {key: cell if number is None else number for key, cell, number in columns if key and cell}
        if header.key is not None and header.value is not None:
            key, value = str(fields.get(header.keys[header.key], "")), fields.get(header.keys[header.value])
            if step is None or not key or not isinstance(value, float):
                return [STRAY]
            return self._rows(self.long.add(step, key[: limits.TEXT_CHARS], value))
        if header.run is not None:
            fields.pop(header.keys[header.run], None)
        values = _only_numbers(fields)
        if not self._is_news(values, header):
            return []
        return [*(_garbled(fields) if len(values) < len(fields) else ()), *self._row(step, values, header)]

    def _row(self, step: int | None, fields: Fields, header: Header) -> list[Item]:
        if len(fields) < 2 and step is not None:
            return []
        if "_step" in fields:
            return self.history.read(fields)
        if step is not None:
            return self._rows([(step, fields)])
        if not (header.shape == "panel" or "epoch" in fields or _has_a_steps_figures(header)):
            raise AmbiguousError("This table has no step column, so its rows may be samples. Add one, named step.")
        return [Row(_FORMAT, fields, is_certain=True)]

    def _rows(self, steps: Steps) -> list[Item]:
        return [item for step, fields in steps for item in self.history.rows.read(_FORMAT, step, fields)]

    def _is_news(self, fields: Fields, header: Header) -> bool:
        rows, given = self.reading.rows, self.given
        if rows == 1:
            first_row = crc32(ascii(sorted(fields.items())).encode())
            is_rewritten = first_row == given.first_row and (header.keys != given.keys or self.reading.is_reversed)
            given = self.given = _Given(header.keys, first_row, given.rows if is_rewritten else 0)
        is_news, given.rows = rows > given.rows, max(rows, given.rows)
        return is_news


def parts_in(lines: Iterable[str]) -> list[str]:
    """The runs that a W&B panel's export holds side by side, or that a run column names. None for any other file."""
    table, records, runs = Table(file_name="table"), RecordJoiner(), dict[str, None]()
    for line in lines:
        if (header := table.reading.header) is None:
            if line.strip() and table.read(line.lstrip("\ufeff")) is None:
                return []
            if (header := table.reading.header) and header.run is None:
                return header.parts
        elif header.run is not None and (cells := _cells_if_clear(records, line, header)) and cells[header.run :]:
            if cells[header.run] not in ("", header.keys[header.run]):
                runs[cells[header.run][: limits.LABEL_CHARS]] = None
            if len(runs) > limits.LABELS:
                return []  # it is a list of runs, with a line for each
    return list(runs)


def _cells_if_clear(records: RecordJoiner, line: str, header: Header) -> list[str] | None:
    return None if records.chars > 2**20 else records.add(line, header.delimiter)


def _several_runs(runs: list[str]) -> Unreadable:
    named = ", ".join(repr(run[: limits.LABEL_CHARS]) for run in runs[:3])
    return Unreadable(f"This table mixes several runs, such as {named}. Save a file for each.")


def _step_in(cells: list[str], numbers: list[float | None], header: Header) -> int | None:
    place = header.step or 0
    if place >= len(cells):
        return None
    if not cells[place] and "_step" in header.keys[: len(cells)]:
        place = header.keys.index("_step")  # W&B leaves the trainer's step out of some rows
    done = cells[place].partition("/")[0]
    return as_step(int(done) if numbers[place] is None and done.isdecimal() and len(done) < 13 else numbers[place])


def _is_mostly_numbers(cells: list[str], numbers: list[float | None]) -> bool:
    return 2 * (len(numbers) - numbers.count(None)) > len(cells) - cells.count("")


def _has_a_steps_figures(header: Header) -> bool:
    training = dict(layout_of(tuple(header.keys)).training)
    return not _ONLY_OF_STEPS.isdisjoint(training) or "mean" in words_in(training.get("reward", ""))


def _garbled(fields: Fields) -> list[Item]:
    """Count the signals' cells that have digits and are no number. Any other text just means an absent value."""
    texts = (fields[key] for _, key in layout_of(tuple(fields)).training if isinstance(fields[key], str))
    return [UNPARSABLE for text in texts if not text.startswith("[") and any(map(str.isdigit, text))]


def _only_numbers(fields: Fields) -> Fields:
    """Keep the numbers. Text is read only for whether it marks the row as an evaluation."""
    if any(isinstance(value, str) for value in fields.values()):
        fields = {key: value for key, value in as_metrics(fields).items() if isinstance(value, float)}
    return fields
