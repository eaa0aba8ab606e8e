import json
import sqlite3
from contextlib import closing

from msgspec import Struct

from rollwatch.daemon.store.database import FILE_NAME, Database
from rollwatch.daemon.store.migrations import MIGRATIONS
from rollwatch.daemon.store.schema import STORED, VERSION
from rollwatch.daemon.store.stream_log import CODES, stored_form
from tests.support.comparing import golden
from tests.support.shapes import shape_of


def test_the_stored_format_changes_only_with_a_new_version_and_its_upgrade(tmp_path):
    """Never edit the fixture of a version that has been released."""
    Database(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
        tables = [" ".join(sql.split()) for (sql,) in database.execute("SELECT sql FROM sqlite_master") if sql]
    kinds = STORED | {f"item {code}": stored_form(code) for code in CODES}
    shapes = json.dumps({"tables": tables} | {name: shape_of(kind) for name, kind in kinds.items()}, indent=1) + "\n"
    assert shapes == golden(f"schema-v{VERSION}.json", shapes)
    assert len(MIGRATIONS) == VERSION


def test_a_shape_changes_with_a_fields_name_or_type_and_not_with_the_name_of_its_struct():
    class Before(Struct):
        steps: list[int]

    class Moved(Struct):
        steps: list[int]

    class Renamed(Struct):
        records: list[int]

    class Retyped(Struct):
        steps: list[float]

    assert [shape_of(kind) == shape_of(Before) for kind in (Moved, Renamed, Retyped)] == [True, False, False]
