"""Folders of logs, and which runs `report` and the daemon make of them."""

import json
import os
import sqlite3
import time
from contextlib import closing
from typing import get_args

from rollwatch.daemon.store.cache import CacheKind
from rollwatch.daemon.store.database import FILE_NAME
from tests.support.logs import append
from tests.support.processes import eventually, rollwatch


def write(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    append(folder / name, content)


def reported(*arguments):
    return json.loads(rollwatch("report", "--json", *arguments).stdout)["runs"]


def outline(runs):
    return {run["name"]: (run["train_records"], run["attempts"], run["state"]) for run in runs}


def wait_for_outline(daemon, expected):
    eventually(lambda: outline(daemon.runs().values()) == expected, explain=lambda: outline(daemon.runs().values()))


def add_one_by_one(daemon, folder, files, order):
    """Each appears whole, and is read before the next. Their times are those of the order in `files`."""
    began = time.time()
    for place, (name, content) in list(enumerate(files.items()))[::order]:
        write(folder, "new", content)
        os.utime(folder / "new", (began + place / 100,) * 2)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        path = str((folder / "new").rename(folder / name))

        def is_read(path=path):
            runs = daemon.runs().values()
            return any(path.startswith(source) for run in runs if run["last_event_at"] for source in run["sources"])

        eventually(is_read)


def void_caches(state_dir):
    """Leave the state as other code finds it."""
    with closing(sqlite3.connect(state_dir / FILE_NAME)) as database, database:
        database.execute(f"UPDATE documents SET body = x'00' WHERE kind IN {get_args(CacheKind)}")
