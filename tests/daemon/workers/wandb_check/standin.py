"""A loopback stand-in for the W&B server, for the real client to talk to.

    with wandb_standin([StoredRun("my-run", [validation(0, 0.1), validation(10, 0.4)])]) as server:
        subprocess.run(["rollwatch", "wandb-check", PROJECT, "my-run"], env={**os.environ, **server.env})

It has the habits of the service that a reader can trip over: display names are not unique, runs come oldest first
unless asked otherwise, a row that lacks any requested key is dropped, more rows than were asked for are sampled
without regard to the first and last, and non-finite numbers are strings.
"""

import base64
import json
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from msgspec import Struct, field

API_KEY = "0" * 40
ENTITY = "team"
PROJECT = "agents"

Row = Mapping[str, Any]


def validation(step: int, reward: object, rollouts: int = 8, changes: Row | None = None) -> dict[str, Any]:
    """A healthy validation row with Agent Lightning 0.3's keys."""
    return {
        "_step": step,
        "val/reward": reward,
        "val/n_rollouts": rollouts,
        "val/n_rollouts_w_reward": rollouts,
        "val/n_rollouts_w_trace": rollouts,
        "val/mean_response_length": 42.5,
        **(changes or {}),
    }


def trl_history(first: int, last: int, reward: Callable[[int], float] = lambda step: 0.5 + step % 5 / 100) -> list[Row]:
    """What TRL's GRPO sends for these steps: two rows that time it, and then one of metrics."""
    rows: list[Row] = []
    for step in range(first, last + 1):
        rows += [{"_step": 3 * step + part, "profiling/Time taken: GRPOTrainer.compute_loss": 0.1} for part in (0, 1)]
        metrics = {"loss": 0.01, "reward": reward(step), "completions/mean_length": 200.0, "global_step": step}
        rows.append({"_step": 3 * step + 2, **{f"train/{key}": value for key, value in metrics.items()}})
    return rows


def trl_evaluations(key: str, *values: object) -> list[Row]:
    """The history of a TRL run that logs one of these values after every tenth step."""
    rows: list[Row] = []
    for number, value in enumerate(values, 1):
        rows += [*trl_history(10 * number - 9, 10 * number), {key: value, "train/global_step": 10 * number}]
    return [{**row, "_step": step} for step, row in enumerate(rows)]


class StoredRun(Struct):
    name: str
    rows: Sequence[Row]
    id: str = "run0"
    state: str = "finished"
    entity: str = ENTITY
    project: str = PROJECT
    parquet: bytes | None = None  # the history as W&B exports it, served in place of the rows
    live_rows: Sequence[Row] = ()  # those of `rows` that are not in the export yet
    console: Sequence[tuple[float, str, str]] = ()  # each line's time, level and text
    config: Row = {}
    created_at: float = field(default_factory=time.time)
    heartbeat: float = field(default_factory=time.time)


