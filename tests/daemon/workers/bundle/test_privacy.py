"""What must never reach a published bundle."""

from pathlib import Path

import pytest

from rollwatch.daemon.workers.bundle.manifest import BLOCK_BYTES
from tests.daemon.workers.bundle.workspace import GZIP_ALL, Workspace

WITHHOLD = "[withhold]\nsources = ['org/unsafe']\nfields = ['id', 'source']\n"
REDACT = "[redact]\ndrop = ['uri']\nforbid = ['tinker://']\n"


@pytest.mark.parametrize(
    "row",
    [
        '{"id": "org/unsafe_1"}',
        '{"id": "org/unsafe_a_1"}',
        '{"id": "org/unsafe"}',
        '{"id": " train:ORG/Unsafe-1"}',
        '{"id": "org\\/\\u0075nsafe_1"}',
        '{"id": ["org/unsafe", 1]}',
        '{"id": 7, "source": {"name": "org/unsafe"}}',
        '{"id": "fine_2", "turns": [{"meta": {"id": "org/unsafe_1"}}]}',
        '{"uri": {"id": "org/unsafe_1"}}',
    ],
)
def test_every_variant_of_a_withheld_id_is_withheld(work: Workspace, row: str) -> None:
    kept = b'{"id": "fine_1", "text": "about org/unsafe"}\n'
    work.use(WITHHOLD + REDACT + GZIP_ALL)
    work.write("a.jsonl", kept + row.encode())
    assert work.build()["withheld_rows"] == 1
    assert work.unzipped("a.jsonl") == kept
    assert [(listed["row"], listed["source"]) for listed in work.rows("a_withheld.jsonl")] == [(1, "org/unsafe")]


def test_each_file_gets_its_own_list_of_withheld_rows(work: Workspace) -> None:
    work.use(WITHHOLD + GZIP_ALL)
    for name in "ab":
        work.write_rows(f"{name}.jsonl", {"id": f"org/unsafe_{name}", "text": "harmful"})
    work.build()
    for name in "ab":
        assert work.rows(f"{name}_withheld.jsonl") == [{"row": 0, "id": f"org/unsafe_{name}", "source": "org/unsafe"}]
        assert work.manifest()[f"{name}.jsonl.gz"]["note"] == "1 rows withheld"


def test_an_id_that_is_dropped_is_not_listed_either(work: Workspace) -> None:
    work.use(WITHHOLD + GZIP_ALL + "drop = ['id']")
    work.write_rows("a.jsonl", {"id": "org/unsafe_alice"})
    work.build()
    assert work.rows("a_withheld.jsonl") == [{"row": 0, "id": None, "source": "org/unsafe"}]


def test_a_list_cannot_replace_a_file_of_the_same_name(work: Workspace) -> None:
    work.use(WITHHOLD + GZIP_ALL)
    work.write_rows("a_withheld.jsonl", {})
    work.build()
    work.write_rows("a.jsonl", {"id": "org/unsafe"})
    assert "both be named a_withheld.jsonl.gz" in work.refusal()
    assert "both be named a_withheld.jsonl.gz" in work.refusal("--force")


@pytest.mark.parametrize("row", [{}, {"id": None}, {"id": 7}, {"id": " "}])
def test_a_row_of_unknown_origin_is_an_error_where_ids_are_required(work: Workspace, row: object) -> None:
    work.use(WITHHOLD + GZIP_ALL + "require_id = true")
    work.write_rows("a.jsonl", {"id": "fine_1"}, row)
    assert "a.jsonl:2: `id` is missing or not text" in work.refusal()


@pytest.mark.parametrize("action", ["copy", "gzip"])
def test_fields_are_dropped_at_every_depth_whatever_the_action(work: Workspace, action: str) -> None:
    work.use(REDACT + GZIP_ALL.replace("gzip", action) + "drop = ['prompt']")
    work.write("a.jsonl", '{"n":1}\n{"prompt": 1, "a": [[{"\\u0075ri": "tinker://x", "b": {"prompt": 2}}]]}\n')
    work.build()
    published = (work.out / "a.jsonl").read_bytes() if action == "copy" else work.unzipped("a.jsonl")
    assert published == b'{"n":1}\n{"a": [[{"b": {}}]]}\n'
    assert [line["note"] for line in work.manifest().values()] == ["fields removed"]


@pytest.mark.parametrize(
    "row", ['{"log": ["saved tinker://x"]}', '{"log": "tinker:\\/\\/x"}', '{"log": "\\u0074inker://x"}']
)
def test_forbidden_text_under_any_other_key_stops_the_build(work: Workspace, row: str) -> None:
    work.use(REDACT + GZIP_ALL)
    work.write("a.jsonl", row)
    assert "a.jsonl:1: holds the forbidden text 'tinker://'" in work.refusal()


def test_forbidden_text_is_found_outside_ascii(work: Workspace) -> None:
    work.use("[redact]\nforbid = ['José']\n" + GZIP_ALL)
    work.write("a.jsonl", '{"name": "Jos\\u00E9"}')
    assert "forbidden text 'José'" in work.refusal()


def test_forbidden_text_is_found_once_decoded(work: Workspace, tokenizer: Path) -> None:
    work.use(REDACT + GZIP_ALL.replace("gzip", "decode"))
    work.write_rows("a.jsonl", {"token_ids": [5]})
    assert "forbidden text" in work.refusal("--tokenizer", tokenizer)


def test_a_file_that_cannot_be_screened_needs_explicit_consent(work: Workspace) -> None:
    rule = REDACT + "[[files]]\ninclude = ['*.log']\naction = 'copy'\n"
    work.write("a.log", "step 1")
    work.use(rule)
    assert 'format = "bytes"' in work.refusal()
    work.use(rule + "format = 'bytes'\ndrop = ['x']")
    assert "needs JSON" in work.refusal()
    work.use(rule + "format = 'bytes'")
    work.build()
    assert (work.out / "a.log").read_text() == "step 1"
    work.write("a.log", "." * (BLOCK_BYTES - 3) + "tinker://x")
    assert "a.log holds the forbidden text" in work.refusal()


@pytest.mark.parametrize("start", ["=", "+", "-", "@", " =", "'"])
def test_no_cell_can_become_a_formula(work: Workspace, start: str) -> None:
    work.use(f'{GZIP_ALL}note = "{start}1+1"\n[[absent]]\nlabel = "{start}2"')
    work.write_rows(f"{start}run/a.jsonl", {})
    work.build()
    assert [(path, line["note"]) for path, line in work.manifest().items()] == [
        (f"'{start}run/a.jsonl.gz", f"'{start}1+1"),
        (f"'{start}2", "not included"),
    ]
    assert f"\n'{start}run," in (work.out / "TOTALS.csv").read_text()
    assert work.verify().status == 0


def test_nothing_in_the_folder_names_the_builders_paths(work: Workspace, tokenizer: Path) -> None:
    work.use(GZIP_ALL.replace("gzip", "decode") + "[[absent]]\ninclude = ['*.bin']")
    work.write("a.jsonl", '{"token_ids": [1]}\n{"tok')
    work.write("model.bin", "weights")
    work.build("--tokenizer", tokenizer)
    stored = b"".join(file.read_bytes() for file in work.out.rglob("*") if file.is_file())
    assert b"model.bin" in stored
    assert bytes(work.folder) not in stored
    assert bytes(tokenizer) not in stored
