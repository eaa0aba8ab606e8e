"""Version 2 listed a run's checkpoints with no word of their attempts, and froze one in each alert.

Documents are handled as plain maps, so that this keeps working when the structs move on.
"""

import sqlite3
from typing import Any

from msgspec import msgpack

Old = dict[str, Any]

# A memory of the first shape differs from the second only in its `life`. One of any other shape is worked out again.
_MEMORY_SHAPES = {"e777067910db74fe": "a66dbd58b1f586b5"}


def upgrade(connection: sqlite3.Connection) -> None:
    for kind, convert in ("run", _run), ("job", _job):
        for (key,) in connection.execute("SELECT key FROM documents WHERE kind = ?", (kind,)).fetchall():
            place = "WHERE kind = ? AND key = ?"
            document = msgpack.decode(
                connection.execute(f"SELECT body FROM documents {place}", (kind, key)).fetchone()[0]
            )
            try:
                convert(document)
            except (LookupError, TypeError, AttributeError) as error:
                raise ValueError(f"a {kind}'s document is not whole: {error!r}") from None
            connection.execute(f"UPDATE documents SET body = ? {place}", (msgpack.encode(document), kind, key))


def _run(run: Old) -> None:
    alerts = run["book"]["alerts"]
    _life(run["life"], alerts)
    if (memory := run["memory"]) and memory["shape"] in _MEMORY_SHAPES:
        body = msgpack.decode(memory["body"])
        _life(body["life"], alerts)
        run["memory"] = {"shape": _MEMORY_SHAPES[memory["shape"]], "body": msgpack.encode(body)}
    for alert in alerts:
        del alert["checkpoint"]
        alert["last_good_step"] = None if alert["onset_step"] is None else alert["onset_step"] - 1


def _life(life: Old, alerts: list[Old]) -> None:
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


def _job(job: Old) -> None:
    if search := job.pop("checkpoints", None):
        job["target"] = {"run": search["run"], "attempt": None}
