"""journald needs a booted systemd, so a script stands in for journalctl."""

import asyncio
import json
import os

import pytest

from rollwatch.daemon.sources.pipes import JournalSource


def entry(message, cursor="s=1", **others):
    fields = {"__CURSOR": cursor, "__REALTIME_TIMESTAMP": "1700000000000000", "MESSAGE": message}
    return json.dumps(fields | others).encode() + b"\n"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Every reading, up to the one which says that journalctl has ended."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    async def read_all(cursor):
        source = JournalSource("journald-user:trainer", cursor)
        readings = [await source.read(2**18)]
        while not readings[-1].error:
            readings.append(await source.read(2**18))
        await source.close()
        return readings

    def follow(printed, cursor=b"", then=""):
        (tmp_path / "printed").write_bytes(printed)
        script = tmp_path / "journalctl"
        script.write_text(f'#!/bin/sh\ncd "{tmp_path}"\necho "$@" >options\ncat printed\n{then}\n')
        script.chmod(0o755)
        return asyncio.run(read_all(cursor))

    return follow


def test_a_cursor_is_followed_across_boots_and_a_first_start_keeps_to_this_one(follow, tmp_path, monkeypatch):
    (tmp_path / "machine-id").write_text("0123abcd\n")
    monkeypatch.setattr("rollwatch.daemon.sources.pipes._MACHINE_ID", tmp_path / "machine-id")
    *_, last, _ = follow(entry("one", "s=1;b=old"))
    assert "--merge" not in (tmp_path / "options").read_text()
    follow(b"", last.cursor)
    assert "--merge --after-cursor=s=1;b=old _MACHINE_ID=0123abcd" in (tmp_path / "options").read_text()


@pytest.mark.parametrize(
    ("printed", "text", "unreadable"),
    [
        (entry(["a", [98, 255]]), b"a\nb\xff\n", 0),
        (entry(None) + b"\n", b"\n", 0),
        (entry("a", _LINE_BREAK=["eof", "nul"]), b"a\n", 0),
        (entry("a").replace(b'"a"', b'"\xff"'), "\ufffd\n".encode(), 0),
        (entry([256]) + entry([1, "a"]) + entry([[[1]]]) + entry({}) + entry("\ud800"), b"", 5),
        (entry("a", "s\0") + entry("a", "s" * 10**4) + entry("a", __REALTIME_TIMESTAMP=10**400), b"", 3),
        (b"-- No entries --\n[]\n\xff\n" + b'{"MESSAGE":' + b"[" * 10**5 + b"\n", b"", 4),
    ],
    ids=range(7),
)
def test_an_odd_entry_costs_at_most_itself(follow, printed, text, unreadable):
    readings = follow(printed + entry("next"))
    assert b"".join(reading.block for reading in readings) == text + b"next\n"
    assert sum(reading.lines_cut for reading in readings) == unreadable


def test_its_last_complaint_is_the_error_however_much_it_says(follow):
    readings = follow(b"", then="yes noise | head -n 100000 >&2; echo Failed to seek >&2; exit 1")
    assert readings[-1].error == "journalctl exited with status 1: Failed to seek"


def test_one_that_closes_its_output_and_lingers_is_ended(follow):
    assert follow(b"", then="exec sleep 600 >&-")[-1].error == "journalctl exited with status -9"
