"""Version 1 stored a run's internal structs under its log's path, and had no history.

Documents are handled as plain maps, so that this keeps working when the structs move on.
"""

import math
import os
import sqlite3
from collections import Counter
from typing import Any

from msgspec import msgpack

from rollwatch.daemon.sources.stream_id import StreamId
from rollwatch.daemon.store import history
from rollwatch.daemon.store.chunks import pack
from rollwatch.daemon.store.migrations.from_1_history import Old, exact_entries
from rollwatch.processors.history.entries import Entry


def migrate(connection: sqlite3.Connection) -> None:
    for statement in history.TABLE:
        connection.execute(statement)
    keys = [key for (key,) in connection.execute("SELECT key FROM documents WHERE kind = 'run'")]
    paths = set(keys)
    for key in keys:
        try:
            _migrate_run(connection, key, _own_path(key, paths))
        except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
            raise ValueError(f"a run's document is not whole: {error!r}") from None


def _own_path(key: bytes, taken: set[bytes]) -> bytes:
    """Return a stream's real path, since it is now known by its file and not by a link to it."""
    if not key.startswith(b"/") or (path := os.path.realpath(key)) in taken:
        return key
    taken.add(path)
    return path


def _migrate_run(connection: sqlite3.Connection, key: bytes, path: bytes) -> None:
    execute = connection.execute
    old = msgpack.decode(execute("SELECT body FROM documents WHERE kind = 'run' AND key = ?", (key,)).fetchone()[0])
    entries, new_key = exact_entries(old["pipeline"]["run"]), old["id"].encode()
    body = msgpack.encode(_document(old, path, entries))
    execute("UPDATE documents SET key = ?, body = ? WHERE kind = 'run' AND key = ?", (new_key, body, key))
    for number, entry in execute("SELECT id, entry FROM journal WHERE run = ?", (key,)).fetchall():
        parts = msgpack.encode([_journal_part(msgpack.decode(entry))])
        execute("UPDATE journal SET run = ?, entry = ? WHERE id = ?", (new_key, parts, number))
    history.append(connection, old["id"], pack(entries))


def _document(old: Old, path: bytes, entries: list[Entry]) -> Old:
    pipeline = old["pipeline"]
    run, decoder = pipeline["run"], pipeline["decoder"]
    stream = {"path": path, "source": pipeline["source"], "pattern": old["pattern"], "cursor": old["cursor"]}
    exact_sums = run["ledger"]["means"] if run["ledger"] else {}
    rows: dict[str, int] = {}
    for entry in entries:
        rows[entry.table] = max(rows.get(entry.table, 0), entry.number)
    return {
        **{name: old[name] for name in ("id", "name", "active_at", "is_retired", "announced")},
        **{name: run[name] for name in ("life", "book", "skipped", "roles", "phase", "comparisons", "failed_jobs")},
        "streams": [stream | {"track": StreamId(os.fsdecode(path)).kind, "time_range": _time_range(decoder)}],
        "is_backlog": old["is_history"],
        "is_settled": True,
        "lacks_history": not old["is_retired"],
        "signals": {name: _signal(series, exact_sums.get(name)) for name, series in run["signals"]["series"].items()},
        "labels_dropped": run["signals"]["labels_dropped"],
        "totals": _totals(run),
        "history_rows": rows,
        "history_keys": {key: isinstance(value, int | float) for one in entries for key, value in one.fields.items()},
        "formats": decoder["position"]["formats"],
        "memory": None,
    }


def _time_range(decoder: Old) -> tuple[str, str] | None:
    first, last = (decoder["ends"][name] or decoder[name] for name in ("first_time", "last_time"))
    return (first, last) if first and last else None


def _signal(series: Old, exact_sum: Old | None) -> Old:
    trace, values = series["trace"], series["values"]
    count = sum(trace["counts"]) + len(values)
    ends = [value for value in (trace["first"], trace["last"]) if value is not None] + values or [0.0]
    return {
        "count": count,
        "first": ends[0],
        "last": ends[-1],
        "low": min(trace["low"], *values, math.inf),
        "high": max(trace["high"], *values, -math.inf),
        "terms": exact_sum["terms"] if exact_sum and exact_sum["count"] == count else trace["sums"] + values,
    }


def _totals(run: Old) -> dict[str, int]:
    routing, generation, rewards = run["routing"], run["generation"], run["rewards"]
    totals: dict[str, Any] = {}
    if snapshots := routing["table"]["count"]:
        totals["routing_snapshots"] = snapshots
        totals |= {f"routing/{mode}": count for mode, count in routing["totals"].items()}
        totals |= {f"snapshots_with/{mode}": count for mode, count in routing["snapshots_with"].items()}
    if routing["all_ranks_lines"]:
        totals["all_ranks_lines"] = routing["all_ranks_lines"]
        all_ranks = Counter(routing["all_ranks_totals"]) + Counter(routing["this_step"])
        totals |= {f"routing_all_ranks/{mode}": count for mode, count in all_ranks.items()}
    if probes := generation["probes"]["count"]:
        totals |= {"probes": probes} | {name: generation[name] for name in ("one_token", "paren_then_eos")}
    if batches := rewards["batches"]:
        totals |= {"reward_batches": batches} | {
            name: rewards[name] for name in ("invalid_payloads", "invalid_actions")
        }
    return totals


def _journal_part(old: Old) -> Old:
    part = {"stream": 0} | {name: old[name] for name in ("block", "begins_file", "lines_cut", "cursor")}
    if arrival := old["arrival"]:
        part |= {"time": arrival["time"], "size_bytes": arrival["size_bytes"], "is_live": arrival["live"]}
    return part