class StandIn(ThreadingHTTPServer):
    """Tests may change the public attributes at any time."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.runs = list(runs)  # oldest first
        self.default_entity: str | None = ENTITY
        self.refusals: dict[str, HTTPStatus] = {}  # by GraphQL operation
        self.silent_on: str | None = None  # an operation that is never answered
        self.fell_silent = threading.Event()
        self.on_request: Callable[[str], None] = lambda operation: None
        self.operations: list[str] = []  # every request so far
        self.rows_served: list[tuple[str, int]] = []  # by scans of every key, as a run's id and a step
        self.broken_runs: set[str] = set()  # ids whose history is refused
        self.closing = threading.Event()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}"

    @property
    def env(self) -> dict[str, str]:
        """The variables that point the client here, and nowhere else."""
        return {
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": API_KEY,
            "WANDB_ERROR_REPORTING": "false",
            "no_proxy": "127.0.0.1",
            "NO_PROXY": "127.0.0.1",
        }

    def answer(self, operation: str, variables: Row) -> Row:
        if operation in ("Viewer", "GetDefaultEntity"):
            return {"viewer": {"id": "viewer", "entity": self.default_entity, "username": "user"}}
        runs = [run for run in self.runs if (run.entity, run.project) == (variables["entity"], variables["project"])]
        if not runs:
            return {"project": None}
        if operation == "Runs":
            return {"project": _page_of_runs(runs, variables)}
        run_id = variables.get("name") or variables.get("run") or variables["runName"]
        run = next(run for run in runs if run.id == run_id)
        if operation == "RunParquetHistory":
            urls = [f"{self.url}/{run.id}"] if run.parquet else []
            live = [{"_step": row["_step"]} for row in run.live_rows]
            return {"project": {"run": {"parquetHistory": {"parquetUrls": urls, "liveData": live}}}}
        if operation == "RunConsoleLogTail":
            nodes = [
                {"number": number, "timestamp": _stamp(at), "level": level, "label": "", "line": line}
                for number, (at, level, line) in enumerate(run.console)
            ]
            edges = [{"node": node} for node in nodes[-variables["last"] :]]
            return {"project": {"run": {"logLineCount": len(nodes), "logLines": {"edges": edges}}}}
        if operation == "Run":
            config = {key: {"value": value} for key, value in run.config.items()}
            return {"project": {"run": {**_node(run), "config": json.dumps(config)}}}
        history = _history(
            operation, run.live_rows if run.parquet and operation == "HistoryPage" else run.rows, variables
        )
        self.rows_served += [(run.id, json.loads(row)["_step"]) for row in history.get("history", ())]
        return {"project": {"run": history}}


@contextmanager
def wandb_standin(runs: Sequence[StoredRun] = ()) -> Iterator[StandIn]:
    with StandIn(runs) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def _stamp(at: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at))


def _node(run: StoredRun) -> Row:
    return {
        "id": f"node-{run.id}",
        "name": run.id,
        "displayName": run.name,
        "state": run.state,
        "createdAt": _stamp(run.created_at),
        "heartbeatAt": _stamp(run.heartbeat),
        "historyLineCount": len(run.rows),
    }


def _passes(node: Row, filters: Row) -> bool:
    def holds(key: str, wanted: Any) -> bool:
        match key, wanted:
            case "$and", _:
                return all(_passes(node, one) for one in wanted)
            case "$or", _:
                return any(_passes(node, one) for one in wanted)
            case _, {"$gt": bound}:
                return node[key] > bound
            case _, {"$in": values}:
                return node[key] in values
        return node[key] == wanted

    return all(holds(key, wanted) for key, wanted in filters.items())


def _page_of_runs(runs: list[StoredRun], variables: Row) -> Row:
    nodes = [node for node in map(_node, runs) if _passes(node, json.loads(variables["filters"]))]
    if variables["order"] == "-created_at":
        nodes.reverse()
    start = int(variables.get("cursor") or 0)
    end = start + variables["perPage"]
    edges = [{"cursor": str(number), "node": node} for number, node in enumerate(nodes[start:end], start + 1)]
    return {"runCount": len(nodes), "runs": {"edges": edges, "pageInfo": {"hasNextPage": end < len(nodes)}}}


def _history(operation: str, rows: Sequence[Row], variables: Row) -> Row:
    match operation:
        case "RunHistoryKeys":
            return {"historyKeys": {"lastStep": max((row["_step"] for row in rows), default=-1)}}
        case "RunSampledHistory":
            return {"sampledHistory": [_sample(rows, json.loads(spec)) for spec in variables["specs"]]}
        case "SampledHistoryPage":
            return {"sampledHistory": [_sample(rows, json.loads(variables["spec"]))]}
        case "HistoryPage":
            assert variables["pageSize"] < 2**31, "a GraphQL Int has 32 bits"
            steps = range(variables["minStep"], variables["maxStep"])
            return {"history": [json.dumps(row) for row in rows if row["_step"] in steps]}
    raise NotImplementedError(operation)


def _sample(rows: Sequence[Row], spec: Row) -> list[Row]:
    whole: list[Row] = [
        {key: _spelt(row[key]) for key in spec["keys"]}
        for row in rows
        if spec.get("minStep", 0) <= row["_step"] <= spec.get("maxStep", math.inf) and row.keys() >= set(spec["keys"])
    ]
    stride = math.ceil(len(whole) / spec["samples"])
    return whole[1:-1:stride] if stride > 1 else whole


def _spelt(value: object) -> object:
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


class _Handler(BaseHTTPRequestHandler):
    server: StandIn

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        operation = re.findall(r"query\s+(\w+)", request["query"])[0]  # The client leaves operationName empty.
        self.server.operations.append(operation)
        self.server.on_request(operation)
        if self.headers["Authorization"] != f"Basic {base64.b64encode(f'api:{API_KEY}'.encode()).decode()}":
            self._reply(HTTPStatus.UNAUTHORIZED, {"errors": [{"message": "user is not logged in"}]})
        elif status := self.server.refusals.get(operation):
            self._reply(status, {"errors": [{"message": status.phrase}]})
        elif operation == "RunHistoryKeys" and request["variables"]["name"] in self.server.broken_runs:
            self._reply(HTTPStatus.FORBIDDEN, {"errors": [{"message": "not this run"}]})
        elif operation == self.server.silent_on:
            self.server.fell_silent.set()
            self.server.closing.wait()
        else:
            self._reply(HTTPStatus.OK, {"data": self.server.answer(operation, request.get("variables") or {})})

    def do_GET(self) -> None:
        self.server.operations.append("export")
        export = next(run.parquet for run in self.server.runs if run.parquet and self.path == f"/{run.id}")
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            first, last = int(span[1]), min(int(span[2]), len(export) - 1)
            self._send(HTTPStatus.PARTIAL_CONTENT, export[first : last + 1], f"bytes {first}-{last}/{len(export)}")
        else:
            self._send(HTTPStatus.OK, export)

    def _reply(self, status: HTTPStatus, document: Row) -> None:
        self._send(status, json.dumps(document).encode())

    def _send(self, status: HTTPStatus, body: bytes, content_range: str | None = None) -> None:
        self.send_response(status)
        if content_range:
            self.send_header("Content-Range", content_range)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Keep quiet: `operations` is the record."""
