"""A saved notebook. Each cell that trained is an attempt, and each save brings every cell round again."""

from collections.abc import Iterator
from html.parser import HTMLParser
from itertools import accumulate, chain
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rollwatch.daemon.formats import mappings
from rollwatch.daemon.formats.base import UNPARSABLE
from rollwatch.daemon.formats.files.console import ConsoleErrors
from rollwatch.daemon.formats.prefilter import prefilter
from rollwatch.daemon.text import clean_text
from rollwatch.processors.assembly.batching import unbatched
from rollwatch.processors.assembly.items import Ended, Item, Plan, Row, Started
from rollwatch.processors.events import Fields, Rollouts, Unreadable
from rollwatch.processors.key_mapping.layout import layout_of, step_of

_HEADINGS = {"Step": "step", "Epoch": "epoch", "Training Loss": "loss", "Validation Loss": "eval_loss"}


class ProgressTable(Struct, frozen=True):
    done: int | None
    total: int | None
    rows: list[Fields]


def progress_table(html: str) -> ProgressTable | None:
    # A Trainer writes no marked section, and Python's parser raises on one that is malformed.
    if "<progress" not in html or "Training Loss" not in html or "<![" in html:
        return None
    page = _Page()
    page.feed(html)
    if not page.rows or "Training Loss" not in page.rows[0]:
        return None
    headings, *lines = page.rows
    evaluates = "Validation Loss" in headings
    keys = [_key_of(heading, evaluates=evaluates) for heading in headings]
    rows = (mappings.plain(dict(zip(keys, cells, strict=False))) for cells in lines)
    numbers = [{key: value for key, value in row.items() if isinstance(value, float)} for row in rows]
    return ProgressTable(_count(page.bar.get("value")), _count(page.bar.get("max")), numbers)


def _key_of(heading: str, *, evaluates: bool) -> str:
    """The key that the heading was made from. An evaluation's are capitalised, and have lost their prefix."""
    if heading in _HEADINGS:
        return _HEADINGS[heading]
    key = heading.replace(" / ", "/")
    return "eval_" + key.lower().replace(" ", "_") if evaluates and key[:1].isupper() else key


def _count(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) < 13 else None


class _Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.bar: dict[str, str | None] = {}
        self.rows: list[list[str]] = []
        self._cell: list[str] | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "progress":
            self.bar = self.bar or dict(attrs)  # a second one is an evaluation's
        elif tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self._cell = []

    def handle_data(self, data: str) -> None:
        if self._cell is not None:
            self._cell.append(data)

    def handle_endtag(self, tag: str) -> None:
        if tag in ("td", "th") and self._cell is not None and self.rows:
            self.rows[-1].append("".join(self._cell).strip())
            self._cell = None


_FORMAT = "notebook"
_MOST_TRAININGS = 256
MAX_CELL_CHARS = 16 * 2**20  # it holds all that a run printed
CELL_TOO_LARGE = Unreadable(
    f"A cell of this notebook holds over {MAX_CELL_CHARS // 2**20} MiB of text. Have the trainer log to a file."
)
_Text = str | list[str]


class _Output(Struct):
    text: _Text = ""
    data: dict[str, Any] = {}
    ename: str | None = None
    evalue: str = ""


class _Cell(Struct):
    outputs: list[_Output] = []


class _Training(Struct):
    rows: list[Row]
    plan: list[Item]
    ending: list[Item]
    samples: list[Rollouts] = []


class _Given(Struct, frozen=True):
    """How much of a training has been given. Cells move and are run again, so it is known by its rows alone."""

    rows: int
    digest: int  # of all but the last of them, which may have been drawn only in part
    ending: int
    samples: int = 0


