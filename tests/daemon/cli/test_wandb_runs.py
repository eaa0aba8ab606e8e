"""`report` and `export` on the W&B service, with the real client and a stand-in for the server."""

import json
import os
from http import HTTPStatus
from pathlib import Path

import pytest

from tests.daemon.workers.wandb_check.standin import StoredRun, trl_history, wandb_standin
from tests.support.processes import rollwatch

EXPORTED = Path(__file__).parent.parent / "workers/wandb_check/exported_history.parquet"


@pytest.fixture
def server():
    with wandb_standin() as server:
        yield server


@pytest.fixture
def command(server, tmp_path):
    def run(*arguments):
        (scratch := tmp_path / "tmp").mkdir(exist_ok=True)
        done = rollwatch(*arguments, env=os.environ | server.env | {"TMPDIR": str(scratch)})
        assert list(scratch.iterdir()) == []
        return done

    return run


def test_a_whole_project_gets_its_verdicts(server, command):
    dying = trl_history(1, 80, lambda step: 0.5 + step % 5 / 100 if step < 40 else 0.0)
    server.runs = [
        StoredRun("long", trl_history(1, 400), id="a", config={"max_steps": 400}, created_at=1e9),
        StoredRun("dying", dying, id="b", state="running"),
        *(StoredRun("rerun", trl_history(1, 5), id=state, state=state) for state in ("failed", "crashed", "killed")),
        StoredRun("queued", [], id="q", state="pending"),
    ]
    done = command("report", "wandb:team/agents", "wandb:team/agents/b", "--json", "--fail-on", "critical")
    runs = {run["source"]: run for run in json.loads(done.stdout)["runs"]}
    assert {
        source.removeprefix("wandb:team/agents/"): (run["state"], run["train_records"], run["step"])
        for source, run in runs.items()
    } == {
        "a": ("finished", 400, 400),
        "b": ("running", 80, 80),
        "failed": ("crashed", 5, 5),
        "crashed": ("crashed", 5, 5),
        "killed": ("stopped", 5, 5),
    }
    first, dying = runs["wandb:team/agents/a"], runs["wandb:team/agents/b"]
    assert (first["name"], first["total_steps"], first["alerts"], first["skipped"]) == ("long", 400, [], {})
    assert (done.returncode, dying["health"]) == (1, "critical")
    assert len({run["name"] for run in runs.values()}) == 5
    assert len(server.rows_served) == len(set(server.rows_served))


def test_a_run_is_exported_by_its_name_beside_a_log(server, command, tmp_path):
    server.runs = [StoredRun("a/b", trl_history(1, 2), id="x"), StoredRun("other", trl_history(1, 9), id="y")]
    (log := tmp_path / "local.jsonl").write_text('{"step": 1, "loss": 0.1, "reward": 0.25}\n')
    done = command("export", "wandb:team/agents/a/b", log, "--keys", "reward")
    assert done.stdout.splitlines() == ["run,attempt,step,reward", "a/b,1,1,0.51", "a/b,1,2,0.52", "local,1,1,0.25"]


def test_a_run_takes_five_requests_however_it_counts_and_a_rate_limit_is_waited_out(server, command):
    def refuse_once(_):
        is_first = server.operations.count("HistoryPage") <= 1
        server.refusals = {"HistoryPage": HTTPStatus.TOO_MANY_REQUESTS} if is_first else {}

    by_tokens = [{**row, "_step": row["_step"] * 100_000} for row in trl_history(1, 300)]
    server.runs, server.on_request = [StoredRun("run", by_tokens)], refuse_once
    [run] = json.loads(command("report", "wandb:team/agents/run", "--json").stdout)["runs"]
    assert run["train_records"] == 300
    to_begin, to_scan = ["Viewer", "GetDefaultEntity", "Runs"], ["RunHistoryKeys", "RunParquetHistory", "Run"]
    assert server.operations == [*to_begin, *to_scan, "HistoryPage", "HistoryPage", "RunConsoleLogTail"]


def test_the_nulls_of_exported_history_are_no_values(server, command):
    server.runs = [StoredRun("old", [{"_step": 20}], parquet=EXPORTED.read_bytes())]
    rows = command("export", "wandb:team/agents", "--format", "jsonl").stdout.splitlines()
    assert rows
    assert None not in [value for row in rows for value in json.loads(row).values()]


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("wandb:agents", 2, "write wandb:ENTITY/PROJECT"),
        ("wandb:team/agents/nope", 2, "no run there has that id or name"),
        ("wandb:team/nope", 3, "Could not find project nope"),
    ],
)
def test_what_cannot_be_read_is_one_line(server, command, source, status, words):
    server.runs = [StoredRun("run", trl_history(1, 2))]
    done = command("report", source)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1)
    assert words in done.stderr


def test_a_server_that_falls_silent_is_given_up(server, command, tmp_path):
    server.runs, server.silent_on = [StoredRun("run", trl_history(1, 2))], "HistoryPage"
    (config := tmp_path / "config.toml").write_text("wandb.timeout_seconds = 5")
    done = command("report", "wandb:team/agents", "--config", config)
    assert (done.returncode, done.stderr) == (
        3,
        "rollwatch: cannot read wandb:team/agents/run0: W&B did not answer within 5 s\n",
    )
