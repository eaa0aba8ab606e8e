import sqlite3
from contextlib import closing

import pytest
from msgspec import msgpack

from rollwatch.daemon.store.database import FILE_NAME, Database
from tests.support.logs import append, trl
from tests.support.processes import refused


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        ("PRAGMA user_version = 99", "has version 99"),
        ("PRAGMA application_id = 7", "some other program"),
        ("UPDATE documents SET body = x'c1' WHERE kind = 'run'", "is damaged"),
        ("UPDATE documents SET body = x'c1' WHERE kind = 'job'", "is damaged"),
        (lambda data: b"not a database" * 400, "is damaged"),
        (lambda data: data[: len(data) // 2], "is damaged"),
    ],
)
def test_a_newer_or_damaged_file_is_refused_and_left_untouched(version_1, damage, says):
    if callable(damage):
        version_1.write_bytes(damage(version_1.read_bytes()))
    else:
        with closing(sqlite3.connect(version_1)) as database, database:
            database.execute(damage)
    before = version_1.read_bytes()
    assert says in refused("train.log", "--state-dir", version_1.parent, "--listen", "127.0.0.1:0")
    assert version_1.read_bytes() == before


def spoil(state_file, kind, place, value):
    with closing(sqlite3.connect(state_file)) as database, database:
        (body,) = database.execute("SELECT body FROM documents WHERE kind = ?", (kind,)).fetchone()
        holder = run = msgpack.decode(body)
        for key in place[:-1]:
            holder = holder[key]
        holder[place[-1]] = value
        database.execute("UPDATE documents SET body = ? WHERE kind = ?", (msgpack.encode(run), kind))


BEFORE_THE_START = msgpack.encode({"current": {"mark": {"inode": 1, "offset": -5}}})


@pytest.mark.parametrize(
    ("version", "place", "value"),
    [
        (1, ["cursor"], b"\xc1"),
        (1, ["pipeline", "run", "signals"], None),
        (1, ["pipeline", "run", "life", "state"], "asleep"),
        (3, ["cursor"], b"\x93\x01"),
        (3, ["cursor"], BEFORE_THE_START),
        (3, ["members"], []),
        (3, ["members", 0, "stream"], "lost"),
        (3, ["ledger", "alerts"], []),
        (3, ["imported", "life", "records"], "many"),
    ],
)
def test_a_damaged_cursor_or_document_is_refused_in_one_line(version_1, version, place, value):
    if version == 3:
        Database(version_1.parent).close()
    spoil(version_1, "stream" if (version, place) == (3, ["cursor"]) else "run", place, value)
    before = version_1.read_bytes()
    assert "is damaged" in refused("train.log", "--state-dir", version_1.parent, "--listen", "127.0.0.1:0")
    assert version_1.read_bytes() == before


def test_a_damaged_history_is_reported_to_its_reader_and_the_run_is_still_watched(start_daemon, tmp_path):
    append(log := tmp_path / "train.log", trl(1, 3))
    daemon = start_daemon(log)
    daemon.read("train", 3), daemon.stop()
    with closing(sqlite3.connect(daemon.state_dir / FILE_NAME)) as database, database:
        database.execute("UPDATE history SET directory = x'78ff'")
    daemon.start()
    for step in range(4, 16):
        append(log, trl(step, step))
        daemon.read("train", step)
    status, body = daemon.get("/api/series?name=train&key=loss")
    assert (status, "is damaged" in body, daemon.get("/readyz")[0]) == (500, True, 200)
