"""Building into a folder that already holds something."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.daemon.workers.bundle.workspace import GZIP_ALL, Workspace, snapshot


@pytest.fixture
def built(work: Workspace) -> Workspace:
    work.write_rows("one/a.jsonl", {"n": 1})
    work.write_rows("two/deep/b.jsonl", {"n": 2})
    work.build()
    return work


def test_an_unchanged_rebuild_writes_nothing(built: Workspace) -> None:
    def stamps() -> dict[Path, tuple[int, int]]:
        return {file: (file.stat().st_ino, file.stat().st_ctime_ns) for file in built.out.rglob("*") if file.is_file()}

    before = stamps()
    result = built.build()
    assert (result["built"], result["unchanged"], result["rows"]) == (0, 2, 2)
    assert stamps() == before


def test_a_forced_rebuild_gives_the_same_bytes_with_any_number_of_workers(built: Workspace) -> None:
    before = snapshot(built.out)
    for workers in (1, 3):
        assert built.build("--force", "--workers", workers)["built"] == 2
        assert snapshot(built.out) == before


def test_an_edit_is_seen_even_if_size_and_time_are_put_back(built: Workspace) -> None:
    before = (built.source / "one/a.jsonl").stat()
    os.utime(built.write_rows("one/a.jsonl", {"n": 9}), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert built.build()["built"] == 1
    assert built.rows("one/a.jsonl") == [{"n": 9}]
    assert built.verify().status == 0


def test_a_stricter_spec_reaches_files_that_did_not_change(built: Workspace) -> None:
    built.use(GZIP_ALL + "[redact]\ndrop = ['n']")
    built.build()
    assert built.rows("one/a.jsonl") == [{}]


def test_a_changed_tokenizer_folder_is_seen(work: Workspace, tokenizer: Path, shouting_tokenizer: Path) -> None:
    work.use(GZIP_ALL.replace("gzip", "decode"))
    work.write_rows("a.jsonl", {"token_ids": [1]})
    for version, text in ((tokenizer, "one"), (shouting_tokenizer, "ONE")):
        work.build("--tokenizer", shutil.copytree(version, work.folder / "tokenizer", dirs_exist_ok=True))
        assert work.rows("a.jsonl")[0]["text"] == text


def test_a_new_revision_in_the_hubs_cache_is_seen(
    work: Workspace, tokenizer: Path, shouting_tokenizer: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(work.folder / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (refs := work.folder / "hub/models--lab--words/refs").mkdir(parents=True)
    work.use(GZIP_ALL.replace("gzip", "decode"))
    work.write_rows("a.jsonl", {"token_ids": [1]})
    for revision, version, text in (("a" * 40, tokenizer, "one"), ("b" * 40, shouting_tokenizer, "ONE")):
        shutil.copytree(version, refs.parent / "snapshots" / revision)
        (absent := refs.parent / ".no_exist" / revision).mkdir(parents=True)
        (absent / "config.json").touch()  # as a download notes it
        (refs / "main").write_text(revision)
        work.build("--tokenizer", "lab/words")
        assert work.rows("a.jsonl")[0]["text"] == text
    assert not work.build("--tokenizer", "lab/words")["built"]


def test_damaged_and_deleted_outputs_are_made_again(built: Workspace) -> None:
    before = snapshot(built.out)
    (built.out / "one/a.jsonl.gz").write_text("damaged")
    (built.out / "TOTALS.csv").write_text("damaged")
    (built.out / "MANIFEST.csv").unlink()
    shutil.rmtree(built.out / "two")
    built.build()
    assert snapshot(built.out) == before


def test_a_failed_build_leaves_the_bundle_as_it_was(built: Workspace) -> None:
    before = snapshot(built.out)
    built.write_rows("one/a.jsonl", {"n": 9})
    built.write("two/deep/b.jsonl", "{}\nbroken\n")
    built.refusal()
    assert snapshot(built.out) == before
    assert not list(built.out.rglob("staging"))


@pytest.mark.parametrize("has_ledger", [True, False])
def test_stale_files_go_and_the_users_stay(built: Workspace, has_ledger: bool) -> None:
    built.write("model.bin", "weights")
    built.use(GZIP_ALL + "[[absent]]\ninclude = ['*.bin']")
    built.build()
    if not has_ledger:
        shutil.rmtree(built.out / ".rollwatch-bundle")
    users = {"README.md": b"mine", "two/notes.txt": b"mine", "model.bin": b"weights"}
    for path, content in users.items():
        (built.out / path).write_bytes(content)
    folder_inode = built.out.stat().st_ino
    shutil.rmtree(built.source / "two")
    assert built.build()["removed"] == 1
    assert snapshot(built.out).keys() == {"MANIFEST.csv", "TOTALS.csv", "one/a.jsonl.gz", *users}
    assert not (built.out / "two/deep").exists()
    assert built.out.stat().st_ino == folder_inode
    assert sorted(path.name for path in built.folder.iterdir()) == ["out", "source", "spec.toml"]


def test_a_stray_among_the_bundles_files_is_reported(built: Workspace) -> None:
    (built.out / "one/raw.jsonl").write_text("mine")
    assert built.build()["warnings"] == ["one/raw.jsonl: among the bundle's files, but neither screened nor listed"]


def test_a_stale_file_that_the_user_edited_is_kept(built: Workspace) -> None:
    (built.out / "one/a.jsonl.gz").write_text("mine now")
    shutil.rmtree(built.source / "one")
    assert built.build()["warnings"] == ["one/a.jsonl.gz: no longer in the bundle, but kept because it was edited"]
    assert (built.out / "one/a.jsonl.gz").read_text() == "mine now"


@pytest.mark.parametrize("path", ["MANIFEST.csv", "one", "one/a.jsonl.gz", "one/a_withheld.jsonl.gz"])
def test_a_users_file_is_never_overwritten(work: Workspace, path: str) -> None:
    work.use(GZIP_ALL + "[withhold]\nsources = ['unsafe']")
    work.write_rows("one/a.jsonl", {"id": "unsafe"})
    (work.out / path).parent.mkdir(parents=True)
    (work.out / path).write_text("mine")
    assert f"{path} is in the way" in work.refusal()
    assert snapshot(work.out) == {path: b"mine"}


def test_nothing_is_written_or_deleted_through_a_link_in_the_bundle(built: Workspace) -> None:
    moved = (built.out / "one").rename(built.folder / "moved")
    (built.out / "one").symlink_to(moved)
    assert "one is in the way" in built.refusal()
    shutil.rmtree(built.source / "one")
    built.build()
    assert (moved / "a.jsonl.gz").exists()


@pytest.mark.parametrize(
    ("ledger", "message"),
    [
        ({"version": 2, "written": "otherwise"}, "format version 2, newer than this rollwatch's 1"),
        ({"version": 1, "written": {"../spec.toml": {"size_bytes": 1, "sha256": ""}}}, "outside the bundle"),
        ([], "is damaged"),
    ],
)
def test_a_ledger_that_cannot_be_trusted_is_refused(built: Workspace, ledger: object, message: str) -> None:
    file = built.out / ".rollwatch-bundle/ledger.json"
    assert json.loads(file.read_text())["version"] == 1
    file.write_text(json.dumps(ledger))
    assert message in built.refusal()
    file.unlink()
    assert built.build()["files"] == 2


def test_a_build_that_cannot_fit_does_not_start(work: Workspace) -> None:
    work.use("[[files]]\ninclude = ['*.bin']\naction = 'copy'")
    os.truncate(work.write("sparse.bin", ""), shutil.disk_usage(work.folder).total + 1)
    assert "MB free" in work.refusal()
