"""The store by itself: failed commits, caches, the disk, and where its folder may lie."""

import asyncio
import errno
import os
import sqlite3
import threading
from contextlib import closing
from typing import get_args

import pytest
from msgspec import msgpack

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.store import cache, database, stream_log
from rollwatch.daemon.store.database import FILE_NAME, Changes, Database, default_state_dir
from rollwatch.daemon.store.store import Store
from rollwatch.processors.assembly import items


class FailingOnce(Database):
    def __init__(self, folder):
        super().__init__(folder)
        self.has_begun, self.may_fail = threading.Event(), threading.Event()

    def commit(self, changes):
        if self.has_begun.is_set():
            return super().commit(changes)
        self.has_begun.set()
        self.may_fail.wait()
        raise sqlite3.OperationalError("disk is full")


def test_changes_staged_during_a_failed_commit_are_kept(tmp_path):
    async def commit_twice(store):
        store.add_read("stream", 0, b"before")
        committing = asyncio.create_task(store.commit())
        await asyncio.to_thread(failing.has_begun.wait)
        store.add_read("stream", 1, b"during")
        failing.may_fail.set()
        await committing
        assert store.failure == "disk is full"
        await store.commit()

    with closing(Store(failing := FailingOnce(tmp_path))) as store:
        asyncio.run(commit_twice(store))
        assert failing.reads("stream", 0, 99) == {0: b"before", 1: b"during"}


def test_a_cache_from_other_code_is_not_used():
    assert cache.unpack(cache.pack([1]), list[int]) == [1]
    assert cache.unpack(bytes(len(cache.code_digest())) + msgpack.encode([1]), list[int]) is None


def test_every_row_and_mark_can_be_stored():
    assert {items.Row, items.Rows, *get_args(items.Mark)} <= set(stream_log.CODES.values())


@pytest.mark.parametrize("is_of_an_earlier_release", [False, True])
def test_the_disk_is_given_back(tmp_path, version_1, is_of_an_earlier_release):
    with closing(Database(version_1.parent if is_of_an_earlier_release else tmp_path / "new")) as opened:
        opened.commit(Changes(reads={"stream": {number: os.urandom(10**5) for number in range(100)}}))
        opened.commit(Changes(logs_removed={"stream"}))
        opened.give_back_space()
        assert sum(file.stat().st_size for file in opened.path.parent.iterdir()) < 10**6


@pytest.mark.parametrize(
    ("kind", "has_state", "stays"),
    [("ext4", False, True), ("nfs4", False, False), ("lustre", False, False), ("nfs4", True, True)],
)
def test_new_state_is_kept_off_a_network_home(tmp_path, monkeypatch, kind, has_state, stays):
    (usual := tmp_path / "my home/rollwatch").mkdir(parents=True)
    if has_state:
        (usual / FILE_NAME).touch()
    (mounts := tmp_path / "mounts").write_text(f"/dev/a / ext4 rw 0 0\nhost:/a {tmp_path}/my\\040home {kind} rw 0 0\n")
    monkeypatch.setenv("XDG_STATE_HOME", str(usual.parent))
    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    monkeypatch.setattr(database, "_LOCAL_FOLDER", tmp_path)
    assert default_state_dir(mounts) == (usual if stays else tmp_path / f"rollwatch-{os.geteuid()}")
    if not stays:
        default_state_dir(mounts).chmod(0o777)
        with pytest.raises(UserError, match="is not ours alone"):
            default_state_dir(mounts)


def test_a_file_system_without_locks_is_not_taken_for_a_second_daemon(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    with pytest.raises(UserError, match=r"cannot lock the state folder.*local disk"):
        Database(tmp_path)
