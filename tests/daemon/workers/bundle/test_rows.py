"""JSON-lines files as runs really leave them."""

import json
from pathlib import Path

import pytest

from rollwatch.daemon.workers.bundle.rows import MAX_ROW_BYTES
from tests.daemon.workers.bundle.workspace import Workspace

DECODE_ALL = """
[decode]
ids = { token_ids = "text" }
id_lists = { samples = "texts" }
inside = ["turns"]
[[files]]
include = ["**/*.jsonl"]
action = "decode"
"""


def test_rows_that_need_no_change_keep_their_bytes(work: Workspace) -> None:
    content = '{"a":1.50,  "b":"\\u00e9 é\u2028"}\r\n{"id": null}\n{"id": 7}'.encode()
    work.write("a.jsonl", content)
    assert work.build()["rows"] == 3
    assert work.unzipped("a.jsonl") == content


def test_a_byte_order_mark_and_blank_lines_are_left_out(work: Workspace) -> None:
    work.write("a.jsonl", '\ufeff{"n": 1}\n\n \r\n{"n": 2}\n\n')
    assert work.build()["rows"] == 2
    assert work.unzipped("a.jsonl") == b'{"n": 1}\n{"n": 2}\n'


def test_an_empty_file_is_bundled_and_reported(work: Workspace) -> None:
    work.write("a.jsonl", "")
    assert work.build()["warnings"] == ["a.jsonl: the file is empty"]
    assert work.rows("a.jsonl") == []


def test_a_last_line_cut_anywhere_is_left_out_and_reported(work: Workspace) -> None:
    line = '{"a": [-1.5e-3, true, {}], "b": "答\\u00e9\\n", "c": -Infinity}'.encode()
    for cut in range(1, len(line)):
        work.write(f"{cut}.jsonl", b'{"n": 1}\n' + line[:cut])
    result = work.build()
    assert result["rows"] == len(result["warnings"]) == len(line) - 1
    assert "1.jsonl: half-written line 2 left out" in result["warnings"]
    assert {line["note"] for line in work.manifest().values()} == {"half-written line 2 left out"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"n": \n{}\n', "not valid JSON"),
        (b'{"n": oops}', "not valid JSON"),
        (b'{"n": 1}{"n": 2}', "not valid JSON"),
        (b'{"n": 1}\r{"n": 2}\r', "not valid JSON (Extra data); write one object to a line, ended by LF or CRLF"),
        (b"[1, 2]\n", "not a JSON object"),
        (b'{"n": "caf\xe9"}', "not UTF-8"),
        ('{"n": 1}'.encode("utf-16"), "not UTF-8"),
        (b'{"id": "hidden", "id": "shown"}\n', "the key 'id' appears twice"),
        pytest.param(
            b"{" + b"".join(b'"%d": 0, ' % key for key in range(300_000)) + b'"7": 1}\n',
            "the key '7' appears twice",
            id="a repeat among too many keys to compare each with each",
        ),
        pytest.param(b"[" * 100_000 + b"\n", "nested too deeply", id="deep"),
    ],
)
def test_a_bad_row_names_its_file_and_line(work: Workspace, line: bytes, message: str) -> None:
    work.write("run/a.jsonl", b"{}\n\n" + line)
    assert f"run/a.jsonl:3: {message}" in work.refusal()


def test_an_endless_line_is_refused(work: Workspace) -> None:
    with work.write("a.jsonl", "{").open("ab") as file:
        file.truncate(MAX_ROW_BYTES + 1)
    assert "a.jsonl:1: the line is over 64 MiB" in work.refusal()


