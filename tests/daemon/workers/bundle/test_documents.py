"""JSON documents and .npz arrays."""

import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollwatch.daemon.workers.bundle.json_files import JsonReader
from tests.daemon.workers.bundle.workspace import Workspace

DOCUMENTS = """
[redact]
drop = ["uri"]
forbid = ["tinker://"]
[withhold]
sources = ["unsafe"]
[[files]]
include = ["*.json"]
action = "gzip"
"""
ARRAYS = "[[files]]\ninclude = ['*.npz']\naction = 'copy'\nrows = 'task_ids'\n"

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


class Trickle(io.StringIO):
    def read(self, size: int | None = -1, /) -> str:
        return super().read(1)


@settings(deadline=None, database=None)
@given(st.lists(values, max_size=4), st.sampled_from([None, 1]))
def test_values_survive_a_read_that_ends_anywhere(elements: list[object], indent: int | None) -> None:
    reader = JsonReader(Trickle(json.dumps(elements, indent=indent)))
    assert [row.value for row in reader.elements()] == elements
    reader.finish()


def test_a_document_keeps_its_bytes_unless_told_to_rewrite(work: Workspace) -> None:
    document = {"note": "é", "empty": [], "records": [{"lr": 1e-05}, 2], "meta": {"a": [1]}}
    content = json.dumps(document, indent=2, ensure_ascii=False).encode()
    work.write("a.json", content)
    work.use(DOCUMENTS + "rows = 'records'")
    assert work.build()["rows"] == 2
    assert work.unzipped("a.json") == content
    work.use(DOCUMENTS + "rewrite = true")
    assert work.build()["rows"] == 0
    assert work.unzipped("a.json") == json.dumps(document).encode()


def test_a_document_is_redacted_and_its_rows_withheld(work: Workspace) -> None:
    uri = {"uri": "tinker://x"}
    records = [{"id": "unsafe_1"}, {**uri, "generation": {**uri, "n": 1}}]
    work.write("a.json", "\ufeff" + json.dumps({**uri, "meta": uri, "records": records}))
    work.use(DOCUMENTS + "rows = 'records'")
    work.build()
    assert work.unzipped("a.json") == b'{"meta": {}, "records": [{"generation": {"n": 1}}]}'
    assert work.rows("a_withheld.jsonl") == [{"row": 0, "id": "unsafe_1", "source": "unsafe"}]
    line = work.manifest()["a.json.gz"]
    assert (line["rows"], line["note"]) == ("1", "fields removed; 1 rows withheld")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"records": [\n1,\n2', "a.json:3: not valid JSON"),
        ('{"records": [1,]}', "a.json:1: not valid JSON"),
        ('{"records": [{"a":\n\noops}]}', "a.json:3: not valid JSON"),
        ("{records: []}", "a.json:1: not valid JSON"),
        ("", "a.json:1: not valid JSON"),
        ('{"records": []}\n{}', 'set format = "jsonl"'),
        ('{"rows": []}', "no array `records`"),
        ('{"records": [], "id": "unsafe_1"}', "outside any row"),
        ('{"records": [], "id": ["unsafe_1"]}', "outside any row"),
        ('{"records": [], "meta": {"id": "unsafe_1"}}', "outside any row"),
        ('{"records": [], "tinker:\\/\\/x": 1}', "forbidden text"),
    ],
)
def test_a_bad_document_is_refused(work: Workspace, content: str, message: str) -> None:
    work.write("a.json", content)
    work.use(DOCUMENTS + "rows = 'records'")
    assert message in work.refusal()


def test_arrays_are_counted_without_being_loaded(work: Workspace) -> None:
    np.savez_compressed(work.source / "objects.npz", task_ids=np.array(["a", None, 3], dtype=object))
    np.savez(work.source / "unnamed.npz", lp=np.zeros(2))
    work.use(ARRAYS)
    assert work.build()["warnings"] == ["unnamed.npz: no array `task_ids`, so its rows are not counted"]
    assert [line["rows"] for line in work.manifest().values()] == ["3", ""]
    assert (work.out / "objects.npz").read_bytes() == (work.source / "objects.npz").read_bytes()


def test_a_half_written_archive_is_refused(work: Workspace) -> None:
    archive = io.BytesIO()
    np.savez(archive, task_ids=np.zeros(9))
    work.write("a.npz", archive.getvalue()[:-30])
    work.use(ARRAYS)
    assert "a.npz is not a whole .npz file" in work.refusal()
