"""Reading a tracker's database neither blocks nor changes it, and loses nothing to its commits."""

import os
import shutil
import subprocess
import sys
import time

import pytest
from msgspec import msgpack

from rollwatch.daemon.formats.files.catalogue import DATABASE_LAYOUTS
from rollwatch.daemon.sources.database import DatabaseFollower, database_at
from rollwatch.daemon.sources.stream_id import StreamId
from tests.support.trackers import Mlflow, Trackio

either = pytest.mark.parametrize("tracker", [Mlflow, Trackio])


def steps(first, last):
    return [(step, {"reward": 0.5}) for step in range(first, last + 1)]


def follower_of(path, tracker, name="a", cursor=b""):
    return DatabaseFollower(StreamId(str(path), part=f"{tracker.__name__.lower()}:id-{name}"), DATABASE_LAYOUTS, cursor)


def read_on(follower, most_bytes=2**20):
    """The steps that are new, and the cursor."""
    found = []
    while True:
        reading = follower.poll(most_bytes, time.time())
        assert reading.error is None
        for payload in reading.block.payloads if reading.block else ():
            found += [row[reading.block.kind == "mlflow"] for row in msgpack.decode(payload)[2]]
        if not reading.behind_bytes:
            return found, reading.cursor


def age(folder):
    for path in folder.iterdir():
        os.utime(path, (1e9, 1e9))


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


@either
def test_a_read_leaves_every_file_as_it_was_and_makes_none(tmp_path, tracker):
    database = tracker(tmp_path / "odd ?#%.db").begin("a").log("a", steps(1, 50))
    before, listed_at = contents(tmp_path), tmp_path.stat().st_mtime_ns
    assert read_on(follower_of(database.path, tracker), 100)[0] == [*range(1, 51)]
    assert (contents(tmp_path), tmp_path.stat().st_mtime_ns) == (before, listed_at)


@either
def test_a_writer_commits_in_the_middle_of_a_read_which_is_then_taken_again(tmp_path, tracker):
    database, seen = tracker(tmp_path / "runs.db").begin("a").log("a", steps(1, 500)), []

    def query(connection, _):
        rows = connection.execute("SELECT step FROM metrics")
        seen.append(rows.fetchone())
        if len(seen) == 1:
            database.log("a", steps(501, 1000))  # which fails if it must wait
        return 1 + len(rows.fetchall())

    assert (database_at(str(database.path), DATABASE_LAYOUTS).read(query), len(seen)) == (1000, 2)


@either
def test_no_row_is_lost_or_repeated_while_another_process_writes(tmp_path, tracker):
    database, found = tracker(tmp_path / "runs.db").begin("a").begin("b"), []
    script = f"""
import pathlib, time
from tests.support.trackers import {tracker.__name__} as Writer
Writer.TABLES = ""
writer = Writer(pathlib.Path({str(database.path)!r}))
for step in range(1, 301):
    writer.log("a", [(step, {{"reward": 0.5}})]).log("b", [(step, {{"x" * 500: 1}})] * 5)
"""
    with subprocess.Popen([sys.executable, "-c", script]) as writer:
        follower = follower_of(database.path, tracker)
        while writer.poll() is None:
            found += read_on(follower)[0]
            time.sleep(0.002)
    assert (writer.returncode, found + read_on(follower)[0]) == (0, [*range(1, 301)])


@pytest.mark.parametrize("suffixes", [("", "-wal", "-shm"), ("", "-wal")], ids=["killed", "copied"])
def test_rows_that_are_only_in_the_write_ahead_log_are_read(tmp_path, suffixes):
    database = Trackio(tmp_path / "live/runs.db").begin("a").log("a", steps(1, 5))
    (left := tmp_path / "left").mkdir()
    with database.connect() as dashboard:
        dashboard.execute("SELECT * FROM configs").fetchall()
        database.log("a", steps(6, 9))
        for suffix in suffixes:
            shutil.copy(f"{database.path}{suffix}", left)
    age(left)
    before = contents(left)
    assert read_on(follower_of(left / "runs.db", Trackio))[0] == [*range(1, 10)]
    assert contents(left) == before


def test_a_log_that_a_dashboard_keeps_open_is_followed(tmp_path):
    database = Trackio(tmp_path / "runs.db").begin("a")
    script = (
        "import sqlite3, sys; d = sqlite3.connect(sys.argv[1]); print(*d.execute('SELECT 1 FROM configs')); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script, database.path], **pipes) as dashboard:
        dashboard.stdout.readline()
        follower = follower_of(database.path, Trackio)
        for step in 1, 2:
            database.log("a", steps(step, step))
            os.utime(f"{database.path}-shm", (1e9, 1e9))
            assert read_on(follower)[0] == [step]
        dashboard.communicate(b"\n")


def test_a_commit_that_was_killed_halfway_is_not_read(tmp_path):
    database = Mlflow(tmp_path / "live/runs.db").begin("a").log("a", steps(1, 5))
    with database.connect() as writer:
        writer.execute("PRAGMA cache_size = 1")  # so that its pages spill into the file
        writer.executemany("INSERT INTO metrics VALUES ('reward', 1, 1, 'id-a', ?, 0)", [(n,) for n in range(5000)])
        left = shutil.copytree(tmp_path / "live", tmp_path / "left")
    age(left)
    before = contents(left)
    assert (read_on(follower_of(left / "runs.db", Mlflow))[0], len(before)) == ([1, 2, 3, 4, 5], 2)
    assert contents(left) == before


@either
def test_only_the_run_that_was_written_to_has_news(tmp_path, tracker):
    database = tracker(tmp_path / "runs.db").begin("a").log("a", steps(1, 5)).begin("b").log("b", steps(1, 5))
    followers = [follower_of(database.path, tracker, name) for name in "ab"]
    assert [read_on(one)[0] for one in followers] == [[1, 2, 3, 4, 5]] * 2
    database.log("b", steps(6, 6))
    assert [one.may_have_news(time.time()) for one in followers] == [False, True]


def test_a_cursor_finds_its_place_after_other_runs_are_purged(tmp_path):
    database = Mlflow(tmp_path / "runs.db").begin("old").log("old", steps(1, 50)).begin("a").log("a", steps(1, 20))
    _, cursor = read_on(follower_of(database.path, Mlflow))
    with database.connect() as connection:
        connection.executescript("DELETE FROM metrics WHERE run_uuid = 'id-old'; VACUUM")
    database.log("a", steps(21, 30))
    assert read_on(follower_of(database.path, Mlflow, cursor=cursor))[0] == [*range(21, 31)]


def test_a_database_is_no_file_by_which_a_stop_may_find_a_process():
    assert StreamId("/job/mlflow.db", part="mlflow:id-a").files() == []