class Notebook(Struct):
    from_last_save: list[_Given] = []
    in_this_save: list[_Given] = []
    has_table: bool = False
    rewarded_width: int = 0  # keys in a row of the latest training that had a reward

    def begin(self) -> None:
        self.from_last_save = [*self.from_last_save, *self.in_this_save][-_MOST_TRAININGS:]
        self.in_this_save, self.has_table, self.rewarded_width = [], False, 0

    def end(self) -> None:
        """What this save no longer holds has been cleared."""
        self.from_last_save = []

    def read_cell(self, value: Any) -> Iterator[Item]:
        try:
            cell = msgspec.convert(value, _Cell)
        except msgspec.ValidationError:
            yield UNPARSABLE
            return
        texts = (text for one in cell.outputs for text in (one.text, one.data.get("text/html")))
        if sum(len(_joined(text)) for text in texts) > MAX_CELL_CHARS:
            yield CELL_TOO_LARGE
            return
        for training in self._trainings_in(cell):
            if len(self.in_this_save) < _MOST_TRAININGS:
                yield from self._news_of(training)

    def _trainings_in(self, cell: _Cell) -> list[_Training]:
        """Where a cell both draws a table and prints its steps, the one that says more is read."""
        pages = (_joined(output.data.get("text/html")) for output in cell.outputs)
        drawn = [_drawn(table) for table in map(progress_table, pages) if table and table.rows]
        items = _items_in("".join(_joined(output.text) for output in cell.outputs))
        printed = _printed(items)
        if printed and not drawn and self._looks_back(printed):
            printed = None
        self.has_table |= bool(drawn)
        if printed and _width(printed) > max(map(_width, drawn), default=0):
            drawn = [replace(drawn[-1], rows=printed.rows) if drawn else printed]
        for last in drawn[-1:]:
            last.samples = [item for item in items if isinstance(item, Rollouts)]
            last.ending += (error for output in cell.outputs for error in _errors_in(output))
            self.rewarded_width = _width(last) if _gives("reward", last) else self.rewarded_width
        return drawn

    def _looks_back(self, printed: _Training) -> bool:
        """Whether a cell printed an earlier training's history, or a summary of it with fewer figures and no loss."""
        is_a_summary = _width(printed) < self.rewarded_width and not _gives("loss", printed)
        return is_a_summary or (self.has_table and _is_a_trainers_history(printed))

    def _news_of(self, training: _Training) -> Iterator[Item]:
        rows = training.rows
        digests = list(
            accumulate((ascii(row.fields).encode() for row in rows), lambda so_far, row: crc32(row, so_far), initial=0)
        )

        def digest_at(count: int) -> int:
            return digests[max(count - 1, 1)]

        beginnings = (one for one in self.from_last_save if one.rows <= len(rows) and one.digest == digest_at(one.rows))
        if given := max(beginnings, key=lambda one: one.rows, default=None):
            self.from_last_save.remove(given)
            yield from chain(_with_samples(training, given.rows, given.samples), training.ending[given.ending :])
        else:
            yield from (Started(), *training.plan, *_with_samples(training, 0, 0), *training.ending)
        self.in_this_save.append(_Given(len(rows), digest_at(len(rows)), len(training.ending), len(training.samples)))


def _with_samples(training: _Training, rows_given: int, samples_given: int) -> Iterator[Item]:
    """Yield the rest of its rows and samples. A notebook keeps the two apart, so the samples are spread evenly."""
    rows, samples = training.rows, training.samples
    for place in range(rows_given, len(rows)):
        due = max(len(samples) * (place + 1) // len(rows), samples_given)
        step = step_of(rows[place], layout_of(tuple(rows[place].fields), rows[place].meanings))
        yield from (replace(one, step=step) if one.step is None else one for one in samples[samples_given:due])
        yield rows[place]
        samples_given = due
    yield from samples[samples_given:]


def _joined(text: Any) -> str:
    return "".join(map(str, text)) if isinstance(text, list) else text if isinstance(text, str) else ""


def _drawn(table: ProgressTable) -> _Training:
    rows = [Row(_FORMAT, fields, is_certain=True) for fields in table.rows]
    has_finished = table.total and table.done == table.total
    return _Training(rows, [Plan(table.total)] if table.total else [], [Ended()] if has_finished else [])


def _items_in(text: str) -> list[Item]:
    """What a cell printed is a console log."""
    from rollwatch.daemon.formats.parser import Parser, ParserState  # which lists this format

    lines = text.replace("\r", "\n").replace("\0", "").rpartition("\n")[0]
    if not lines:
        return []
    parser = Parser(ParserState(at_start_of_file=False))
    return list(unbatched([*parser.parse(prefilter(f"{lines}\n".encode(errors="replace"))), *parser.pause()]))


def _printed(items: list[Item]) -> _Training | None:
    """Return the training that a cell printed. One row, or rows with no step, are a trial of some function."""
    rows = [item for item in items if isinstance(item, Row)]
    if sum(map(_is_a_step, rows)) < 2:
        return None
    plans: list[Item] = [item for item in items if isinstance(item, Plan)]
    ends: list[Item] = [item for item in items if isinstance(item, Ended)]
    return _Training(rows, plans, ends[:1])


def _is_a_step(row: Row) -> bool:
    layout = layout_of(tuple(row.fields), row.meanings)
    return bool(layout.defining) and (step_of(row, layout) is not None or "epoch" in row.fields)


def _is_a_trainers_history(printed: _Training) -> bool:
    """Whether it is `log_history`, printed afterwards. While it trains, a Trainer prints no step."""
    return all({"step", "epoch"} <= row.fields.keys() and row.format == "trainer" for row in printed.rows)


def _gives(signal: str, training: _Training) -> bool:
    return any(signal in layout_of(tuple(row.fields), row.meanings).defining for row in training.rows)


def _width(training: _Training) -> int:
    return max(len(row.fields) for row in training.rows)


def _errors_in(output: _Output) -> list[Item]:
    """Read an output's exception. One that reaches the notebook has ended its cell."""
    if output.ename is None:
        return []
    summary = clean_text(f"{output.ename}: {output.evalue}".partition("\n")[0])
    as_printed = f'Traceback (most recent call last):\n  File "cell", line 1, in <module>\n{summary}\n'
    return [replace(error, reach="process", where=None, traceback="") for error in ConsoleErrors().read(as_printed)[:1]]
