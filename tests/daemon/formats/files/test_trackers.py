"""SwanLab, Trackio and MLflow, on files that `tests/fixtures/record_trackers.py` recorded with their own clients."""

import shutil
import sqlite3
import tarfile
import time
from contextlib import closing
from pathlib import Path

import pytest
from msgspec import msgpack

from rollwatch.daemon.cli.report import with_history
from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.runs.finding import find_streams
from rollwatch.daemon.runs.replay import Replayer
from rollwatch.daemon.sources.binary import Frames, Page
from rollwatch.daemon.sources.framing import Reading
from rollwatch.processors.masking import MASK
from tests.fixtures.record_trackers import rows
from tests.support import files, trackers
from tests.support.folders import wait_for_outline, write
from tests.support.logs import TRACEBACK, Watch, verl

PLACES = {"swanlab": "swanlog", "trackio": "trackio", "fragments": "trackio", "mlflow": "mlflow.db"}


@pytest.fixture
def recorded(tmp_path):
    with tarfile.open(Path(__file__).parents[3] / "fixtures/trackers.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def read(*sources):
    found = find_streams(map(str, sources), Config())
    return {one.run.name: one for one in map(with_history, Replayer(Config()).replay_all(found))}


def alone(folder, kind, name):
    """The tracker's own copy of a run, which is found through the console that it joins."""
    if kind == "swanlab":
        (run,) = read(read(folder / kind)[name].run.sources[1]).values()
        return run
    return read(folder / kind / PLACES[kind])[name]


def outline(runs):
    return {name: (one.run.train_records, one.run.attempts, one.run.state) for name, one in runs.items()}


@pytest.mark.parametrize("kind", PLACES)
def test_every_value_is_read_as_it_was_logged(recorded, kind):
    past, logged = alone(recorded, kind, "dead"), dict(rows("dead"))
    for key in logged[40]:
        (curve,) = past.curves(key)
        expected = {step: row[key] for step, row in logged.items() if key in row}
        assert dict(zip(curve.steps, curve.values, strict=True)) == pytest.approx(expected, nan_ok=True, rel=0, abs=0)
    assert {"reward_zero", "reward_collapse"} & {alert.rule for alert in past.run.alerts}
    assert (past.run.total_steps, past.run.validation_records, past.run.skipped) == (60, 2, {})


@pytest.mark.parametrize("kind", PLACES)
def test_settings_are_spelt_alike_by_every_tracker_and_hold_no_secret(recorded, kind):
    assert alone(recorded, kind, "dead").facts.settings == {
        "trainer.total_training_steps": "60",
        "trainer.logger": "['console', 'x']",
        "optim.lr": "1e-06",
        "optim.fused": "True",
        "optim.eps": "None",
        "prompt": "Think it through: " + "step by step, " * 8 + "and don't guess.",
        "hf_token": MASK,
    }


@pytest.mark.parametrize(
    ("kind", "name", "state", "error"),
    [
        ("swanlab", "healthy", "finished", None),
        ("swanlab", "dead", "crashed", "CUDA out of memory"),
        ("swanlab", "interrupted", "stopped", None),
        ("swanlab", "counted", "finished", None),
        ("trackio", "healthy", "finished", None),
        ("trackio", "dead", "running", None),
        ("trackio", "counted", "finished", None),
        ("mlflow", "healthy", "finished", None),
        ("mlflow", "dead", "crashed", "ended at step 40 of 60"),
        ("mlflow", "failed", "crashed", "MLflow says that the run failed"),
        ("mlflow", "interrupted", "stopped", None),
        ("mlflow", "counted", "finished", None),
    ],
)
def test_a_run_ends_as_its_tracker_shows(recorded, kind, name, state, error):
    run = alone(recorded, kind, name).run
    assert (run.state, run.step, run.train_records, run.attempts) == (state, 40, 40, 1)
    assert error in run.crash.error if error else run.crash is None


@pytest.mark.parametrize("kind", PLACES)
def test_a_trainers_run_has_its_steps_signals_settings_and_end(recorded, kind):
    (past,) = (one for one in read(recorded / kind / PLACES[kind]).values() if one.run.total_steps == 6)
    assert (past.run.state, past.run.health, past.line("reward").steps.tolist()) == ("finished", "ok", [*range(1, 7)])
    assert past.run.signals["reward"].first == pytest.approx(0.5432055)
    assert {"loss", "length", "truncated", "tied", "entropy", "reward/accuracy"} <= past.run.signals.keys()
    assert not any("profiling" in key or "runtime" in key for key in past.facts.keys)
    assert (past.facts.settings["learning_rate"], past.facts.settings["num_generations"]) == ("0.0001", "4")


@pytest.mark.parametrize("kind", PLACES)
def test_each_run_joins_its_own_console_and_no_other(recorded, kind):
    runs, consoles = read(recorded / kind), [one.stem for one in (recorded / kind).glob("*.log")]
    assert sorted(len(one.run.sources) for one in runs.values()) == [1] + [2] * len(consoles)
    assert all(outline(runs)[name][:2] == (40, 1) for name in consoles)
    assert runs["dead"].run.crash.cause == "cuda_oom"


def test_finished_at_exit_is_a_crash_if_the_trainer_gave_no_summary(recorded):
    with closing(sqlite3.connect(path := recorded / "mlflow/mlflow.db")) as database, database:
        database.execute("DELETE FROM metrics WHERE key LIKE 'train_%' OR key = 'total_flos'")
    (run,) = (one.run for one in read(path).values() if one.run.total_steps == 6)
    assert (run.state, "before its Trainer did" in run.crash.error) == ("crashed", True)


def steps(first, last):
    return [(step, {"critic/score/mean": 0.5 + step % 7 / 100}) for step in range(first, last + 1)]


def console(first, last):
    return "".join(verl(step, critic__score__mean=row["critic/score/mean"]) for step, row in steps(first, last))


@pytest.mark.parametrize("stderr", ["train.out", "train.err"])
def test_finished_at_exit_does_not_hide_the_consoles_traceback(tmp_path, stderr):
    trackers.Mlflow(tmp_path / "mlflow.db").begin("a").log("a", steps(1, 20)).end("a", "FINISHED")
    write(tmp_path, "train.out", console(1, 20))
    write(tmp_path, stderr, TRACEBACK)
    assert outline(read(tmp_path)) == {"train": (20, 1, "crashed")}


def test_the_exit_of_one_launch_does_not_end_the_next(tmp_path):
    database = trackers.Mlflow(tmp_path / "mlflow.db").begin("a").log("a", steps(1, 20)).end("a", "FINISHED")
    write(tmp_path, "train.log", console(1, 20) + TRACEBACK + console(11, 30))
    database.begin("b").log("b", steps(11, 30))
    assert outline(read(tmp_path)) == {"train": (40, 2, "running")}


def test_values_that_mlflow_stores_out_of_order_are_no_restart(tmp_path):
    database = trackers.Mlflow(tmp_path / "mlflow.db").begin("a")
    for step in 1, 2, 3, 5, 6, 4, 7:
        database.now = lambda step=step: 1e9 + step
        database.log("a", steps(step, step))
    assert outline(read(database.path)) == {"a": (7, 1, "running")}


def test_values_that_mlflow_stores_after_later_steps_have_been_read_are_kept():
    def page(*values):
        stored = [(1000 * step, step, value, key) for step, key, value in values]
        return Reading(Frames("mlflow", [msgpack.encode(Page("a", [], stored, ""))]))

    watch = Watch().take(page(*((step, "reward", step / 10) for step in (1, 2, 4, 5))))
    watch.take(page((2, "rewards/a/mean", 0.02), (3, "reward", 0.3), (6, "reward", 0.6)))
    assert files.records(watch)[1] == (1, 2, {"reward": 0.2, "rewards/a/mean": 0.02})
    assert [(one.step, one.fields) for one in watch.history.rows("extras")] == [(3, {"reward": 0.3})]
    assert watch.pipeline.run.state.signals["reward"].values == [0.1, 0.2, 0.4, 0.5, 0.6]
    assert (watch.run.step, watch.run.attempts, watch.run.skipped) == (6, 1, {})


def test_a_run_that_failed_before_its_first_step_is_reported_and_a_deleted_one_is_not(tmp_path):
    database = trackers.Mlflow(tmp_path / "mlflow.db").begin("oom").end("oom", "FAILED").begin("parent")
    database.begin("old").log("old", steps(1, 9)).commit(
        "UPDATE runs SET lifecycle_stage = 'deleted' WHERE name = 'old'"
    )
    assert outline(read(database.path)) == {"oom": (0, 1, "crashed")}


@pytest.mark.parametrize("imported", [25, 30])
def test_fragments_join_the_part_of_their_run_that_has_been_imported(tmp_path, imported):
    trackers.Trackio(tmp_path / "math.db").begin("a").log("a", steps(1, imported))
    for step in range(26, 41):
        write(tmp_path, f"inbox/0123456789abcdef/{step:08}.jsonl", trackers.fragment("a", steps(step, step)))
    assert outline(read(tmp_path)) == {"a": (40, 1, "running")}


@pytest.mark.parametrize("tracker", [trackers.Mlflow, trackers.Trackio])
def test_the_daemon_follows_each_run_of_a_database_by_its_name_and_pages_only_for_news(
    tmp_path, start_daemon, receiver, tracker
):
    def dead(first, last):
        return [(step, {"critic/score/mean": 0.0}) for step in range(first, last + 1)]

    database = tracker(tmp_path / "runs/math.db", now=lambda: time.time() - 20 * 3600)
    database.begin("old").log("old", steps(1, 30) + dead(31, 45))
    database.now = time.time
    database.begin("live").log("live", steps(1, 20))
    daemon = start_daemon(database.path, "--webhook", receiver.url)
    daemon.read("live", 20)
    database.begin("late").log("late", steps(101, 110))
    daemon.read("late", 10)
    daemon.kill()
    database.log("live", steps(21, 30) + dead(31, 45))
    daemon = start_daemon(database.path, "--webhook", receiver.url)
    assert daemon.read("live", 45)["source"] == f"{database.path}#live"
    assert receiver.firing(1)
    assert {note["run"] for note in receiver.received} == {"live"}
    wait_for_outline(daemon, outline(read(database.path)))


def test_the_daemon_follows_swanlab_and_fragments_as_they_grow(tmp_path, start_daemon):
    name, data = "run-20260101_100000-ab12", trackers.swanlab_file(scalars(steps(1, 20)))
    write(tmp_path, file := f"{name}/run-ab12.swanlab", data[: len(data) // 2 + 5])
    write(tmp_path, f"{name}/debug/debug.log", "Starting\n")
    write(tmp_path, "inbox/0123456789abcdef/00000000.jsonl", trackers.fragment("a", steps(101, 110)))
    daemon = start_daemon(tmp_path)
    daemon.read("a", 10)
    write(tmp_path, file, data[len(data) // 2 + 5 :] + trackers.swanlab_file([trackers.swanlab_crash(TRACEBACK)])[7:])
    (tmp_path / "inbox/0123456789abcdef/00000000.jsonl").unlink()  # as Trackio's dashboard does on importing it
    for step in 111, 112:
        write(tmp_path, f"inbox/0123456789abcdef/{step:08}.jsonl", trackers.fragment("a", steps(step, step)))
    wait_for_outline(daemon, {name: (20, 1, "crashed"), "a": (12, 1, "running")})


@pytest.mark.parametrize("source", ["", "mlruns"])
def test_mlflows_old_file_store_is_refused_with_the_remedy(tmp_path, source):
    write(tmp_path, "mlruns/0/7f487518/meta.yaml", "status: 3\n")
    with pytest.raises(UserError, match="migrate-filestore"):
        read(tmp_path / source)


def test_a_trackio_database_from_before_run_ids_is_read(tmp_path):
    database = trackers.Trackio(tmp_path / "math.db").begin("a", {"max_steps": 9}).log("a", steps(1, 9))
    with database.connect() as connection:
        connection.executescript("ALTER TABLE metrics DROP run_id; ALTER TABLE configs DROP run_id")
    assert outline(read(database.path)) == {"a": (9, 1, "finished")}


def scalars(rows):
    return [trackers.swanlab_scalar(step, key, value) for step, row in rows for key, value in row.items()]


def test_a_resumed_swanlab_run_is_a_second_attempt(tmp_path):
    first = trackers.swanlab_file([*scalars(steps(1, 20)), trackers.swanlab_crash(TRACEBACK)])
    write(tmp_path, "swanlog/run-20260101_100000-ab12/run-ab12.swanlab", first)
    write(tmp_path, "swanlog/run-20260101_110000-ab12/run-ab12.swanlab", trackers.swanlab_file(scalars(steps(21, 30))))
    assert list(outline(read(tmp_path)).values()) == [(30, 2, "running")]


def test_swanlab_files_that_were_gathered_in_one_folder_stay_apart(recorded):
    (folder := recorded / "gathered").mkdir()
    for path in recorded.glob("swanlab/swanlog/*/*.swanlab"):
        shutil.copy(path, folder)
    assert sorted(one.run.train_records for one in read(folder).values()) == [6, 40, 40, 40, 40]


def test_a_swanlab_file_gives_the_same_records_however_it_is_flushed(recorded):
    for path in recorded.glob("swanlab/swanlog/*/*.swanlab"):
        data = path.read_bytes()
        whole, pieces = (files.records(files.read(*files.in_pieces(data, size))) for size in (len(data), 97))
        assert whole
        assert str(pieces) == str(whole)  # as text, since NaN is not equal to itself


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("backup.swanlab", b":SWL\xd6\xe1\x01" + bytes(300), "another version of SwanLab"),
        ("mlflow.db", b"SQLite format 3\0" + b"\x10" * 5000, "damaged, or neither MLflow's nor Trackio's"),
    ],
    ids=["swanlab", "database"],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, said):
    write(tmp_path, name, content)
    (past,) = read(tmp_path / name).values()
    assert (past.run.health, said in past.run.verdict) == ("unknown", True)
