import gzip
import io
import json
import math
import pickle
import random
import sqlite3
import tarfile
import zipfile

import pytest
from msgspec import msgpack

from rollwatch.daemon.sources.framing import MAX_DOCUMENT_BYTES, MAX_LINE_BYTES, TOO_LONG, LineSplitter
from rollwatch.processors.events import Unreadable
from tests.support.files import in_pieces, read, rows_of
from tests.support.logs import items_of, trl

LOG = trl(1, 3).encode()


def zipped(name):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"\n" + LOG)
    return file.getvalue()


def tarred():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo("run.log")).size = len(LOG)
        archive.addfile(member, io.BytesIO(LOG))
    return file.getvalue()


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table metrics (step, key, value)")
    data = connection.serialize()
    connection.close()
    return data


BINARIES = {
    "gunzip": gzip.compress(LOG),
    "ZIP archive": zipped("run.log"),
    "tar archive": tarred(),
    "as CSV": zipped("[Content_Types].xml"),
    "checkpoint": zipped("model/data.pkl"),
    "SQLite": database(),
    "pickle": pickle.dumps("\n" + LOG.decode()),
    "PDF": b"%PDF-1.7\n" + LOG,
    "no byte-order mark": LOG.decode().encode("utf-16-be"),
    "binary file": b"\x07\x01\x02\x03" * 80 + b"\n" + LOG,
}


@pytest.mark.parametrize("size", [1, 10**6])
@pytest.mark.parametrize("says", BINARIES)
def test_a_binary_file_is_named_and_never_read_as_text(says, size):
    [item] = items_of(*in_pieces(BINARIES[says], size))
    assert isinstance(item, Unreadable) and says in item.reason


def test_the_report_gives_the_cause_and_the_remedy():
    run = read(BINARIES["as CSV"]).run
    [alert] = run.alerts
    assert (alert.rule, alert.advice, run.train_records) == ("unreadable", "Save its table as CSV.", 0)
    assert "spreadsheet" in alert.message


def test_random_bytes_are_binary():
    """But for the few that happen to begin with a line of text."""
    firsts = [items_of(random.Random(seed).randbytes(300))[:1] for seed in range(1000)]
    assert sum(isinstance(item, Unreadable) for first in firsts for item in first) >= 995


@pytest.mark.parametrize("size", [1, 10**6])
@pytest.mark.parametrize(
    "opening",
    [
        bytes(5000),
        b"started" + bytes(5000),
        b"one\0two\n",
        "训练开始 请稍候\n".encode("gbk") * 20,
        b"\b" * 99 + b"\x07\n",
        b"\n",
    ],
    ids=["copytruncate", "nfs", "one nul", "gbk", "backspaces", "blank"],
)
def test_odd_text_is_still_text(opening, size):
    assert len(rows_of(*in_pieces(opening + LOG, size))) == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_a_short_first_line_does_not_wait_for_more(encoding):
    assert LineSplitter().feed("Loading\n".encode(encoding)) == b"Loading\n"


@pytest.mark.parametrize("answer", ["\\boxed{", "}}"])
def test_a_document_is_whole_though_it_quotes_braces_that_do_not_pair(answer):
    document = json.dumps({"columns": ["output", "score"], "data": [[answer, math.nan], ["{}", 1]]}).encode()
    whole_at = [end for end in range(9, len(document) + 1) if _holding(document[:end]).holds_whole_document()]
    assert whole_at[-1] == len(document)
    assert answer != "\\boxed{" or whole_at == [len(document)]


def _holding(text):
    return LineSplitter(encoding="utf-8", partial=bytearray(text))


@pytest.mark.parametrize(("opening", "limit"), [(b'{"loss": "', MAX_LINE_BYTES), (b'{"cells": "', MAX_DOCUMENT_BYTES)])
def test_a_line_is_said_to_be_too_long_once_and_without_waiting_for_its_end(opening, limit):
    splitter, chunk = _holding(opening), b"x" * 2**22
    blocks = [splitter.feed(chunk) for _ in range(limit // len(chunk) + 1)]
    assert (any(blocks[:-2]), blocks[-2:]) == (False, [TOO_LONG + b"\n", b""])
    assert splitter.feed(b"x\nnext\n") + splitter.flush() == b"next\n"


def test_a_cursor_from_before_the_framers_goes_on():
    saved = msgpack.encode({"encoding": "utf-8", "codec_state": None, "partial": b"half a ", "dropping": False})
    assert msgpack.decode(saved, type=LineSplitter).feed(b"line\n") == b"half a line\n"
