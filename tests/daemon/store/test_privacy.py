"""The state file is for the daemon's user alone, and holds no secret from a log."""

import os
import stat

import pytest
from msgspec import msgpack

from rollwatch.daemon.sources.binary import Frames
from rollwatch.daemon.sources.file import Follower
from rollwatch.daemon.store import stream_log
from rollwatch.daemon.store.database import FILE_NAME, Changes, Database
from tests.support.files import event_file, history, parquet, tfrecord, wandb_file
from tests.support.logs import Watch, append, trl

TOKEN = "hf_" + "aB3dE" * 7
LINES = f"a first line\ntwo é\U0001f600 {TOKEN} three\r\nfour\n"


@pytest.mark.parametrize("history_of_the_file", ["new", "left open by an earlier release", "deleted and restored"])
def test_nobody_else_can_read_it_in_a_folder_that_is_open(tmp_path, history_of_the_file):
    umask = os.umask(0o022)
    try:
        database = Database(tmp_path)
        if history_of_the_file == "deleted and restored":
            database.path.unlink(), database.restore_if_deleted()
        elif history_of_the_file != "new":
            database.close(), database.path.chmod(0o644)
            database = Database(tmp_path)
        database.commit(Changes({("setting", "key"): b"\xc0"}))
        modes = [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob(f"{FILE_NAME}*")]
        database.close()
    finally:
        os.umask(umask)
    assert modes == [0o600] * 3


FILES = {
    "UTF-8": lambda: LINES.encode(),
    "UTF-16": lambda: LINES.encode("utf-16"),
    "UTF-32": lambda: LINES.encode("utf-32"),
    "TensorBoard": lambda: event_file() + tfrecord(f"text {TOKEN} text".encode()) * 2,
    "W&B": lambda: wandb_file(history(0, {"a": 1}), history(1, {"note": f"{TOKEN} " * 2500}), history(2, {"a": 2})),
    "Parquet": lambda: parquet([{"completion": f"text {TOKEN} text"}]),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_cursor_holds_no_unfinished_input_and_a_restart_anywhere_loses_none(tmp_path, kind):
    def read(pieces):
        (path := tmp_path / str(len(pieces))).touch()
        cursor, got = b"", []
        for piece in pieces:
            append(path, piece)
            follower = Follower(str(path), cursor)
            readings = [follower.poll(2**20, now) for now in (1.0, 3.0)]  # NULs at the end are read on the second look
            follower.close()
            cursor = readings[-1].cursor
            assert TOKEN[:8].encode() not in cursor
            for block in (one.block for one in readings):
                got += block.payloads + [None] * block.damaged if isinstance(block, Frames) else block.splitlines()
        return got

    data = FILES[kind]()
    size = 1 + len(data) // 200
    assert read([data[start : start + size] for start in range(0, len(data), size)]) == read([data]) != []


def test_a_line_that_began_in_a_rotated_copy_is_masked_and_is_finished_after_a_restart(tmp_path):
    append(log := tmp_path / "train.log", f"one\nusing {TOKEN} and")
    follower = Follower(str(log))
    follower.poll(4096, 1.0)
    log.with_name("train.log.1").write_bytes(log.read_bytes()), log.write_text(" more")
    cursors = [follower.poll(4096, now).cursor for now in range(2, 9)]
    follower.close(), append(log, "\n")
    follower = Follower(str(log), cursors[-1])
    assert follower.poll(4096, 10.0).block == b"using [masked] and more\n"
    assert not any(TOKEN.encode() in cursor for cursor in cursors)
    follower.close()


@pytest.mark.parametrize(
    "text",
    [
        f'{{\n "log_history": [\n  {{\n   "note": "{TOKEN}",\n',
        f'step,loss,note\n1,0.5,"{TOKEN}\n',
        f'{{"step": 1, "output": "{TOKEN}", "score": 1}}\n',
        trl(1, 2) + f"{{'loss': 0.5,\n 'note': '{TOKEN}',\n",
        f"TrainingArguments(\nhub_token={TOKEN},\n",
    ],
    ids=["a JSON entry", "a table's cell", "a step's rollouts", "a dict", "a config"],
)
def test_what_a_format_holds_back_is_stored_masked(text):
    watch = Watch(text).pause()
    held = Watch(text).ingests[0].state.masked()
    stored = [msgpack.encode(held), *(msgpack.encode(stream_log.unpack(body)) for body in watch.logs[0])]
    assert TOKEN.encode() not in b"".join(stored)
