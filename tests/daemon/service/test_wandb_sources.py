"""The daemon on the W&B service, with the real client and a stand-in for the server."""

import json
import os
import signal
import time
from http import HTTPStatus
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.daemon.workers.wandb_check.standin import StoredRun, trl_history, wandb_standin
from tests.support.files import parquet
from tests.support.logs import TRACEBACK
from tests.support.processes import eventually, refused, rollwatch

HOUR = 3600


@pytest.fixture
def server():
    with wandb_standin() as server:
        yield server


@pytest.fixture
def watch(server, start_daemon, receiver, tmp_path):
    def start(*settings):
        lines = ["wandb.poll_seconds = 0.2", "wandb.requests_per_minute = 100000", *settings]
        (config := tmp_path / "config.toml").write_text("\n".join(lines))
        return start_daemon("wandb:team/agents", "--config", config, "--webhook", receiver.url, env=server.env)

    return start


def after_polls(server, count):
    wanted = server.operations.count("Runs") + count
    eventually(lambda: server.operations.count("Runs") >= wanted)


def firing(run):
    return [alert["rule"] for alert in run["alerts"] if alert["ending"] is None]


def children_of(daemon):
    tasks = Path(f"/proc/{daemon.process.pid}/task")
    return [int(pid) for task in tasks.iterdir() for pid in (task / "children").read_text().split()]


def test_only_what_is_new_is_fetched_and_only_what_is_news_is_sent(server, watch, receiver):
    yesterday = time.time() - 20 * HOUR
    old = StoredRun(
        "old", trl_history(1, 30), id="a", state="crashed", created_at=yesterday - HOUR, heartbeat=yesterday
    )
    resumed = StoredRun("live", trl_history(31, 40), id="b", state="running", created_at=yesterday)
    ancient = StoredRun("ancient", trl_history(1, 5), id="c", created_at=1e9, heartbeat=1e9)
    just_now = StoredRun("just-now", trl_history(1, 5), id="e", state="failed", created_at=yesterday)
    server.runs = [ancient, old, just_now, resumed]
    daemon = watch()
    assert daemon.read("old", 30)["last_event_at"] == int(yesterday)
    assert daemon.read("live", 10)["sources"] == ["wandb:team/agents/b"]

    after_polls(server, 1)
    asked = len(server.operations)
    after_polls(server, 3)
    assert set(server.operations[asked:]) == {"Runs"}

    resumed.rows, resumed.state = trl_history(31, 45), "failed"
    server.runs.append(StoredRun("live", trl_history(1, 3), id="d", state="running", created_at=time.time() + 1))
    daemon.read("live-d", 3)
    eventually(lambda: receiver.received)
    server.runs.pop()
    eventually(lambda: daemon.runs()["live-d"]["state"] == "stopped")
    assert [(one["run"], one["rule"]) for one in receiver.received] == [("live", "crash")]
    assert {name: run["train_records"] for name, run in daemon.runs().items()} == {
        "old": 30,
        "just-now": 5,
        "live": 15,
        "live-d": 3,
    }
    fetched_again = {row for row in server.rows_served if server.rows_served.count(row) > 1}
    assert fetched_again <= {("b", 3 * 31), ("b", 3 * 40 + 2), ("b", 3 * 45 + 2)}  # the first row and the latest
    workers = children_of(daemon)
    assert (daemon.stop(), [pid for pid in workers if Path(f"/proc/{pid}").exists()]) == (0, [])


