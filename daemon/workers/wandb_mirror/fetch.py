"""The child process that talks to W&B. It takes the mirrors' folder, and then answers each request on its stdin."""

import glob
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
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
import wandb
from msgspec import Struct
from msgspec.structs import replace
from wandb.apis import public

from rollwatch.daemon.config.wandb import WandbSettings
from rollwatch.daemon.formats.files.console import ConsoleErrors
from rollwatch.daemon.formats.files.wandb_mirror import ENDS
from rollwatch.daemon.workers.wandb_errors import explain
from rollwatch.daemon.workers.wandb_mirror.mirror import Mirror, RowId, open_mirror, path_of
from rollwatch.daemon.workers.wandb_mirror.worker import Answer, Done, Failed, Fetching, Mirrored, Request
from rollwatch.processors.events import Error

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
    """End the process if the block takes too long. The client cannot be interrupted, and a scan ignores its timeout."""
    signal.alarm(settings.timeout_seconds + _GRACE_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


_RUNS_A_PAGE = 200
_ROWS_A_PAGE = 1000
_TRUST_SECONDS = 240.0  # how long an unchanged count of rows is believed: well short of a stall
_WIDEST_PAGE = 2**31 - 1  # its width in steps is sent as a GraphQL Int
_CONSOLE_LINES = 500
_ERRORS_KEPT = 8
_CLOCK_SLACK_SECONDS = 1.0
# Among the features that the client notes in a run's config:
_CALLED_FINISH = 2
_COMES_BY_SYNC = frozenset({4, 42, 76})  # it logs offline, or either kind of `wandb sync` has uploaded it


_Rows = Iterator[dict[str, Any]]


class _Scan(Struct, frozen=True):
    """The latest scan of a run that has not ended."""

    listed: object
    at: float
    stride: int  # steps between its last two rows
    seems_rewound: bool = False


class Fetcher:
    def __init__(self, folder: Path) -> None:
        self._folder, self._pace = folder, Pace()
        self._api: wandb.Api | None = None
        self._scans: dict[Path, _Scan] = {}

    def answer(self, request: Request) -> Iterator[Answer]:
        runs = {run.id: run for run in self._listed(request)}
        paths = {id_: path_of(self._folder, request.address.project, id_) for id_ in (*runs, *request.awaited)}
        known = [id_ for id_ in runs if paths[id_].exists()]
        runs = {id_: run for id_, run in runs.items() if id_ in known or run.state != "pending"}
        new = sorted((id_ for id_ in runs if not paths[id_].exists()), key=lambda id_: runs[id_].state in ENDS)
        chosen = [*known, *new[: request.most_new]]
        for id_ in sorted(chosen, key=request.troubled.__contains__):
            run, path = runs[id_], paths[id_]
            yield Fetching(id_)
            awaits_a_sync = self._update(run, path, request)
            times = _seconds(run.created_at), _heartbeat(run)
            yield Mirrored(id_, run.name or id_, os.fsencode(path), path.stat().st_size, *times, awaits_a_sync)
        for id_ in set(request.awaited) - runs.keys():
            with open_mirror(paths[id_], now := time.time()) as mirror:
                if mirror.state not in ENDS:
                    mirror.note_state("deleted", now)
        yield Done(left_out=len(runs) - len(chosen))

    def _listed(self, request: Request) -> Iterator[public.Run]:
        """Yield the runs that a request asks for, newest first."""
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

    def _update(self, run: public.Run, path: Path, request: Request) -> bool:
        """Bring a mirror up to date. Return whether W&B cannot know how the run is until the next `wandb sync`."""
        now, has_ended, heartbeat = time.time(), run.state in ENDS, _heartbeat(run)
        with open_mirror(path, min(heartbeat, now)) as mirror:
            if has_ended and (mirror.state, mirror.heartbeat) == (run.state, heartbeat):
                return False
            before, step_before = self._scans.get(path), mirror.step
            if before and before.listed == _listed_as(run) and now - before.at < _TRUST_SECONDS:
                if (is_in_doubt := now < mirror.doubted_until(run.state)) or not has_ended:
                    return is_in_doubt
            elif not self._scan(run, path, mirror, request):
                return False
            is_in_doubt = now < mirror.doubted_until(run.state)
            if not has_ended:
                if mirror.state in ENDS:  # It has been resumed, or its heartbeat has come back.
                    mirror.note_state(run.state, heartbeat)
                return is_in_doubt
            if before and mirror.step != step_before:
                # Last rows may show later than the end, so a run that was logging just now gets one more poll.
                self._scans[path] = replace(self._scans[path], at=0.0)
                return is_in_doubt
            causes = self._causes(run, mirror, request)
            if not causes and (is_in_doubt or run.state == "failed"):
                features = self._features(run, request)
                if may_go_on := not _COMES_BY_SYNC.isdisjoint(features) and _CALLED_FINISH not in features:
                    mirror.note_sync()
                if (may_go_on or not features) and now < mirror.doubted_until(run.state):
                    return True
            mirror.note_state(run.state, heartbeat, causes)
        del self._scans[path]
        for export in Path(os.environ["WANDB_CACHE_DIR"]).rglob(f"*_{glob.escape(run.id)}_*.parquet"):
            export.unlink()
        return False

    def _scan(self, run: public.Run, path: Path, mirror: Mirror, request: Request) -> bool:
        """Add a run's new rows. Return False if its last step has fallen, which the next poll must confirm."""
        settings, before, latest = request.settings, self._scans.pop(path, None), mirror.latest
        stride = before.stride if before else 1
        # Without its cache the client downloads every export whole, and with it, it never sees that one has grown.
        last_step, rows = self._rows(run, max(latest.step, 0), settings, use_cache=before is not None)
        has_fallen = 0 <= last_step < latest.step
        if has_fallen and not (before and before.seems_rewound):
            self._scans[path] = _Scan(_listed_as(run), 0.0, stride, seems_rewound=True)
            return False
        has_changed = has_fallen
        if 0 <= latest.step <= last_step:
            found, rows = _split_at(latest.step, rows)
            following = list(islice(rows, 1))
            has_gap = last_step > latest.step and not (following and following[0]["_step"] - latest.step < 2 * stride)
            rows = chain(following, rows)
            if before and (has_gap or not found):
                found, rows = _split_at(latest.step, self._rows(run, latest.step, settings, use_cache=False)[1])
            has_changed = latest not in found
        if has_changed:
            mirror.rewind(*self._rows(run, 0, settings, use_cache=False))
        else:
            if latest.step < 0 <= last_step:  # a trainer has filled in its config by its first row
                with self._pace.requests(1, settings):
                    config = run.config
                mirror.note_config(config)
            for row in rows:
                step = mirror.step
                mirror.add_row(row)
                stride = mirror.step - step if 0 <= step < mirror.step else stride
            is_quiet = mirror.latest == latest or run.state in ENDS
            if latest.step >= 0 and is_quiet and self._is_overwritten(run, mirror.first, settings):
                mirror.rewind(*self._rows(run, 0, settings, use_cache=False))
        # While a run is overwritten, its count of rows stands still and is not to be trusted.
        self._scans[path] = _Scan(_listed_as(run), 0.0 if mirror.is_being_overwritten else time.time(), stride)
        return True

    def _is_overwritten(self, run: public.Run, first: RowId, settings: WandbSettings) -> bool:
        """Return whether another row has taken the first one's place, as it may when a process joins in shared mode."""
        found, _ = _split_at(first.step, self._rows(run, first.step, settings, use_cache=True, end=first.step + 1)[1])
        return bool(found) and first not in found

    def _rows(
        self, run: public.Run, first: int, settings: WandbSettings, *, use_cache: bool, end: int | None = None
    ) -> tuple[int, _Rows]:
        """Return a run's last step, and its rows from a step on."""
        with self._pace.requests(2, settings):
            scan = run.scan_history(min_step=first, max_step=end, use_cache=use_cache)
        # A page is a range of steps, and some runs count theirs in episodes or tokens.
        steps_a_row = (scan.max_step + 1) // run.history_line_count if run.history_line_count else 1
        scan.page_size = min(_ROWS_A_PAGE * max(steps_a_row, 1), _WIDEST_PAGE)

        def paced() -> _Rows:
            """Yield the rows, paying for each page once it shows, since the client asks whenever it runs out."""
            rows, pages_paid = iter(scan), 0
            while True:
                with deadline(settings):
                    row = next(rows, None)
                if row is None:
                    return
                yield row
                pages = max((int(row["_step"]) - first) // scan.page_size + 1, pages_paid)
                self._pace.pay(pages - pages_paid, settings)
                pages_paid = pages

        return scan.max_step, paced()

    def _features(self, run: public.Run, request: Request) -> list[int]:
        """Return what a run's client says that it has used, if the server has kept that."""
        with self._pace.requests(1, request.settings):
            match run.rawconfig:
                case {"_wandb": {"t": {"3": list(features)}}}:
                    return features
        return []

    def _causes(self, run: public.Run, mirror: Mirror, request: Request) -> list[Error]:
        """Return the errors that a run's captured stderr shows after its last row."""
        if run.id in request.troubled or run.state == "pending":
            return []  # this very request may be what hung, and the end must not wait for it
        try:
            with self._pace.requests(1, request.settings):
                lines = list(run.console_logs(last=_CONSOLE_LINES))
        except wandb.errors.Error:  # an older server keeps no console
            return []
        since, console = (mirror.timestamp or 0.0) - _CLOCK_SLACK_SECONDS, ConsoleErrors()
        late = (
            one for one in lines if one.level == "error" and not (one.timestamp and one.timestamp.timestamp() < since)
        )
        errors = [error for line in late for error in console.read(line.content.rstrip("\n") + "\n")]
        is_fatal = run.state != "finished" or any(error.reach == "main" for error in errors)
        return errors[:_ERRORS_KEPT] if is_fatal else []


def _split_at(step: int, rows: _Rows) -> tuple[set[RowId], _Rows]:
    """Return which rows a scan has up to a step, and the rest of the scan."""
    found = set[RowId]()
    for row in rows:
        if row["_step"] > step:
            return found, chain([row], rows)
        found.add(RowId.of(row))
    return found, rows


def _listed_as(run: public.Run) -> tuple[int, str, str | None]:
    """Return what a listing says of a run that makes a scan worth while when it changes."""
    return run.history_line_count, run.state, run.heartbeat_at if run.state in ENDS else None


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
    """Queue each line of stdin, and exit at once when it ends, as it does with the parent, even by SIGKILL."""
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
