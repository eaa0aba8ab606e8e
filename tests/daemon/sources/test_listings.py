import os
from types import SimpleNamespace

import pytest

from rollwatch.daemon.sources import listings
from rollwatch.daemon.sources.file import Follower


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(listings, "time", clock)
    monkeypatch.setattr(listings, "_versions", {})
    return clock


@pytest.fixture
def listed(monkeypatch):
    folders, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: folders.append(folder) or scandir(folder))
    return folders


def empty_logs(folder):
    paths = [folder / f"slurm-{job}.err" for job in range(50)]
    for path in paths:
        path.touch()
        os.utime(path, (1, 1))
    return {path: Follower(str(path)).poll(100, 0).cursor for path in paths}


def test_an_empty_log_costs_no_listing(tmp_path, listed):
    empty_logs(tmp_path)
    assert listed == []


@pytest.mark.parametrize(("change", "block"), [(os.unlink, b""), (lambda path: path.write_text("oops\n"), b"oops\n")])
def test_logs_that_changed_while_we_were_down_share_one_listing(tmp_path, clock, listed, change, block):
    cursors = empty_logs(tmp_path)
    for path in cursors:
        change(path)
    for path, cursor in cursors.items():
        assert Follower(str(path), cursor).poll(100, 0).block == block
        clock.now = 2
    assert len(listed) == 2  # the first was made too soon after a change to be kept


def test_a_kept_listing_ends_with_any_change_to_the_folder(tmp_path, clock):
    os.utime(tmp_path, (1, 1))
    for clock.now in 0, 2:
        assert listings.listing_of(str(tmp_path)).starting_with("a") == []
    (tmp_path / "a.log.1").touch()
    assert listings.listing_of(str(tmp_path)).starting_with("a") == ["a.log.1"]
