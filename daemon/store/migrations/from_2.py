"""Version 2 stored each run as one merged result, with its streams inside it, and kept no stream logs.

Each stream now gets a document of its own, and the result is kept as an `ImportedRun`. Documents are handled as plain
maps, so that this keeps working when the structs move on.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, msgpack

from rollwatch.daemon.store import history, stream_log

Old = dict[str, Any]

_SERIES = {
    b"*tfevents*": "events",
    b"checkpoint-*/trainer_state.json": "checkpoints",
    b"completions_*.parquet": "completions",
    b"*.jsonl": "dumps",
}
_RUN_OF_JOBS = b"jobs:"  # it had no log, and carried the failures of jobs that belong to no run
_HOLDS_FRAMES = b"\0\0"
_FACTS = ("signals", "labels_dropped", "totals", "skipped", "history_rows", "history_keys", "formats", "roles", "phase")
# The items that could wait in a stream's buffer, with their codes in a stream log and their fields in order.
_HELD_ITEMS = {
    "Row": (1, "format fields step rank size_bytes meanings is_certain may_be_last"),
    "Bar": (2, "text title done total step_seconds"),
    "Wiped": (3, ""),
    "Started": (4, "rank"),
    "Resumed": (5, "step path"),
    "Plan": (6, "total_steps epochs epoch_steps is_capped"),
    "NextStep": (7, "step"),
    "Reprint": (9, "lines"),
    "Completion": (10, "text step"),
    "Ended": (11, "when is_certain"),
    "Saved": (8, "step path is_whole"),
    "Error": (30, "kind reach text rank where traceback"),
}


def migrate(connection: sqlite3.Connection) -> None:
    connection.execute(stream_log.TABLE)
    for kind, convert in ("run", _run), ("job", _job):
        for (key,) in connection.execute("SELECT key FROM documents WHERE kind = ?", (kind,)).fetchall():
            (body,) = connection.execute(
                "SELECT body FROM documents WHERE kind = ? AND key = ?", (kind, key)
            ).fetchone()
            try:
                convert(connection, key, msgpack.decode(body))
            except (LookupError, TypeError, AttributeError) as error:
                raise ValueError(f"a {kind}'s document is not whole: {error!r}") from None
    connection.execute("DROP TABLE journal")


def _put(connection: sqlite3.Connection, kind: str, key: bytes, document: Old) -> None:
    connection.execute("REPLACE INTO documents VALUES (?, ?, ?)", (kind, key, msgpack.encode(document)))


def _run(connection: sqlite3.Connection, key: bytes, run: Old) -> None:
    if run["streams"][0]["path"] == _RUN_OF_JOBS:
        _put(
            connection,
            "setting",
            b"failed_jobs",
            dict.fromkeys(run["failed_jobs"], f"{run['id']}-{run['alert_log']['incidents_opened']}"),
        )
        connection.execute("DELETE FROM documents WHERE kind = 'run' AND key = ?", (key,))
        history.cut(connection, key.decode(), {})
        return
    _life(run["life"], run["book"]["alerts"])
    for alert in run["book"]["alerts"]:
        del alert["checkpoint"]
        alert["last_good_step"] = None if alert["onset_step"] is None else alert["onset_step"] - 1
    entries = connection.execute("SELECT entry FROM journal WHERE run = ? ORDER BY id", (key,)).fetchall()
    journal, held = [part for (entry,) in entries for part in msgpack.decode(entry)], _held_items(run)
    streams = {number: one for number, one in enumerate(run["streams"]) if not one.get("is_closed")}
    members, launches = [], list(dict.fromkeys(one.get("launch") for one in streams.values()))
    for number, old in streams.items():
        stream_key = f"{key.decode()}-{number}"
        stream = _stream(old, run, [part for part in journal if part["stream"] == number])
        if held.get(number):
            stream_log.append(connection, stream_key, {0: msgpack.encode(held[number])})
        _put(connection, "stream", stream_key.encode(), stream | {"reads": int(bool(held.get(number)))})
        launch = launches.index(old.get("launch"))
        members.append({"stream": stream_key, "launch": launch, "segment": old.get("turn", 0)} | _only(old, "rank"))
    document = _only(run, "id", "name", "active_at", "is_retired") | {"members": members}
    if any(one["cursor"] for one in streams.values()) or run["life"]["bytes_read"]:
        ledger = _ledger(run) | {"streams": [member["stream"] for member in members]}
        imported = None if run.get("is_retired") else _imported(run, list(streams.values()))
        document |= {
            "ledger": ledger,
            "imported": imported,
            "last_snapshot": (run.get("view") or {}).get("snapshot", b""),
        }
    _put(connection, "run", key, document)


def _stream(old: Old, run: Old, journal: list[Old]) -> Old:
    path, _, selector = old["path"].partition(b"//") if old["path"].startswith(b"/") else (old["path"], b"", b"")
    arrived_at = run["life"]["last_arrival"] or 0.0
    return _only(old, "source", "pattern", "cursor") | {
        "path": path,
        "series": _SERIES.get(selector),
        "part": os.fsdecode(selector[1:]) if selector.startswith(b"=") else None,
        "arrived_at": arrived_at,
        "judged_until": max([arrived_at, *(part.get("time") or 0.0 for part in journal)]),
        "is_backlog": run.get("is_backlog", False),
        "is_paused": not journal,
        "unparsed": list(map(_unparsed, journal)),
    }


def _unparsed(part: Old) -> Old:
    block = part.get("block", b"")
    content = {"frames": msgpack.decode(block[2:])} if block.startswith(_HOLDS_FRAMES) else {"lines": block}
    rest = _only(part, "size_bytes", "time", "is_live", "begins_file", "lines_cut")
    return content | rest | {"cursor": part.get("cursor") or b""}


def _held_items(run: Old) -> dict[int, list[list[Any]]]:
    """Return what each stream had read and the run had not yet taken, as in a backlog of several logs."""
    with suppress(DecodeError):
        streams = msgpack.decode((run["memory"] or {}).get("body", b""))["streams"]
        return {number: list(_coded(stream["held"])) for number, stream in enumerate(streams)}
    return {}


def _coded(held: list[tuple[str, Old]]) -> Iterator[list[Any]]:
    """Yield held items in today's form. verl's mark that a row may be the last is now a field of the row."""
    for name, item in held:
        if name in _HELD_ITEMS and item.get("when") != "at_last_step":
            (code, names), values = _HELD_ITEMS[name], item | {"may_be_last": item.get("format") == "verl"}
            yield [code, *(values.get(one, False) for one in names.split())]


def _ledger(run: Old) -> Old:
    told, alert_log, acknowledged = run["announced"], run["book"], run.get("acknowledged", {})
    notices = {
        number: {
            "id": f"{run['id']}-{number}",
            "revision": told["incidents"].get(number),
            "is_withheld": number in told["unsent"],
            "is_held": number in told.get("held", ()),
            "jobs": told["alert_jobs"].get(number, []),
            "acknowledgement": acknowledged.get(number),
        }
        for number in (incident["number"] for incident in alert_log["incidents"])
    }
    return _only(alert_log, "alerts", "incidents") | {
        "run": run["name"],
        "notices": notices,
        "seen": told["alerts"],
        "counts": told["counts"],
        "issued": alert_log["incidents_opened"],
        "keeps_past": not run.get("is_backlog"),
    }


def _imported(run: Old, streams: list[Old]) -> Old:
    begun = sorted((one for one in streams if one["cursor"]), key=lambda one: one.get("turn", 0))
    return {
        **_only(run, "life", "comparisons", "failed_jobs", *_FACTS),
        **_only(run["book"], "alerts", "incidents", "incidents_opened", "alerts_dropped"),
        "settings": run.get("settings", {}),
        "time_ranges": [one.get("time_range") for one in streams],
        "segments": {one.get("track", "console"): one.get("turn", 0) for one in begun},
    }


def _only(old: Old, *names: str) -> Old:
    return {name: old[name] for name in names if name in old}


def _life(life: Old, alerts: list[Old]) -> None:
    """Upgrade a run's life. Version 2 listed checkpoints without their attempts, and froze one in each alert."""
    attempt, saving = life["attempt"], life.pop("saving", None)

    def as_save(checkpoint: Old) -> Old:
        step, named_in = checkpoint["step"], [one["attempt"] for one in alerts if one["checkpoint"] == checkpoint]
        # One from beyond the run's step is of an attempt that was rolled back.
        is_discarded = (
            attempt > 1 and life["attempt_records"] > 0 and step > (life["step"] or 0) and checkpoint is not saving
        )
        its_attempt = min([*named_in, attempt - is_discarded])
        return checkpoint | {"attempt": its_attempt, "position": step, "dropped_in": attempt if is_discarded else None}

    whole = list(map(as_save, life.pop("checkpoints")))
    life["saves"] = {"whole": whole, "under_way": saving and as_save(saving), "attempt": attempt}
    life["first_step"], life["cadence"] = None, 1
    if stop := life.get("stop"):
        life["stop"] = stop | {"job": None, "ended_at": stop["time"]}


def _job(connection: sqlite3.Connection, key: bytes, job: Old) -> None:
    if search := job.pop("checkpoints", None):
        job["target"] = {"run": search["run"], "attempt": None}
    _put(connection, "job", key, job)
