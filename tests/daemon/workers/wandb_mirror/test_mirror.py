import math

import pytest

from rollwatch.daemon.config.wandb import WandbSettings
from rollwatch.daemon.formats.files.wandb_mirror import WandbMirror
from rollwatch.daemon.workers.wandb_mirror import fetch
from rollwatch.daemon.workers.wandb_mirror.mirror import open_mirror, path_of
from rollwatch.processors.assembly.items import Ended, Plan, Row
from rollwatch.processors.events import Error, Settings

HEARTBEAT = 1_700_000_000.0
ROWS = [{"_step": step, "reward": step / 10} for step in range(4)]


def mirror_all(path):
    with open_mirror(path, HEARTBEAT) as mirror:
        for row in ROWS[mirror.step + 1 :]:
            mirror.add_row(row)
        if mirror.state != "finished":
            mirror.note_state("finished", HEARTBEAT)


def items_in(path):
    first, *lines = path.read_text().splitlines()
    reader = WandbMirror()
    assert reader.open(first) is not None
    return [item for line in lines for item in reader.read(line)]


def test_a_mirror_that_was_cut_at_any_byte_only_grows_and_gives_each_row_once(tmp_path):
    mirror_all(path := tmp_path / "run.mirror")
    whole = path.read_bytes()
    for size in range(whole.index(b"\n") + 1, len(whole) + 1):
        path.write_bytes(whole[:size])
        mirror_all(path)
        assert path.read_bytes().startswith(whole[:size])
        *rows, end = items_in(path)
        assert ([(row.step, row.fields["reward"]) for row in rows], end) == (
            [tuple(row.values()) for row in ROWS],
            Ended(),
        )


@pytest.mark.parametrize(
    "history", [[], ROWS[:3], [{"_step": 0, "reward": 0, "kl": None}, *ROWS[1:]]], ids=["empty", "cut", "exported"]
)
def test_a_history_that_lacks_rows_or_spells_them_otherwise_is_no_rewind(tmp_path, history):
    mirror_all(path := tmp_path / "run.mirror")
    before = path.read_bytes()
    with open_mirror(path, HEARTBEAT) as mirror:
        mirror.rewind(3, history)
    assert path.read_bytes() == before


def test_only_numbers_are_kept_and_the_file_is_dated_by_the_heartbeat(tmp_path):
    row = {"loss": "NaN", "kl": None, "text": "hi", "reward": {"mean": 0.5}, "table": {"_type": "table", "nrows": 8}}
    with open_mirror(path := tmp_path / "run.mirror", HEARTBEAT) as mirror:
        mirror.add_row({"_step": 0, **row})
    [read] = items_in(path)
    assert isinstance(read, Row)
    assert read.fields == {"loss": pytest.approx(math.nan, nan_ok=True), "reward/mean": 0.5}
    assert path.stat().st_mtime == HEARTBEAT


def test_a_config_gives_the_settings_and_the_total_but_no_secret(tmp_path):
    with open_mirror(path := tmp_path / "run.mirror", HEARTBEAT) as mirror:
        mirror.note_config({"max_steps": 150, "hub": {"token": "s3cret"}})
    assert items_in(path) == [Settings({"max_steps": "150", "hub.token": "[masked]"}), Plan(150)]
    assert "s3cret" not in path.read_text()


@pytest.mark.parametrize(
    ("wait", "causes", "silence"),
    [(1800, [], 3600), (20, [], 300), (4 * 3600, [], 0), (1800, [Error("exception", "main", "KeyError")], 0)],
    ids=["synced", "synced often", "resumed days later", "resumed after a traceback"],
)
def test_an_end_that_rows_have_followed_needs_a_silence_the_next_time(tmp_path, wait, causes, silence):
    with open_mirror(path := tmp_path / "run.mirror", HEARTBEAT) as mirror:
        mirror.add_row(ROWS[0])
        mirror.note_state("failed", HEARTBEAT, causes)
        assert mirror.doubted_until("failed") == 0
    with open_mirror(path, HEARTBEAT + wait) as mirror:
        mirror.add_row(ROWS[1])
    with open_mirror(path, HEARTBEAT + 2 * wait) as mirror:
        doubts = [mirror.doubted_until(state) for state in ("failed", "finished", "running")]
        assert doubts == [silence and HEARTBEAT + wait + silence, 0, 0]


@pytest.mark.parametrize(
    ("wait", "pause", "silence"), [(86400, 60, 2 * 86400), (60, 900, 1800)], ids=["synced daily", "slow steps"]
)
def test_an_offline_run_is_doubted_from_its_first_sync_and_then_by_its_own_pace(tmp_path, wait, pause, silence):
    with open_mirror(path := tmp_path / "run.mirror", HEARTBEAT) as mirror:
        mirror.add_row(ROWS[0] | {"_timestamp": HEARTBEAT - 30})
        mirror.note_sync()
    with open_mirror(path, HEARTBEAT + wait) as mirror:
        assert mirror.doubted_until("failed") == HEARTBEAT - 30 + 3 * 3600
        mirror.add_row(ROWS[1] | {"_timestamp": HEARTBEAT - 30 + pause})
        doubts = [mirror.doubted_until(state) for state in ("failed", "running", "finished")]
        assert doubts == [HEARTBEAT + wait + silence] * 2 + [0]
    assert [type(item) for item in items_in(path)] == [Row, Row]


def test_no_name_from_the_server_leads_out_of_the_folder(tmp_path):
    assert path_of(tmp_path, "../..", "../../x").resolve().parent.parent == tmp_path.resolve()


def test_no_minute_holds_more_than_its_allowance(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(fetch, "time", clock := Clock())
    pacer, times = fetch.Pace(), []
    for _ in range(12):
        pacer.pay(1, WandbSettings(requests_per_minute=5))
        times.append(clock.now)
        clock.now += 1
    assert times == [0, 1, 2, 3, 4, 60, 61, 62, 63, 64, 120, 121]
