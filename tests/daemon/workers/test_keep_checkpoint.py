import os
import shutil
import stat
from types import SimpleNamespace

import pytest

from rollwatch.daemon.workers import keep_checkpoint
from rollwatch.daemon.workers.keep_checkpoint import keep
from tests.support.folders import write

MIB = 2**20


@pytest.fixture
def checkpoint(tmp_path):
    for name in "a.bin", "actor/b.bin":
        write(tmp_path, f"out/checkpoint-5/{name}", b"A" * MIB)
        os.utime(tmp_path / "out/checkpoint-5" / name, (1e9, 1e9))
    return tmp_path / "out/checkpoint-5"


@pytest.fixture
def in_mid_copy(monkeypatch):
    """Has something happen once the first file has been copied."""
    copy, pending = keep_checkpoint._copy, []

    def copy_and_act(*arguments):
        copy(*arguments)
        while pending:
            pending.pop()()

    monkeypatch.setattr(keep_checkpoint, "_copy", copy_and_act)
    return pending.append


def test_a_copy_shares_nothing_with_the_trainers_files_and_replaces_no_earlier_one(checkpoint, tmp_path):
    weights = checkpoint / "a.bin"
    before, first = weights.stat(), keep(checkpoint, tmp_path / "safe", "job")
    assert (weights.stat().st_ctime_ns, weights.stat().st_nlink) == (before.st_ctime_ns, 1)
    weights.write_text("B"), os.utime(weights, (1e9, 1e9))
    second = keep(checkpoint, tmp_path / "safe", "job")
    assert [(one / "a.bin").read_text()[0] for one in (first, second)] == ["A", "B"]
    with pytest.raises(OSError, match="own folder"):
        keep(checkpoint, checkpoint.parent, "job")


def test_a_private_checkpoint_stays_private(checkpoint, tmp_path):
    checkpoint.chmod(0o700), (checkpoint / "a.bin").chmod(0o600)
    kept = keep(checkpoint, tmp_path / "safe", "job")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (kept, kept / "a.bin")] == [0o700, 0o600]


def test_a_copy_outlives_the_deletion_of_its_original(checkpoint, tmp_path, in_mid_copy):
    in_mid_copy(lambda: shutil.rmtree(checkpoint))
    assert (keep(checkpoint, tmp_path / "safe", "job") / "actor/b.bin").read_bytes() == b"A" * MIB


@pytest.mark.parametrize("name", ["a.bin", "actor/b.bin", "new.bin"])
def test_a_save_in_mid_copy_fails_it_and_leaves_nothing(checkpoint, tmp_path, in_mid_copy, name):
    in_mid_copy(lambda: (checkpoint / name).write_bytes(b"B" * MIB))
    with pytest.raises(OSError, match="written to while"):
        keep(checkpoint, tmp_path / "safe", "job")
    assert list((tmp_path / "safe").iterdir()) == []


def test_a_checkpoint_that_was_saved_over_after_it_was_chosen_is_not_kept(checkpoint, tmp_path):
    (checkpoint / "a.bin").write_bytes(b"B" * MIB)
    with pytest.raises(OSError, match="written again"):
        keep(checkpoint, tmp_path / "safe", "job", files_seen=2, seen_ns=10**18)


@pytest.mark.parametrize("goes", ["before", "in mid-copy"])
def test_a_copy_never_takes_the_room_for_the_trainers_next_save(checkpoint, tmp_path, monkeypatch, in_mid_copy, goes):
    disk = SimpleNamespace(free=(67 if goes == "before" else 68) * MIB)  # 64 to spare, 2 to copy and 2 for the next
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    in_mid_copy(lambda: setattr(disk, "free", 66 * MIB))
    with pytest.raises(OSError, match="for the trainer"):
        keep(checkpoint, tmp_path / "safe", "job")
    assert list((tmp_path / "safe").iterdir()) == []