def test_an_outage_is_unreadable_and_only_silence_that_wandb_confirms_is_a_stall(server, watch):
    run = StoredRun("live", trl_history(1, 10), state="running")
    server.runs = [run, StoredRun("done", trl_history(1, 10), id="done")]

    def train(_):
        run.rows, run.heartbeat = trl_history(1, len(run.rows) // 3 + 1), time.time()

    server.on_request = train
    daemon = watch("rules.stall.seconds = 4")
    daemon.read("live", 20)

    server.on_request, server.refusals = lambda _: None, {"Runs": HTTPStatus.FORBIDDEN}
    eventually(lambda: firing(daemon.runs()["live"]) == ["unreadable"])
    eventually(lambda: time.time() - daemon.runs()["live"]["last_event_at"] > 6)
    assert "W&B" in daemon.runs()["live"]["verdict"]
    assert (daemon.metric("rollwatch_sources_unreadable"), daemon.runs()["done"]["alerts"]) == (1, [])

    daemon.kill()
    server.on_request, server.refusals = train, {}
    daemon.start()
    eventually(lambda: firing(daemon.runs()["live"]) == [])
    assert [alert["rule"] for alert in daemon.runs()["live"]["alerts"]] == ["unreadable"]

    server.on_request = lambda _: None
    eventually(lambda: firing(daemon.runs()["live"]) == ["stall"])


def test_a_kill_of_either_process_in_mid_fetch_loses_and_doubles_nothing(server, watch):
    server.runs = [StoredRun("long", trl_history(1, 1500))]

    def fall_silent_at(page):
        def count(operation):
            server.silent_on = "HistoryPage" if server.operations.count("HistoryPage") == page else None

        server.fell_silent.clear()
        server.on_request = count

    fall_silent_at(2)
    daemon = watch()
    assert server.fell_silent.wait(60)
    fall_silent_at(4)
    [worker] = children_of(daemon)
    os.kill(worker, signal.SIGKILL)
    assert server.fell_silent.wait(60)
    daemon.kill()
    daemon.start()

    eventually(lambda: daemon.runs().get("long", {}).get("state") == "finished")
    [series] = daemon.json("/api/series?name=long&key=reward")["series"]["reward"]
    assert (series["steps"], daemon.runs()["long"]["skipped"]) == (list(range(1, 1501)), {})


def test_one_run_that_cannot_be_fetched_holds_up_no_other_and_the_limit_is_kept(server, watch):
    server.runs = [StoredRun(f"run{n}", trl_history(1, 2), id=f"id{n}", state="running") for n in range(14)]
    daemon = watch("limits.runs = 12")
    eventually(lambda: daemon.events("runs_refused"))
    assert daemon.runs().keys() == {f"run{n}" for n in range(2, 14)}

    server.broken_runs = {"id13"}
    for run in server.runs:
        run.rows = trl_history(1, 3)
    daemon.read("run2", 3)
    eventually(lambda: firing(daemon.runs()["run13"]) == ["unreadable"])
    assert [name for name, run in daemon.runs().items() if run["alerts"]] == ["run13"]


def test_a_mirror_goes_with_its_run_and_is_not_fetched_again(server, watch):
    run = StoredRun("run", trl_history(1, 5), heartbeat=time.time() + HOUR)
    server.runs = [run]
    server.on_request = lambda operation: (
        operation == "Runs" and not server.rows_served and setattr(run, "heartbeat", time.time())
    )
    daemon = watch(f"limits.retention_days = {4 / 86400:.8f}")
    eventually(lambda: daemon.events("run_retired"))
    eventually(lambda: not list(daemon.state_dir.rglob("*.mirror")))
    after_polls(server, 3)
    assert (daemon.runs(), len(server.rows_served)) == ({}, 15)


def steps_of(daemon, name):
    return [one["steps"] for one in daemon.json(f"/api/series?name={name}&key=reward")["series"]["reward"]]


def with_features(*numbers):
    """A config as the client sends it. It notes 4 if it logs offline, 76 once synced, and 2 once `finish` is called."""
    return {"_wandb": {"t": {"3": [*numbers, 16]}}}


def test_a_periodic_sync_is_no_crash_and_no_stall_but_a_traceback_is_believed_at_once(server, watch, receiver):
    run = StoredRun("synced", trl_history(1, 10), "a", "failed", config=with_features(4), created_at=time.time() + HOUR)
    server.runs = [run, unmarked := replace(run, name="unmarked", id="b", config={})]
    daemon = watch("rules.stall.seconds = 2", "rules.stall.gaps = 0.1")
    assert receiver.firing(1)[0]["run"] == "unmarked"
    for last in 20, 30:
        for one in server.runs:
            one.rows, one.heartbeat = trl_history(1, last), time.time()
        daemon.read("synced", last)
        daemon.read("unmarked", last)
    run.state = "running"  # the next sync has begun
    eventually(lambda: time.time() - daemon.runs()["synced"]["last_event_at"] > 4)
    seen = {name: (one["state"], one["attempts"], len(one["alerts"])) for name, one in daemon.runs().items()}
    assert seen == {"synced": ("running", 1, 0), "unmarked": ("running", 1, 1)}

    unmarked.console = [(time.time(), "error", line) for line in TRACEBACK.splitlines()]
    unmarked.heartbeat = time.time()
    assert "KeyError: 'solution'" in receiver.firing(2)[1]["message"]


def test_only_a_run_that_was_still_going_as_it_was_synced_may_outlive_its_failure(server):
    def run(name, features, logged_at):
        rows = [{"_step": 0, "_timestamp": logged_at, "reward": 0.5}]
        return StoredRun(name, rows, name, "failed", config=with_features(*features))

    now = time.time()
    server.runs = [run("live", [4], now), run("old", [4], 1e9), run("gave-up", [2, 4], now), run("online", [], now)]
    server.runs.append(run("online-but-synced", [76], now))
    runs = json.loads(rollwatch("report", "wandb:team/agents", "--json", env=os.environ | server.env).stdout)["runs"]
    assert {one["name"] for one in runs if one["state"] == "crashed"} == {"old", "gave-up", "online"}
    assert len(runs) == 5


def test_a_synced_run_that_gains_no_more_rows_has_died(server, watch):
    server.runs = [run := StoredRun("synced", trl_history(1, 10), state="failed", heartbeat=time.time() - 550)]
    daemon = watch()
    eventually(lambda: daemon.runs().get("synced", {}).get("state") == "crashed")
    run.rows, run.heartbeat = trl_history(1, 20), time.time() - 400  # and so longer ago than twice the wait
    daemon.read("synced", 20)
    eventually(lambda: daemon.runs()["synced"]["state"] == "crashed")


def test_a_rewind_is_a_new_attempt_from_the_first_row_that_changed_and_a_requeue_is_named(server, watch):
    server.runs = [
        run := StoredRun("run", trl_history(1, 60), state="running"),
        StoredRun("queued", [], "q", "pending"),
    ]
    daemon = watch()
    daemon.read("run", 60)
    run.state = "pending"
    eventually(lambda: daemon.runs()["run"].get("crash", {}).get("cause") == "requeued")
    run.rows, run.state = trl_history(1, 20) + trl_history(21, 25, lambda _: 0.55), "running"
    daemon.read("run", 65)
    run.rows = run.rows + trl_history(26, 30)
    assert (daemon.read("run", 70)["state"], list(daemon.runs())) == ("running", ["run"])
    assert steps_of(daemon, "run") == [[*range(1, 61)], [*range(21, 31)]]


def logged(steps, *, at, first_row):
    """Rows as the server numbers them in shared mode, with the trainer's step as a key."""
    return [
        {"_step": row, "_timestamp": at + row, "global_step": step, "reward": 0.5, "loss": 0.1}
        for row, step in enumerate(steps, first_row)
    ]


def test_a_rewind_is_seen_after_the_run_has_passed_its_old_step(server, watch):
    server.runs = [run := StoredRun("run", logged(range(30), at=1000, first_row=0), state="running")]
    daemon = watch()
    daemon.read("run", 30)
    run.rows = run.rows[:10] + logged(range(10, 40), at=2000, first_row=10)
    daemon.read("run", 60)
    assert steps_of(daemon, "run") == [[*range(30)], [*range(10, 40)]]


def test_rows_that_the_server_writes_over_the_first_ones_go_on_with_the_attempt(server, watch):
    old, new = logged(range(20), at=1000, first_row=0), logged(range(20, 45), at=2000, first_row=0)
    server.runs = [run := StoredRun("run", old, state="running"), ended := StoredRun("ended", old, "e", "running")]
    daemon = watch()
    daemon.read("run", 20)
    daemon.read("ended", 20)
    daemon.stop()  # so that the test need not wait for the next look at a run whose count of rows stands still
    run.rows = ended.rows = new[:5] + old[5:]
    ended.state = "finished"
    daemon.start()
    for count in 5, 12, 25:
        run.rows = new[:count] + old[count:]
        daemon.read("run", 20 + count)
    eventually(lambda: daemon.runs()["ended"]["state"] == "finished")
    assert (steps_of(daemon, "run"), steps_of(daemon, "ended")) == ([[*range(45)]], [[*range(25)]])


def test_an_export_is_downloaded_again_only_when_it_has_grown_and_is_not_left_behind(server, watch):
    def log(exported, last):
        rows = [{"_step": 10 * step, "reward": 0.5, "loss": 0.1} for step in range(1, last + 1)]
        server.runs = [replace(run, parquet=parquet(rows[:exported]), rows=rows, live_rows=rows[exported:])]

    run = StoredRun("run", [], state="running")
    log(5, 8)
    daemon = watch()
    for last in range(8, 13):
        log(5, last)
        daemon.read("run", last)
    assert server.operations.count("export") == 1
    log(15, 17)
    daemon.read("run", 17)
    server.runs[0].state = "finished"
    eventually(lambda: daemon.runs()["run"]["state"] == "finished")
    assert (server.operations.count("export"), steps_of(daemon, "run")) == (2, [[*range(10, 180, 10)]])
    eventually(lambda: not list(daemon.state_dir.rglob("*.parquet")))


def test_the_service_gives_the_traceback_that_followed_the_last_row_and_tokens_may_be_the_steps(server):
    def run(name, state, *, at=1010, level="error", stride=1):
        rows = [{"_step": n * stride, "_timestamp": 1000 + n, "train": {"reward": 0.5}} for n in range(5)]
        return StoredRun(name, rows, name, state, console=[(at, level, line) for line in TRACEBACK.splitlines()])

    server.runs = [
        run("failed", "failed"),
        run("exit-0", "finished"),
        run("outlived", "finished", at=1001),
        run("quoted", "failed", level=""),
        run("tokens", "finished", at=0.5, stride=10**9),
    ]
    runs = json.loads(rollwatch("report", "wandb:team/agents", "--json", env=os.environ | server.env).stdout)["runs"]
    assert {one["name"]: (one["state"], "KeyError" in one["verdict"], one["train_records"]) for one in runs} == {
        "failed": ("crashed", True, 5),
        "exit-0": ("crashed", True, 5),
        "outlived": ("finished", False, 5),
        "quoted": ("crashed", False, 5),
        "tokens": ("finished", False, 5),
    }
    server.refusals, server.runs = {"RunConsoleLogTail": HTTPStatus.BAD_REQUEST}, server.runs[:1]
    done = rollwatch("report", "wandb:team/agents", "--json", env=os.environ | server.env)
    assert json.loads(done.stdout)["runs"][0]["state"] == "crashed"


def test_a_source_that_is_no_address_is_refused():
    assert "write wandb:ENTITY/PROJECT" in refused("wandb:agents")