def test_nan_becomes_null_and_half_a_surrogate_pair_stays_an_escape(work: Workspace) -> None:
    work.write("a.jsonl", '{"loss": NaN, "kl": [-Infinity, 1e-05], "text": "NaN \\ud83d"}\n')
    assert work.build()["warnings"] == ["a.jsonl: 2 NaN or Infinity written as null"]
    assert work.unzipped("a.jsonl") == b'{"loss": null, "kl": [null, 1e-05], "text": "NaN \\ud83d"}\n'


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"token_ids": [1, 4], "n": 1}, {"token_ids": [1, 4], "text": "one 答案", "n": 1}),
        ({"token_ids": [], "samples": []}, {"token_ids": [], "text": "", "samples": [], "texts": []}),
        ({"samples": [[1], None]}, {"samples": [[1], None], "texts": ["one", None]}),
        ({"token_ids": None}, {"token_ids": None, "text": None}),
        ({"turns": [{"token_ids": [2]}]}, {"turns": [{"token_ids": [2], "text": "two"}]}),
        ({"other": {"token_ids": [2]}}, {"other": {"token_ids": [2]}}),
        ({"text": "mine", "token_ids": [1]}, {"text": "mine", "token_ids": [1]}),
        ({"token_ids": [1], "text": "mine"}, {"token_ids": [1], "text": "mine"}),
        ({"token_ids": [1], "text": None}, {"token_ids": [1], "text": "one"}),
    ],
)
def test_text_is_added_beside_the_ids(work: Workspace, tokenizer: Path, row: object, expected: object) -> None:
    work.use(DECODE_ALL)
    work.write_rows("a.jsonl", row)
    work.build("--tokenizer", tokenizer)
    assert work.unzipped("a.jsonl").decode() == json.dumps(expected, ensure_ascii=False) + "\n"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"token_ids": [1, 6]}, "token id 6 in `token_ids` is outside the vocabulary"),
        ({"token_ids": [-1]}, "token id -1 in `token_ids` is outside the vocabulary"),
        ({"samples": [[2**70]]}, f"token id {2**70} in `samples` is outside the vocabulary"),
        ({"token_ids": [6], "text": "mine"}, "token id 6"),
        ({"token_ids": [True]}, "`token_ids` is not a list of token ids"),
        ({"token_ids": [1.0]}, "`token_ids` is not a list of token ids"),
        ({"samples": 3}, "`samples` is not a list of lists"),
    ],
)
def test_ids_that_the_tokenizer_cannot_have_written_are_errors(
    work: Workspace, tokenizer: Path, row: object, message: str
) -> None:
    work.use(DECODE_ALL)
    work.write_rows("a.jsonl", {"token_ids": [1]}, row)
    assert f"a.jsonl:2: {message}" in work.refusal("--tokenizer", tokenizer)


def test_each_path_gets_its_tokenizer_unless_one_is_given(
    work: Workspace, tokenizer: Path, shouting_tokenizer: Path
) -> None:
    (work.folder / "quiet").symlink_to(tokenizer)
    work.use(
        f"{DECODE_ALL}[[tokenizer]]\nname = '{shouting_tokenizer}'\ninclude = ['b']\n[[tokenizer]]\nname = 'quiet'"
    )
    for run in "ab":
        work.write_rows(f"{run}/x.jsonl", {"token_ids": [1]})
    work.build()
    assert [work.rows(f"{run}/x.jsonl")[0]["text"] for run in "ab"] == ["one", "ONE"]
    work.build("--tokenizer", tokenizer)
    assert [work.rows(f"{run}/x.jsonl")[0]["text"] for run in "ab"] == ["one", "one"]


def test_a_file_with_nothing_to_decode_is_reported(work: Workspace, tokenizer: Path) -> None:
    work.use(DECODE_ALL)
    work.write_rows("a.jsonl", {"response": [1]})
    (warning,) = work.build("--tokenizer", tokenizer)["warnings"]
    assert "no text was added" in warning


def test_a_tokenizer_is_loaded_only_where_one_is_needed(work: Workspace) -> None:
    work.write_rows("a.jsonl", {"token_ids": [1]})
    work.build("--tokenizer", work.source)
    work.use(DECODE_ALL)
    assert f"cannot load the tokenizer {work.source}" in work.refusal("--tokenizer", work.source)
