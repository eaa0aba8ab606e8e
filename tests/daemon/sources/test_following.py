import errno
import os
import random
import shutil
from itertools import count
from pathlib import Path

import pytest

from rollwatch.daemon.sources import file
from rollwatch.daemon.sources.file import LATE_WRITE_SECONDS, SLOW_WRITE_SECONDS, Follower
from tests.support.logs import append

BANNER = "Loading the model; this banner is the same in every log.\n" * 30


class Tail:
    """A follower on a clock driven by hand."""

    def __init__(self, path):
        self.path, self.follower = path, Follower(str(path))
        self.now, self.cursor, self.text, self.error, self.lines_cut = 1000.0, b"", "", None, 0

    def poll(self, most_bytes=4096):
        self.now += 0.3
        reading = self.follower.poll(most_bytes, self.now)
        self.text += reading.block.decode()
        self.cursor, self.error, self.lines_cut = reading.cursor, reading.error, self.lines_cut + reading.lines_cut
        return reading

    def drain(self):
        quiet = 0
        while quiet < 5:
            reading = self.poll()
            quiet = 0 if reading.size_bytes or reading.behind_bytes else quiet + 1
        return self.text

    def restart(self):
        self.follower.close()
        self.follower = Follower(str(self.path), self.cursor)


@pytest.fixture
def tail(tmp_path):
    tail = Tail(tmp_path / "train.log")
    yield tail
    tail.follower.close()


def lines(name, number=50):
    return "".join(f"{name} line {n}\n" for n in range(number))


def rotate(path, *, copy=False):
    """As logrotate does it."""
    for number in range(len(list(path.parent.glob(f"{path.name}.*"))), 0, -1):
        path.with_name(f"{path.name}.{number}").rename(path.with_name(f"{path.name}.{number + 1}"))
    if copy:
        shutil.copy(path, f"{path}.1")
        os.truncate(path, 0)
    else:
        path.rename(f"{path}.1")


def test_a_file_that_appears_later_is_read_from_its_first_byte(tail):
    assert tail.drain() == ""
    append(tail.path, lines("a"))
    assert tail.drain() == lines("a")


def test_half_a_line_and_half_a_character_wait_across_a_restart(tail):
    append(tail.path, "one\ntwo 其".encode()[:-1])
    assert tail.drain() == "one\n"
    tail.restart()
    append(tail.path, "其\n".encode()[-2:])
    assert tail.drain() == "one\ntwo 其\n"


def test_a_whole_dict_needs_no_newline_and_is_not_read_twice(tail):
    append(tail.path, "{'loss': 1.0}")
    assert tail.drain() == "{'loss': 1.0}\n"
    append(tail.path, "\n{'loss': 2")
    assert tail.drain().split() == ["{'loss':", "1.0}"]


def test_late_writes_to_a_rotated_file_are_read(tail):
    with tail.path.open("w", buffering=1) as old:
        old.write(lines("a"))
        tail.drain()
        rotate(tail.path)
        append(tail.path, lines("b"))
        tail.drain()
        tail.restart()
        old.write(lines("late"))
    assert tail.drain() == lines("a") + lines("b") + lines("late")


def test_a_writer_that_moves_to_the_new_file_amid_a_poll_keeps_its_order(tail, monkeypatch):
    append(tail.path, lines("a"))
    tail.drain()
    rotate(tail.path)
    tail.path.touch()
    tail.drain()

    def move_and_open(path):
        monkeypatch.undo()
        append(tail.path.with_suffix(".log.1"), lines("last"))
        append(tail.path, lines("b"))
        return file.open_log(path)

    monkeypatch.setattr(file, "open_log", move_and_open)
    assert tail.drain() == lines("a") + lines("last") + lines("b")


@pytest.mark.parametrize("copy", [False, True], ids=["rename", "copytruncate"])
def test_rotations_while_we_were_down_lose_nothing(tail, copy):
    append(tail.path, lines("a"))
    tail.drain()
    tail.restart()
    for name in "bcd":
        append(tail.path, lines(name))
        rotate(tail.path, copy=copy)
    append(tail.path, lines("e"))
    assert tail.drain() == "".join(map(lines, "abcde"))


def test_rotations_from_before_we_began_are_left_alone(tail):
    append(tail.path, lines("old"))
    rotate(tail.path)
    os.utime(f"{tail.path}.1", (1, 1))
    append(tail.path, lines("a"))
    tail.drain()
    rotate(tail.path)
    append(tail.path, lines("b"))
    assert tail.drain() == lines("a") + lines("b")


