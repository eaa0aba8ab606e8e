import json
import os
import shutil
import sqlite3
import tarfile
from contextlib import closing

import pytest
from msgspec import msgpack

from rollwatch.daemon.store import stream_log
from rollwatch.daemon.store.database import FILE_NAME, Database
from rollwatch.daemon.store.migrations import MIGRATIONS
from rollwatch.processors.assembly.items import Ended, Row, Saved
from tests.support.comparing import FIXTURES, rounded
from tests.support.folders import void_caches
from tests.support.logs import append, collapsed
from tests.support.processes import Daemon, eventually
from tests.support.trainers import state_file


def test_a_state_file_of_version_1_opens_whole(version_1, tmp_path):
    expected = json.loads((FIXTURES / "state-v1.json").read_text())
    (config := tmp_path / "rollwatch.toml").write_text(
        "limits = {idle_hours = 1e6, retention_days = 1e6}\nrules.stall.enabled = false"
    )
    daemon = Daemon(tmp_path, expected["run"]["source"], "--config", config)
    try:
        run = daemon.runs()["train"]
        assert rounded(as_it_was(run, expected["run"])) == rounded(as_it_was(*[expected["run"]] * 2))
        assert [job["summary"] for job in daemon.jobs()] == expected["job_summaries"]
        assert daemon.json("/dashboard.json")["training_summary"]["train"] == expected["dashboard_summary"]
        assert daemon.events("notification_dropped")[0]["rule"] == "eos_collapse"
    finally:
        daemon.kill()


def test_an_upgrade_keeps_the_data_and_a_failed_one_changes_nothing(version_1):
    def failing(connection):
        connection.execute("DELETE FROM documents")
        connection.execute("DROP TABLE missing")

    with pytest.raises(Exception, match="no such table"):
        Database(version_1.parent, (*MIGRATIONS, failing))
    with closing(Database(version_1.parent, (*MIGRATIONS, lambda _: None))) as database:
        assert len(list(database.documents("run"))) == 1
    with closing(sqlite3.connect(version_1)) as upgraded:
        assert upgraded.execute("PRAGMA user_version").fetchone() == (len(MIGRATIONS) + 1,)


def edit_runs(path, edit):
    with closing(sqlite3.connect(path)) as database, database:
        for key, body in database.execute("SELECT key, body FROM documents WHERE kind = 'run'").fetchall():
            run = msgpack.decode(body)
            new_key = edit(key, run) or key
            database.execute(
                "UPDATE documents SET key = ?, body = ? WHERE key = ?", (new_key, msgpack.encode(run), key)
            )
            database.execute("UPDATE journal SET run = ? WHERE run = ?", (new_key, key))


@pytest.fixture
def start_upgraded(tmp_path, receiver):
    """Version 1 was killed with a notification unsent. Of its logs one was rotated, one overwritten and one deleted."""
    with tarfile.open(FIXTURES / "state-v1-with-logs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")

    def move_here(key, run):
        run["pattern"], path = os.fsencode(tmp_path / "logs"), tmp_path / "logs" / os.path.basename(key.decode())  # noqa: PTH119
        run["pipeline"]["source"] = str(path)
        return os.fsencode(path)

    edit_runs(tmp_path / "state" / FILE_NAME, move_here)
    daemons, env = [], {"ROLLWATCH_WEBHOOK_URL": receiver.url}

    def start():
        daemons.append(Daemon(tmp_path, tmp_path / "logs", "--config", tmp_path / "rollwatch.toml", env=env))
        return daemons[-1]

    yield start
    for daemon in daemons:
        daemon.kill()
        assert "Traceback" not in daemon.log_text()


def steps(daemon, run, key):
    return [(one["attempt"], one["steps"]) for one in daemon.json(f"/api/series?name={run}&key={key}")["series"][key]]


def through(first, last):
    return list(range(first, last + 1))


WORDING = "message", "headline", "verdict", "advice"


