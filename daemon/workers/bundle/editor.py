"""Edits the rows of one JSON or JSON-lines file, and keeps the account that its manifest note gives."""

from contextlib import ExitStack
from pathlib import Path, PurePosixPath

from rollwatch.daemon.workers.bundle.manifest import Entry, Output
from rollwatch.daemon.workers.bundle.plan import Recipe
from rollwatch.daemon.workers.bundle.rows import Row, to_json, to_line
from rollwatch.daemon.workers.bundle.screen import Screen
from rollwatch.daemon.workers.bundle.tokens import TextAdder, Tokenizer


class Editor(ExitStack):
    """Edits one file's rows. Leaving the context closes the list of withheld rows, if one was begun."""

    def __init__(self, path: str, recipe: Recipe, tokenizer: Tokenizer | None, staging: Path | None) -> None:
        super().__init__()
        self.path = path
        self.screen = Screen(recipe)
        self.always_rewrites = recipe.rule.rewrite or tokenizer is not None
        self.withheld = 0
        self.half_written_line: int | None = None
        self._recipe = recipe
        self._staging = staging
        self._stem = PurePosixPath(path).stem
        self._text_adder = TextAdder(recipe.decode, tokenizer) if tokenizer else None
        self._withheld_list: Output | None = None

    def rehearsal(self) -> "Editor":
        """An editor that decides as this one would, but writes nothing and leaves this one's account alone."""
        return Editor(self.path, self._recipe, None, staging=None)

    def withholds(self, row: Row, index: int) -> bool:
        """Whether the row stays out. If so, it is now on the list beside its file."""
        source = self.screen.withheld_source(row.objects)
        if source is None or self._staging is None:
            return source is not None
        if self._withheld_list is None:
            path = PurePosixPath(self.path).with_name(f"{self._stem}_withheld.jsonl.gz")
            self._withheld_list = self.enter_context(Output(self._staging, str(path), compress=True))
        row_id = self.screen.public_id(row.value) if isinstance(row.value, dict) else None
        listing = {"row": index, "id": row_id, "source": source}
        text = to_json(listing)
        self.screen.check_text(text, listing)
        self._withheld_list.write(to_line(text))
        self.withheld += 1
        return True

    def edit(self, row: Row) -> bool:
        """Drop fields and add text. True if the row has to be written anew."""
        changed = self.screen.scrub(row)
        if self._text_adder and isinstance(row.value, dict):
            row.value = self._text_adder.add_to(row.value)
        return changed or self.always_rewrites

    def note(self) -> str:
        notes = [self._recipe.rule.note]
        if self.screen.redacted:
            notes.append(self._recipe.redact.note)
        if self._recipe.withhold and self.withheld:
            notes.append(self._fill(self._recipe.withhold.note))
        return "; ".join(dict.fromkeys(filter(None, [*notes, *self._repairs()])))

    def warnings(self) -> list[str]:
        faults = self._repairs()
        if self._text_adder and not self._text_adder.fields_seen:
            faults.append("no field that [decode] names was found, so no text was added")
        return [f"{self.path}: {fault}" for fault in faults]

    def list_entries(self) -> list[Entry]:
        if self._recipe.withhold is None or self._withheld_list is None:
            return []
        return [self._withheld_list.entry(self.withheld, self._fill(self._recipe.withhold.list_note))]

    def _repairs(self) -> list[str]:
        repairs = []
        if self.screen.non_finite:
            repairs.append(f"{self.screen.non_finite} NaN or Infinity written as null")
        if self.half_written_line:
            repairs.append(f"half-written line {self.half_written_line} left out")
        return repairs

    def _fill(self, note: str) -> str:
        return note.replace("{count}", str(self.withheld)).replace("{stem}", self._stem)
