"""Tiny writers of SwanLab's, Trackio's and MLflow's files, for what the recorded ones cannot show, such as growth."""

import json
import math
import sqlite3
import struct
import time
import zlib
from contextlib import closing
from datetime import UTC, datetime

SWANLAB_HEADER = b":SWL\xd6\xe1\x02"


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def swanlab_scalar(step, key, value):
    return _field(13, _field(1, key.encode()) + b"\x10" + _varint(step) + _field(5, b"\x09" + struct.pack("<d", value)))


def swanlab_stderr(line):
    return _field(16, _field(1, line.encode()) + b"\x10\x01")


def swanlab_crash(error):
    return _field(11, b"\x08\x02" + _field(2, error.encode()))


def swanlab_file(records):
    """It must fit into one block."""
    return SWANLAB_HEADER + b"".join(struct.pack("<IHB", zlib.crc32(b"\1" + one), len(one), 1) + one for one in records)


def fragment(name, rows, config=None):
    head = {"v": 1, "kind": "metric", "project": "math", "run": name, "run_id": f"id-{name}"}
    return "".join(json.dumps(head | {"metrics": row, "step": step, "config": config}) + "\n" for step, row in rows)


class _Database:
    """It connects for each commit, as the clients do, and fails at once if a reader is in its way."""

    def __init__(self, path, now=time.time):
        self.path, self.now = path, now
        path.parent.mkdir(parents=True, exist_ok=True)
        with self.connect() as database:
            database.executescript(self.TABLES)

    def connect(self):
        return closing(sqlite3.connect(self.path, timeout=0))

    def commit(self, statement, rows=((),)):
        with self.connect() as database, database:
            database.execute("PRAGMA synchronous = OFF")
            database.executemany(statement, rows)
        return self


class Mlflow(_Database):
    TABLES = """
        CREATE TABLE runs (run_uuid TEXT PRIMARY KEY, name, status, end_time, lifecycle_stage);
        CREATE TABLE metrics (key TEXT, value FLOAT, timestamp BIGINT, run_uuid TEXT, step BIGINT, is_nan BOOLEAN);
        CREATE TABLE params (key TEXT, value TEXT, run_uuid TEXT);
    """

    def begin(self, name, config=()):
        self.commit("INSERT INTO runs VALUES (?, ?, 'RUNNING', NULL, 'active')", [(f"id-{name}", name)])
        rows = [(key, str(value), f"id-{name}") for key, value in dict(config).items()]
        return self.commit("INSERT INTO params VALUES (?, ?, ?)", rows)

    def log(self, name, rows):
        values = ((key, value, step, value != value) for step, row in rows for key, value in row.items())
        now = math.floor(self.now() * 1000)
        rows = [(key, 0 if is_nan else value, now, f"id-{name}", step, is_nan) for key, value, step, is_nan in values]
        return self.commit("INSERT INTO metrics VALUES (?, ?, ?, ?, ?, ?)", rows)

    def end(self, name, status):
        row = status, self.now() * 1000, f"id-{name}"
        return self.commit("UPDATE runs SET status = ?, end_time = ? WHERE run_uuid = ?", [row])


class Trackio(_Database):
    TABLES = """
        PRAGMA journal_mode = WAL;
        CREATE TABLE metrics (id INTEGER PRIMARY KEY AUTOINCREMENT, run_id TEXT, timestamp, run_name, step, metrics);
        CREATE TABLE configs (id INTEGER PRIMARY KEY AUTOINCREMENT, run_id TEXT, run_name, config);
    """

    def begin(self, name, config=()):
        row = f"id-{name}", name, json.dumps(dict(config)).encode()
        return self.commit("INSERT INTO configs VALUES (NULL, ?, ?, ?)", [row])

    def log(self, name, rows):
        now = datetime.fromtimestamp(self.now(), UTC).isoformat()
        rows = [(f"id-{name}", now, name, step, json.dumps(row).encode()) for step, row in rows]
        return self.commit("INSERT INTO metrics VALUES (NULL, ?, ?, ?, ?, ?)", rows)