def as_it_was(value, old):
    """Without the fields that have been added since, or the wording of messages."""
    if isinstance(old, dict):
        return {key: as_it_was(value[key], old[key]) for key in old if key not in WORDING}
    return [as_it_was(*pair) for pair in zip(value, old, strict=True)] if isinstance(old, list) else value


def test_old_runs_keep_their_counts_and_nothing_is_sent_or_run_twice(start_upgraded, tmp_path, receiver):
    daemon, expected = start_upgraded(), json.loads((tmp_path / "runs.json").read_text())
    eventually(lambda: receiver.received and daemon.metric("rollwatch_outbox_depth") == 0)
    expected["collapsed"]["alerts"][1] |= {
        "record": 453,
        "step": 403,
    }  # its log is whole, and today's rule takes a record more
    for _ in range(2):
        assert rounded(as_it_was(daemon.runs(), expected)) == rounded(as_it_was(expected, expected))
        daemon.kill(), daemon.start()
    append(tmp_path / "logs/collapsed.log", '{"step": 424, "loss": 0.1, "reward": 0.0, "completions/mean_length": 1}\n')
    run = daemon.read("collapsed", 474)
    assert (run["train_records"], run["attempts"], run["health"]) == (474, 2, "critical")
    assert (len({note["id"] for note in receiver.received}), len(daemon.jobs())) == (1, 1)


def test_old_runs_keep_their_history_whatever_is_left_of_their_logs(start_upgraded):
    daemon = start_upgraded()
    assert steps(daemon, "deleted", "reward")[0][1][-128:] == through(273, 400)
    assert steps(daemon, "rotated", "reward")[0][1][-128:] == through(193, 320)
    series = daemon.json("/dashboard.json")["training_series"]
    assert (len(series["deleted"]["steps"]), len(series["overwritten"]["steps"])) == (400, 559)
    # Version 1 did not keep this key, but the whole of this log is still there.
    eventually(lambda: steps(daemon, "collapsed", "mine") == [(1, through(1, 100)), (2, through(51, 423))])


def test_a_stored_alert_whose_rule_is_gone_still_shows(start_upgraded, tmp_path):
    def rename(_, run):
        for alert in run["pipeline"]["run"]["book"]["alerts"]:
            alert["key"] = alert["rule"] = "gone_" + alert["rule"]

    edit_runs(tmp_path / "state" / FILE_NAME, rename)
    daemon = start_upgraded()
    eventually(lambda: "gone_eos_collapse" in daemon.runs()["collapsed"]["incidents"][0]["rules"])
    (alert,) = (one for one in daemon.runs()["collapsed"]["alerts"] if one["rule"] == "gone_eos_collapse")
    assert (alert["status"], "Answers collapsed" in alert["message"]) == ("resolved", True)
    assert len(daemon.runs()["collapsed"]["incidents"]) == 1
    assert daemon.metric("rollwatch_alert_firing", rule="gone_eos_collapse") == 0


def lose_the_memory(daemon):
    daemon.stop(), void_caches(daemon.state_dir), daemon.start()


def test_other_code_works_every_run_out_again_to_the_same(start_upgraded, tmp_path):
    daemon = start_upgraded()
    eventually(lambda: steps(daemon, "collapsed", "mine"))
    before = daemon.runs()
    shutil.rmtree(tmp_path / "logs")
    lose_the_memory(daemon)
    eventually(lambda: rounded(daemon.runs()) == rounded(before))


@pytest.mark.parametrize(
    ("header", "row", "runs"),
    [
        ("step,loss,reward\n", "{0},0.5,0.{0}\n", 1),
        ("step,key,value\n", "{0},loss,0.5\n{0},reward,0.{0}\n", 1),
        ('"Step","a - reward","b - reward"\n', "{0},0.{0},0.{0}\n", 2),
    ],
    ids=["wide", "long", "a panel of two runs"],
)
def test_a_table_is_followed_on_after_its_memory_is_lost(start_daemon, tmp_path, header, row, runs):
    def reach(step):
        eventually(lambda: [run["step"] for run in daemon.runs().values()] == [step] * runs)

    (table := tmp_path / "metrics.csv").write_text(header + "".join(map(row.format, through(1, 5))))
    daemon = start_daemon(table)
    reach(5)
    lose_the_memory(daemon)
    append(table, "".join(map(row.format, through(6, 8))))
    reach(8)
    for name in daemon.runs():
        assert steps(daemon, name, "reward") == [(1, through(1, 8))]


