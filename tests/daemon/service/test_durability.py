import json
import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from rollwatch.daemon.cli.demo import toy_steps
from rollwatch.daemon.store.database import FILE_NAME
from tests.support.logs import append, collapsed, trl
from tests.support.processes import eventually, refused, rollwatch


def count_saved(daemon, rows, *parameters):
    with closing(sqlite3.connect(daemon.state_dir / FILE_NAME)) as database:
        return database.execute(f"SELECT count(*) FROM {rows}", parameters).fetchone()[0]


def test_kills_between_and_inside_lines_change_nothing(start_daemon, tmp_path, receiver):
    log, text = tmp_path / "train.log", "".join(toy_steps(60, collapse_step=30))
    daemon = start_daemon(log, "--webhook", receiver.url)
    third = len(text) // 3 + 1
    for start in range(0, len(text), third):
        append(log, text[start : start + third])
        daemon.read("train", text[: start + third].count("{'loss'") - 1)
        daemon.kill(), daemon.start()
    eventually(lambda: any(note["status"] == "resolved" for note in receiver.received))
    (unbroken,) = json.loads(rollwatch("report", "--json", log).stdout)["runs"]
    for key in "train_records", "signals", "windows", "totals", "alerts", "attempts", "state":
        assert daemon.runs()["train"][key] == unbroken[key]
    assert sorted({note["id"]: note["status"] for note in receiver.received}.values()) == ["firing", "resolved"]


def test_saved_lines_outlive_their_file_and_are_not_announced_again(start_daemon, tmp_path, receiver):
    daemon = start_daemon(log := tmp_path / "train.log", "--webhook", receiver.url)
    append(log, trl(1, 30) + collapsed(31, 60))
    eventually(lambda: receiver.received and daemon.metric("rollwatch_outbox_depth") == 0)
    append(log, collapsed(61, 62))
    before = daemon.read("train", 62)
    eventually(lambda: count_saved(daemon, "history WHERE last_number = ?", 62))
    daemon.kill(), log.unlink(), daemon.start()
    assert daemon.runs()["train"] == before
    assert (daemon.stop(), len(receiver.requests)) == (0, 1)


def test_a_second_daemon_is_kept_out(start_daemon, tmp_path):
    daemon = start_daemon(tmp_path / "a.log")
    assert "another rollwatch is using" in refused("b.log", "--state-dir", daemon.state_dir, "--listen", "127.0.0.1:0")


def test_state_goes_to_systemds_folder_or_else_to_xdg(monkeypatch):
    from rollwatch.daemon.store.database import default_state_dir

    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", "/xdg")
    assert default_state_dir() == Path("/xdg/rollwatch")
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/rollwatch:/other")
    assert default_state_dir() == Path("/var/lib/rollwatch")


def test_an_old_run_leaves_the_metrics_then_the_store_and_is_not_read_again(start_daemon, tmp_path):
    append(log := tmp_path / "train.log", trl(1, 30) + collapsed(31, 35))
    (config := tmp_path / "rollwatch.toml").write_text("limits = {idle_hours = 0.0002, retention_days = 1}")
    daemon = start_daemon(tmp_path, "--config", config)
    daemon.read("train", 35)
    eventually(lambda: daemon.metric("rollwatch_train_records_total") is None)
    assert daemon.runs()["train"]["state"] == "abandoned"
    config.write_text("limits = {retention_days = 0.00001}")
    daemon.stop(), daemon.start()
    eventually(lambda: not daemon.runs())
    config.write_text("")
    daemon.stop(), daemon.start()
    assert daemon.runs() == {}
    append(log, trl(36, 37))
    assert daemon.read("train", 2)["train_records"] == 2


def test_each_run_at_one_path_has_ids_of_its_own(start_daemon, tmp_path, receiver):
    """The same failure four times: new, after retirement, after the file was forgotten, and with new state."""
    log, failure = tmp_path / "train.log", trl(1, 30) + collapsed(31, 35)
    (config := tmp_path / "rollwatch.toml").write_text("limits = {retention_days = 0.00001}")
    daemon = start_daemon(tmp_path, "--webhook", receiver.url, "--config", config)
    append(log, failure), receiver.firing(1)
    eventually(lambda: not daemon.runs())
    append(log, failure), receiver.firing(2)
    log.unlink()
    eventually(lambda: not count_saved(daemon, "documents WHERE kind = 'run'"))
    append(log, failure), receiver.firing(3)
    daemon.stop(), start_daemon(tmp_path, "--webhook", receiver.url)
    assert len({note["incident"] for note in receiver.firing(4)}) == 4


JOURNALCTL = """\
#!{python}
import json, sys, time
if "--follow" not in sys.argv:
    sys.exit()
after = next((int(one.split("=")[1]) for one in sys.argv if one.startswith("--after-cursor=")), -1)
assert "--unit=trainer.service" in sys.argv
while True:
    for number, entry in enumerate(map(json.loads, open({entries!r}))):
        if number > after:
            after = number
            print(json.dumps({{"__CURSOR": str(number), "__REALTIME_TIMESTAMP": str(time.time_ns() // 1000), **entry}}), flush=True)
    time.sleep(0.05)
"""


def test_the_journal_is_resumed_by_cursor(start_daemon, tmp_path):
    """journald needs a booted systemd, so a script stands in for journalctl, and speaks its JSON."""
    entries, script = tmp_path / "entries", tmp_path / "journalctl"
    script.write_text(JOURNALCTL.format(python=sys.executable, entries=str(entries)))
    script.chmod(0o755)
    one, two, three = trl(1, 3).splitlines()
    first = [
        {"MESSAGE": one},
        {"MESSAGE": list(f"\r{two}".encode())},
        {"MESSAGE": three[:50], "_LINE_BREAK": "line-max"},
    ]
    append(entries, "".join(json.dumps(entry) + "\n" for entry in first))
    daemon = start_daemon("journald:trainer.service", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    daemon.read("trainer", 2)
    daemon.stop()
    append(entries, json.dumps({"MESSAGE": three[50:]}) + "\n")
    daemon.start()
    run = daemon.read("trainer", 3)
    assert (run["train_records"], run["attempts"], run["skipped"], daemon.stop()) == (3, 1, {}, 0)
