"""The child process that talks to W&B. It takes the mirrors' folder, and then answers each request on its stdin."""

import os
import queue
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import wandb
from wandb.apis import public

from rollwatch.daemon.config.wandb import WandbSettings
from rollwatch.daemon.formats.files.wandb_mirror import ENDS
from rollwatch.daemon.workers.wandb_errors import explain
from rollwatch.daemon.workers.wandb_mirror.mirror import Mirror, open_mirror, path_of
from rollwatch.daemon.workers.wandb_mirror.worker import Answer, Done, Failed, Fetching, Mirrored, Request

_GRACE_SECONDS = 3  # so that the client's own timeout, which says more, comes first where it works


class Pace:
    def __init__(self) -> None:
        self._times: deque[float] = deque()  # of the latest requests

    def pay(self, requests: int, settings: WandbSettings) -> None:
        """Wait until these many more fit into the last minute's allowance."""
        for _ in range(requests):
            while len(self._times) >= settings.requests_per_minute:
                time.sleep(max(self._times.popleft() + 60 - time.monotonic(), 0))
            self._times.append(time.monotonic())

    def requests(self, count: int, settings: WandbSettings) -> AbstractContextManager[None]:
        self.pay(count, settings)
        return deadline(settings)


@contextmanager
def deadline(settings: WandbSettings) -> Iterator[None]:
    """The client cannot be interrupted, and a scan ignores its timeout. So SIGALRM ends the whole process."""
    signal.alarm(settings.timeout_seconds + _GRACE_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


_RUNS_A_PAGE = 200
_ROWS_A_PAGE = 1000
_TRUST_SECONDS = 240.0  # how long an unchanged count of rows is believed: well short of a stall


class Fetcher:
    def __init__(self, folder: Path) -> None:
        self._folder, self._pace = folder, Pace()
        self._api: wandb.Api | None = None
        self._counted: dict[Path, tuple[int, float]] = {}  # a live run's count of rows at its last scan, and when

    def answer(self, request: Request) -> Iterator[Answer]:
        runs = {run.id: run for run in self._listed(request) if run.state != "pending"}
        paths = {id_: path_of(self._folder, request.address.project, id_) for id_ in (*runs, *request.awaited)}
        known = [id_ for id_ in runs if paths[id_].exists()]
        new = sorted((id_ for id_ in runs if not paths[id_].exists()), key=lambda id_: runs[id_].state in ENDS)
        chosen = [*known, *new[: request.most_new]]
        for id_ in sorted(chosen, key=request.troubled.__contains__):
            run, path = runs[id_], paths[id_]
            yield Fetching(id_)
            self._update(run, path, request)
            times = _seconds(run.created_at), _heartbeat(run)
            yield Mirrored(id_, run.name or id_, os.fsencode(path), path.stat().st_size, *times)
        for id_ in set(request.awaited) - runs.keys():
            with open_mirror(paths[id_], now := time.time()) as mirror:
                if mirror.state not in ENDS:
                    mirror.note_state("deleted", now)
        yield Done(left_out=len(runs) - len(chosen))

    def _listed(self, request: Request) -> Iterator[public.Run]:
        """Newest first."""
        settings = request.settings
        with self._pace.requests(1 if self._api else 3, settings):  # a new client first asks who it is
            self._api = self._api or wandb.Api(timeout=settings.timeout_seconds)
            self._api.flush()  # type: ignore[no-untyped-call]
            runs = iter(self._api.runs(request.address.project, _filters(request), "-created_at", _RUNS_A_PAGE))
            page = list(islice(runs, _RUNS_A_PAGE))
        yield from page
        while len(page) == _RUNS_A_PAGE:
            with self._pace.requests(1, settings):
                page = list(islice(runs, _RUNS_A_PAGE))
            yield from page

    def _update(self, run: public.Run, path: Path, request: Request) -> None:
        now, has_ended, heartbeat = time.time(), run.state in ENDS, _heartbeat(run)
        with open_mirror(path, min(heartbeat, now)) as mirror:
            is_whole = has_ended and (mirror.state, mirror.heartbeat) == (run.state, heartbeat)
            if is_whole or self._is_unchanged(run, path, now):
                return
            step_before = mirror.step
            self._scan(run, mirror, request)
            if has_ended:
                # Last rows may show later than the end, so a run that was logging just now gets one more poll.
                was_live = self._counted.pop(path, None) is not None
                if not (was_live and mirror.step > step_before):
                    mirror.note_state(run.state, heartbeat)
            else:
                self._counted[path] = run.history_line_count, now
                if mirror.state in ENDS:  # It has been resumed, or its heartbeat has come back.
                    mirror.note_state(run.state, heartbeat)

    def _is_unchanged(self, run: public.Run, path: Path, now: float) -> bool:
        count, counted_at = self._counted.get(path, (0, 0.0))
        return run.state not in ENDS and run.history_line_count == count and now - counted_at < _TRUST_SECONDS

    def _scan(self, run: public.Run, mirror: Mirror, request: Request) -> None:
        settings, first = request.settings, mirror.step + 1
        with self._pace.requests(2, settings):
            scan = run.scan_history(min_step=first, use_cache=False)
        # A page is a range of steps, and some runs count theirs in episodes or tokens.
        steps_a_row = (scan.max_step + 1) // run.history_line_count if run.history_line_count else 1
        scan.page_size = _ROWS_A_PAGE * max(steps_a_row, 1)
        if first == 0 <= scan.max_step:  # a trainer has filled in its config by its first row
            with self._pace.requests(1, settings):
                config = run.config
            mirror.note_config(config)
        # The client asks for a page whenever it runs out of rows, so each is paid for once it shows.
        rows, pages_paid = iter(scan), 0
        while True:
            with deadline(settings):
                row = next(rows, None)
            if row is None:
                return
            mirror.add_row(row)
            pages = (mirror.step - first) // scan.page_size + 1
            self._pace.pay(pages - pages_paid, settings)
            pages_paid = pages


def _filters(request: Request) -> dict[str, Any]:
    wanted: list[dict[str, Any]] = []
    if (run := request.address.run) is not None:
        wanted.append({"$or": [{"name": run}, {"displayName": run}]})  # The server calls a run's id its name.
    if request.alive_since is not None:
        since = datetime.fromtimestamp(max(request.alive_since, 0), UTC)
        wanted.append({"heartbeatAt": {"$gt": f"{since:%Y-%m-%dT%H:%M:%SZ}"}})
    filters = {"$and": wanted} if wanted else {}
    return {"$or": [filters, {"name": {"$in": request.awaited}}]} if request.awaited else filters


def _heartbeat(run: public.Run) -> float:
    return _seconds(run.heartbeat_at or run.created_at)


def _seconds(stamp: str) -> float:
    moment = datetime.fromisoformat(stamp)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _take_requests(requests: queue.SimpleQueue[bytes]) -> None:
    """Our stdin ends when the parent does, even by SIGKILL, and then we stop whatever we are in the middle of."""
    for line in sys.stdin.buffer:
        requests.put(line)
    os._exit(0)


def _say(answer: Answer) -> None:
    os.write(sys.stdout.fileno(), msgspec.json.encode(answer) + b"\n")


def main(folder: str) -> None:
    fetcher, requests = Fetcher(Path(folder)), queue.SimpleQueue[bytes]()
    threading.Thread(target=_take_requests, args=(requests,), daemon=True).start()
    while True:
        request = msgspec.json.decode(requests.get(), type=Request)
        try:
            for answer in fetcher.answer(request):
                _say(answer)
        except OSError as error:
            _say(Failed(f"the copy of W&B's history in {folder} cannot be written ({error.strerror})"))
        except Exception as error:  # The client's errors share no narrower base class.
            _say(Failed(explain(error)))


if __name__ == "__main__":
    main(*sys.argv[1:])