def test_a_rotated_file_is_followed_by_one_with_the_same_content(tail):
    append(tail.path, lines("a"))
    tail.drain()
    rotate(tail.path)
    append(tail.path, lines("a"))
    assert tail.drain() == lines("a") * 2


@pytest.mark.parametrize("down", [False, True])
@pytest.mark.parametrize("delete", [False, True])
def test_a_new_log_with_the_same_banner_that_has_outgrown_our_place_is_read_whole(tail, delete, down):
    append(tail.path, BANNER + lines("a"))
    tail.drain()
    if down:
        tail.restart()
    if delete:
        tail.path.unlink()
    tail.path.write_text(BANNER + lines("b", 200))
    assert tail.drain() == BANNER + lines("a") + BANNER + lines("b", 200)


def test_lines_written_just_before_a_delete_are_read(tail):
    append(tail.path, lines("a"))
    tail.drain()
    append(tail.path, lines("b"))
    tail.path.unlink()
    append(tail.path, lines("c"))
    assert tail.drain() == "".join(map(lines, "abc"))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_file_rewritten_whole_gives_only_what_is_new(tail, in_place):
    append(tail.path, lines("a"))
    tail.drain()
    if in_place:
        tail.path.write_text("")
        tail.poll()
        tail.path.write_text(lines("a") + lines("b"))
    else:
        tail.path.with_name("draft").write_text(lines("a") + lines("b"))
        tail.path.with_name("draft").replace(tail.path)
    assert tail.drain() == lines("a") + lines("b")


def test_a_half_line_that_a_rename_ends_is_counted_once_its_end_can_no_longer_come(tail):
    append(tail.path, lines("a") + "step:9 - critic/sc")
    tail.drain()
    tail.path.rename(f"{tail.path}.1")
    tail.path.write_text(lines("b", 3))
    tail.drain()
    tail.now += SLOW_WRITE_SECONDS
    assert (tail.drain(), tail.lines_cut) == (lines("a") + lines("b", 3), 1)


@pytest.mark.parametrize(
    ("in_the_new_file", "is_deleted", "step_seconds"), [("", False, 7200), ("Reopened\n", False, 7200), ("", True, 900)]
)
def test_a_slow_writer_that_never_reopens_its_log_is_followed_through_many_rotations(
    tail, in_the_new_file, is_deleted, step_seconds
):
    with tail.path.open("a", buffering=1) as writer:
        for step in range(20):
            writer.write(f"step {step}\n")
            assert tail.follower.may_have_news(tail.now)
            assert tail.drain().endswith(f"step {step}\n")
            tail.path.unlink() if is_deleted else rotate(tail.path)
            tail.path.write_text(in_the_new_file)
            tail.drain()
            tail.now += step_seconds
            tail.drain()
            assert not tail.follower.may_have_news(tail.now)


def test_each_rotated_file_is_overtaken_once_and_is_late_from_then_on(tail):
    append(tail.path, lines("a"))
    tail.drain()
    inode = tail.path.stat().st_ino
    rotate(tail.path)
    tail.path.touch()
    tail.drain()
    seen = []
    for path in (old := Path(f"{tail.path}.1")), tail.path, old, tail.path:
        append(path, "one more\n")
        reading = tail.poll()
        seen.append((reading.overtakes, reading.late_file))
        tail.restart()
    assert seen == [((), None), ((inode,), None), ((), inode), ((), None)]


def test_rotated_files_are_let_go_when_they_are_many_or_deleted(tail):
    def held():
        return len(list(Path("/dev/fd").iterdir())) - at_first

    at_first = len(list(Path("/dev/fd").iterdir()))
    for number in range(30):
        append(tail.path, lines(number))
        tail.drain()
        rotate(tail.path)
        tail.now += LATE_WRITE_SECONDS
    append(tail.path, lines(30))
    tail.drain()
    assert held() == 9
    for path in tail.path.parent.glob("train.log.*"):
        path.unlink()
    tail.now += LATE_WRITE_SECONDS
    assert (tail.drain(), held()) == ("".join(map(lines, range(31))), 1)


def test_a_half_line_that_truncation_ends_is_counted_and_glued_to_nothing(tail):
    append(tail.path, lines("a") + "step:9 - critic/sc")
    tail.drain()
    tail.path.write_text(lines("b", 3))
    assert (tail.drain(), tail.lines_cut) == (lines("a") + lines("b", 3), 1)


