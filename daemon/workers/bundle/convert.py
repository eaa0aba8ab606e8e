"""One task, from its source file to its files in staging. Runs in a pool process."""

import io
import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from numpy.lib import format as npy

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.workers.bundle.editor import Editor
from rollwatch.daemon.workers.bundle.json_files import Document, write_lines
from rollwatch.daemon.workers.bundle.ledger import Result
from rollwatch.daemon.workers.bundle.manifest import BLOCK_BYTES, Entry, Output, hash_file
from rollwatch.daemon.workers.bundle.plan import Recipe, Task
from rollwatch.daemon.workers.bundle.tokens import Tokenizer

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class _MeteredFile(io.FileIO):
    """Reports how far into the file reading has come. A second pass is not counted again."""

    def __init__(self, location: Path, advance: Callable[[int], None]) -> None:
        # The plan resolved every link, so one that is here now was put here since.
        super().__init__(location, opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW))
        self._advance = advance
        self.bytes_read = 0

    def readinto(self, buffer: "WriteableBuffer", /) -> int | None:
        count = super().readinto(buffer)
        news = max(self.tell() - self.bytes_read, 0)
        self.bytes_read += news
        self._advance(news)
        return count


def convert(staging: Path, tokenizers: Mapping[str, Tokenizer], task: Task, advance: Callable[[int], None]) -> Result:
    source, recipe = task.source, task.recipe
    if recipe is None:
        return Result([Entry(source.path, None, source.size_bytes, hash_file(source.location, advance))])

    tokenizer = tokenizers[recipe.tokenizer] if recipe.tokenizer else None
    metered = _MeteredFile(source.location, advance)
    rows: int | None = None
    with (
        io.BufferedReader(metered, BLOCK_BYTES) as file,
        Output(staging, task.target, compress=recipe.compresses) as output,
        Editor(source.path, recipe, tokenizer, staging) as editor,
    ):
        if recipe.format == "jsonl":
            rows = write_lines(file, output, editor)
        elif recipe.format == "json":
            rows = _write_document(file, output, editor, recipe)
        else:
            _copy(file, output, source.path, recipe)
            if recipe.format == "npz":
                rows = _count_array_rows(file, source.path, recipe.rule.rows)

    warnings = editor.warnings()
    if metered.bytes_read == 0:
        warnings.append(f"{source.path}: the file is empty")
    if recipe.format == "npz" and recipe.rule.rows and rows is None:
        warnings.append(f"{source.path}: no array `{recipe.rule.rows}`, so its rows are not counted")
    entry = output.entry(rows, editor.note(), metered.bytes_read)
    return Result([entry, *editor.list_entries()], editor.withheld, warnings)


def _write_document(file: BinaryIO, output: Output, editor: Editor, recipe: Recipe) -> int | None:
    """Write a JSON document. One that needs no change keeps its bytes, which takes a first pass to find out."""
    if not editor.always_rewrites:
        before = os.fstat(file.fileno())
        trial = Document(editor.rehearsal(), recipe.rule.rows, lambda _: None)
        trial.rewrite(file)
        file.seek(0)
        if not trial.changed:
            _copy(file, output, editor.path, recipe)
            if os.fstat(file.fileno()).st_ctime_ns != before.st_ctime_ns:
                raise UserError(f"{editor.path} changed between being checked and being copied; build again")
            return trial.rows
    document = Document(editor, recipe.rule.rows, output.write)
    document.rewrite(file)
    return document.rows


def _copy(file: BinaryIO, output: Output, path: str, recipe: Recipe) -> None:
    forbidden = [text.encode() for text in recipe.redact.forbid]
    overlap = max(map(len, forbidden), default=0)
    window = b""
    while block := file.read(BLOCK_BYTES):
        window = window[max(len(window) - overlap, 0) :] + block
        for text in forbidden:
            if text in window:
                raise UserError(f"{path} holds the forbidden text {text.decode()!r}; remove it or `exclude` the file")
        output.write(block)


def _count_array_rows(file: BinaryIO, path: str, array: str | None) -> int | None:
    """Count an array's rows from its header alone: no data is loaded, and nothing is unpickled."""
    try:
        with zipfile.ZipFile(file) as archive:
            if f"{array}.npy" not in archive.namelist():
                return None
            with archive.open(f"{array}.npy") as member:
                is_first_version = npy.read_magic(member) == (1, 0)
                shape, _, _ = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(member)
    except (zipfile.BadZipFile, ValueError) as error:
        raise UserError(f"{path} is not a whole .npz file ({error}); write it again or `exclude` it") from error
    return shape[0] if shape else None