def test_a_new_checkpoint_gives_only_its_new_records_after_the_memory_is_lost(start_daemon, tmp_path):
    def save(step):
        (folder := tmp_path / f"out/checkpoint-{step}").mkdir(parents=True)
        (folder / "trainer_state.json").write_text(state_file(step, indent=2))

    save(4)
    daemon = start_daemon(tmp_path / "out")
    daemon.read("out", 4)
    lose_the_memory(daemon)
    save(8)
    eventually(lambda: daemon.runs()["out"]["step"] == 8)
    run = daemon.runs()["out"]
    assert (run["train_records"], run["attempts"], run["skipped"]) == (8, 1, {})


def test_a_state_file_of_version_2_opens_whole_and_its_queued_stop_is_dropped(tmp_path):
    """Version 2 was killed in the middle of a line, with one job running, and a stop and another job waiting."""
    with tarfile.open(FIXTURES / "state-v2-with-logs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")

    def move_here(_, run):
        for stream in run["streams"]:
            stream["path"] = stream["path"].replace(b"/runs", os.fsencode(tmp_path))
            stream["pattern"] = os.fsencode(tmp_path / "logs")

    edit_runs(tmp_path / "state" / FILE_NAME, move_here)
    (tmp_path / "go").touch()
    expected = json.loads((tmp_path / "runs.json").read_text())
    daemon = Daemon(tmp_path, tmp_path / "logs", "--config", tmp_path / "rollwatch.toml", cwd=tmp_path)
    try:
        eventually(lambda: all(job["finished_at"] for job in daemon.jobs()))
        # Its log is whole, so it is judged again, and today's fall begins where the reward first is 0.
        expected["collapsed"]["learning"] |= {
            "since_step": 31,
            "text": "Declining: reward fell from 0.998 to 0 since step 31.",
        }
        assert rounded(as_it_was(daemon.runs(), expected)) == rounded(as_it_was(expected, expected))
        assert {job["name"]: (job["status"], job["output"]) for job in daemon.jobs()} == {
            "slow": ("ok", ""),
            "stop": ("skipped", ""),
            "tell": ("ok", "out/checkpoint-20\n"),
        }
        append(tmp_path / "logs/collapsed.log", collapsed(41, 41)[100:])
        assert daemon.read("collapsed", 41)["skipped"] == {}
    finally:
        daemon.kill()


def test_rows_that_waited_for_their_turn_in_a_backlog_outlive_the_upgrade_and_their_log(tmp_path):
    with tarfile.open(FIXTURES / "state-v2-with-logs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    row = {"format": "verl", "fields": {"critic/score/mean": 0.5}, "rank": None, "size_bytes": 9, "meanings": []}
    held = [
        ("Row", row | {"step": 7, "is_certain": False}),
        ("Ended", {"when": "at_last_step", "step": 7, "is_certain": False}),
        ("Saved", {"step": 7, "path": None}),
        ("Ended", {"when": "after_training", "step": None, "is_certain": True}),
    ]

    def hold(_, run):
        run["memory"]["body"] = msgpack.encode({"streams": [{"held": held}]})

    edit_runs(tmp_path / "state" / FILE_NAME, hold)
    with closing(Database(tmp_path / "state")) as database:
        (read,) = database.reads(next(database.documents("stream"))[0], 0, 10**6).values()
    assert stream_log.unpack(read) == [
        Row("verl", {"critic/score/mean": 0.5}, 7, size_bytes=9, may_be_last=True),
        Saved(7),
        Ended("after_training", is_certain=True),
    ]