def test_a_writer_that_does_not_append_leaves_a_gap_that_is_passed(tail):
    with tail.path.open("w", buffering=1) as writer:
        writer.write(lines("a", 2000))
        tail.drain()
        rotate(tail.path, copy=True)
        writer.write(lines("b"))
    assert tail.drain().split() == (lines("a", 2000) + lines("b")).split()


def test_nuls_that_turn_into_data_are_read_again(tail):
    append(tail.path, "one\n" + "\0" * 32 + "three\n")
    tail.poll(), tail.poll()
    with tail.path.open("r+") as file:
        file.seek(4)
        file.write("2" * 31 + "\n")
    assert tail.drain().split() == ["one", "2" * 31, "three"]


@pytest.mark.parametrize(("call", "code"), [("pread", errno.ESTALE), ("open", errno.EACCES)])
def test_reading_resumes_after_an_error(tail, monkeypatch, call, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    append(tail.path, lines("a"))
    tail.drain()
    tail.restart()
    append(tail.path, lines("b"))
    with monkeypatch.context() as patch:
        patch.setattr(os, call, fail)  # root ignores permissions, and no test can mount NFS
        assert (tail.drain(), tail.error) == (lines("a"), os.strerror(code))
    assert (tail.drain(), tail.error) == (lines("a") + lines("b"), None)


def test_a_fifo_is_refused_and_does_not_block(tail):
    os.mkfifo(tail.path)
    tail.drain()
    assert tail.error == "it is not a regular file"


def test_a_deleted_file_is_let_go(tail):
    append(tail.path, lines("a"))
    tail.drain()
    held = len(list(Path("/dev/fd").iterdir()))
    tail.path.unlink()
    tail.now += LATE_WRITE_SECONDS
    tail.drain()
    assert len(list(Path("/dev/fd").iterdir())) == held - 1


@pytest.mark.parametrize("seed", range(150))
def test_random_writes_rotations_truncations_and_restarts_equal_a_plain_replay(tail, seed):
    rng, numbers, written, unfinished = random.Random(seed), count(), "", ""
    clock = count(1_700_000_000)

    def write(text):
        nonlocal written
        append(tail.path, text)
        os.utime(tail.path, (moment := next(clock), moment))
        written += text

    for _ in range(60):
        action = rng.choices(
            ["write", "poll", "restart", "rename", "copytruncate", "truncate", "recreate"], [8, 6, 2, 1, 1, 1, 1]
        )[0]
        if action == "write" or not written:
            text = unfinished + "".join(
                f"record {next(numbers)} {'é' * rng.randrange(40)}\n" for _ in range(rng.randint(1, 60))
            )
            cut = len(text) - rng.randrange(8)
            write(text[:cut])
            unfinished = text[cut:]
            if len(written) == cut:
                tail.poll()
        elif action == "poll":
            tail.poll(rng.choice([7, 300, 5000]))
        elif action == "restart":
            tail.restart()
        elif action == "copytruncate":
            rotate(tail.path, copy=True)
            os.utime(f"{tail.path}.1", (moment := next(clock), moment))
            write(unfinished + f"{next(numbers):05} after\n")
            unfinished = ""
        else:
            write(unfinished)
            unfinished = ""
            if action == "rename":
                rotate(tail.path)
            else:
                tail.drain()  # bytes destroyed unread are beyond any tailer
                tail.path.unlink() if action == "recreate" else os.truncate(tail.path, 0)
            write(BANNER + f"attempt {next(numbers)}\n")
            if action != "rename":
                tail.drain()
    write(unfinished)
    assert tail.drain() == written


@pytest.mark.parametrize("change", ["none", "grown", "rewritten with its old time", "half a line"])
def test_after_a_restart_only_a_file_that_may_have_changed_is_read(tmp_path, change):
    (path := tmp_path / "a.log").write_text("one\ntw" if change == "half a line" else "one\n")
    os.utime(path, ns=(10**9, 10**9))
    tail = Tail(path)
    tail.now = path.stat().st_ctime - (60 if change.startswith("rewritten") else -1)
    tail.drain(), tail.restart()
    if change == "grown":
        append(path, "two\n")
    assert tail.follower.may_have_news(tail.now + 100) == (change != "none")
    append(path, "three\n")
    assert tail.follower.may_have_news(tail.now + 101)
