import os
import re
from pathlib import Path

import pytest

from tests.daemon.workers.bundle.workspace import GZIP_ALL, Workspace, snapshot


def gzip_rule(include: str, more: str = "") -> str:
    return f"[[files]]\ninclude = ['{include}']\naction = 'gzip'\n{more}\n"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (GZIP_ALL + "dorp = ['x']", "unknown key `dorp` in [files]; did you mean `drop`?"),
        (GZIP_ALL + "[withold]", "unknown key `withold` at the top level; did you mean `withhold`?"),
        (GZIP_ALL + "[redact]\nzzz = 1", "unknown key `zzz` in [redact]; use one of drop, forbid, note"),
        (GZIP_ALL + "expect = ['x']", "move it above the first table"),
        (GZIP_ALL.replace("gzip", "zip"), "use copy, gzip or decode"),
        (GZIP_ALL.replace("[[files]]", "[files]"), "write [[files]]"),
        (GZIP_ALL + "drop = 'x'", "write a list"),
        (GZIP_ALL + "require_id = true", "needs a [withhold] table"),
        (GZIP_ALL + "[[absent]]\nnote = 'x'", "either `include` or `label`"),
        (GZIP_ALL + "[withhold]\nsources = ['']", "length >= 1"),
        (GZIP_ALL + GZIP_ALL, "a.jsonl matches two [[files]] rules"),
        (GZIP_ALL + "[[absent]]\ninclude = ['*']", "both included and absent"),
        (GZIP_ALL.replace("gzip", "decode"), "no [[tokenizer]] covers it"),
        ("version = 2\nfuture = true", "spec version 2 is newer than 1"),
        ("[[files]", "not valid TOML"),
        (gzip_rule("../*.jsonl"), "must name something under `root`"),
        (gzip_rule("/a.jsonl"), "must name something under `root`"),
        (gzip_rule(r"runs\*.jsonl"), "separate folders with /"),
        (gzip_rule("{runs}/*.jsonl"), "define `runs` under [names]"),
        (gzip_rule("*.csv"), "matches the spec"),
    ],
)
def test_a_faulty_spec_is_refused_with_the_remedy(work: Workspace, spec: str, message: str) -> None:
    work.write_rows("a.jsonl", {})
    work.use(spec)
    assert message in work.refusal()
    assert not work.out.exists()


@pytest.mark.parametrize(
    "setting", ["root = '~no-such-user/runs'", r'root = "a\u0000"', f"tokenizer = [{{ name = '{'d' * 300}' }}]"]
)
def test_a_path_that_cannot_exist_is_refused(work: Workspace, setting: str) -> None:
    work.spec.write_text(f"{setting}\n{GZIP_ALL}")
    assert "cannot be a path" in work.refusal()


def test_a_spec_saved_on_windows_is_read(work: Workspace) -> None:
    work.write_rows("a.jsonl", {})
    text = work.spec.read_text()
    work.spec.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert work.build()["files"] == 1
    work.spec.write_text(text, encoding="utf-16")
    assert "save it as UTF-8" in work.refusal()


def test_the_example_in_the_manual_builds(work: Workspace, tokenizer: Path) -> None:
    manual = (Path(__file__).parents[4] / "docs/bundle.md").read_text(encoding="utf-8")
    work.spec.write_text(re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)[0].replace('"outputs"', '"source"'))
    work.write_rows("grpo/rollouts/0.jsonl", {"id": "a", "token_ids": [1], "prompt": "p"}, {"id": "wildjailbreak_1"})
    work.write("grpo/trainer_state.json", "{}")
    work.write("grpo/checkpoint-1/model.safetensors", "weights")
    work.build("--tokenizer", tokenizer, "--strict")
    assert work.rows("grpo/rollouts/0.jsonl") == [{"id": "a", "token_ids": [1], "text": "one"}]


def test_patterns_take_names_alternatives_and_exclusions(work: Workspace) -> None:
    taken = ["a/x.jsonl", "b/c/deep/y.jsonl"]
    for path in [*taken, "a/z.jsonl", "d/x.jsonl", "a/old/x.jsonl", "a/.cache/x.jsonl"]:
        work.write_rows(path, {})
    work.use("[names]\nruns = ['a', 'b/c']\n" + gzip_rule("{runs}/**/{x, y}.jsonl", "exclude = ['**/old']"))
    work.build()
    assert list(work.manifest()) == [f"{path}.gz" for path in taken]


def test_what_is_missing_is_a_warning_and_fails_a_strict_build(work: Workspace) -> None:
    work.write_rows("a/x.jsonl", {})
    work.use("expect = ['{a,b}']\n" + GZIP_ALL + gzip_rule("*.json") + "[withhold]\nsources = ['typo']")
    assert work.build()["warnings"] == [
        "[[files]] number 2 (*.json) matches nothing",
        "b: expected, but not found",
        "[withhold] matches no row; check its `fields` and `sources`",
    ]
    before = snapshot(work.out)
    work.write_rows("a/y.jsonl", {})
    assert work.attempt("--strict").status == 1
    assert snapshot(work.out) == before


@pytest.mark.parametrize("link", ["run/linked.jsonl", "linked"])
def test_a_link_out_of_the_tree_is_refused(work: Workspace, link: str) -> None:
    work.write_rows("run/a.jsonl", {})
    private = work.folder / "private"
    private.mkdir()
    (private / "b.jsonl").write_text("{}\n")
    (work.source / link).symlink_to(private / "b.jsonl" if link.endswith(".jsonl") else private)
    work.use(gzip_rule("*/*.jsonl"))
    assert "leads out of" in work.refusal()
    work.use(gzip_rule("*/*.jsonl", f"exclude = ['{link}']"))
    assert work.build()["files"] == 1


def test_a_link_within_the_tree_is_published_as_a_file(work: Workspace) -> None:
    (work.source / "latest.jsonl").symlink_to(work.write_rows("run/a.jsonl", {"n": 1}))
    (work.source / "run/loop").symlink_to(work.source)
    assert work.build()["files"] == 2
    assert work.rows("latest.jsonl") == [{"n": 1}]


def test_a_pipe_a_dead_link_and_a_name_that_is_not_text_are_refused(work: Workspace) -> None:
    file = work.source / "a.jsonl"
    os.mkfifo(file)
    assert "a.jsonl is not a regular file" in work.refusal()
    file.unlink()
    file.symlink_to("gone")
    assert "a.jsonl is a symbolic link to nothing" in work.refusal()
    file.unlink()
    work.write_rows(os.fsdecode(b"caf\xe9.jsonl"), {})
    assert "not printable UTF-8" in work.refusal()


@pytest.mark.parametrize("out", ["source", "source/bundle", "."])
def test_the_bundle_and_its_source_may_not_overlap(work: Workspace, out: str) -> None:
    work.write_rows("a.jsonl", {})
    work.out = work.folder / out
    assert "overlap" in work.refusal()


@pytest.mark.parametrize(
    "line", ["version = " + "9" * 5000, "expect = " + "[" * 5000, "a." * 5000 + "a = 1"], ids=["digits", "depth", "key"]
)
def test_toml_past_its_parsers_limits_gets_a_message(work: Workspace, line: str) -> None:
    work.use(line)
    assert "not valid TOML" in work.refusal()
