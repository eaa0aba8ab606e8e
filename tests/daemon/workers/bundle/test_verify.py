import shutil

import pytest

from tests.daemon.workers.bundle.workspace import GZIP_ALL, Workspace


@pytest.fixture
def built(work: Workspace) -> Workspace:
    work.use(GZIP_ALL + "[[absent]]\ninclude = ['*.bin']\n[[absent]]\nlabel = 'states'\nrows = 3")
    work.write("model.bin", "weights")
    for name in "abcd":
        work.write_rows(f"run/{name}.jsonl", {"name": name})
    work.build()
    return work


def test_a_downloaded_bundle_verifies_without_its_source_or_ledger(built: Workspace) -> None:
    shutil.rmtree(built.source)
    shutil.rmtree(built.out / ".rollwatch-bundle")
    (built.out / "README.md").write_text("a dataset card")
    outcome = built.verify()
    assert (outcome.status, outcome.result["files"], outcome.result["problems"]) == (0, 4, [])


def test_every_fault_is_named(built: Workspace) -> None:
    a, b, c, d = sorted((built.out / "run").iterdir())
    size = a.stat().st_size
    a.write_bytes(bytes(size))
    b.write_bytes(b"x")
    c.rename(c.with_name("stray"))
    d.symlink_to(d.rename(built.folder / "elsewhere"))
    outcome = built.verify()
    assert (outcome.status, outcome.result["ok"]) == (1, False)
    assert outcome.result["problems"] == [
        "run/a.jsonl.gz: its SHA-256 differs from the manifest's",
        f"run/b.jsonl.gz: 1 bytes, but the manifest says {size}",
        "run/c.jsonl.gz: missing",
        "run/d.jsonl.gz: leads out of the bundle through a symbolic link",
        "run/stray: not in the manifest",
    ]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("MANIFEST.csv", "run/a.jsonl.gz,1", "run/a.jsonl.gz,2", "disagree"),
        ("MANIFEST.csv", "run/a.jsonl.gz", "../spec.toml", "outside the bundle"),
        ("MANIFEST.csv", ",", ";", "does not have the columns"),
        ("TOTALS.csv", "total,4", "total,3", "disagree"),
        ("TOTALS.csv", "run,4", "run,5", "disagree"),
    ],
)
def test_an_edited_table_fails(built: Workspace, name: str, old: str, new: str, message: str) -> None:
    (built.out / name).write_text((built.out / name).read_text().replace(old, new))
    outcome = built.verify()
    assert outcome.status == 1
    assert message in outcome.stderr


def test_a_manifest_saved_again_with_a_mark_and_other_line_ends_verifies(built: Workspace) -> None:
    manifest = built.out / "MANIFEST.csv"
    manifest.write_text(manifest.read_text() + "\n", encoding="utf-8-sig")
    assert built.verify().status == 0


def test_a_folder_that_is_no_bundle_is_bad_input(work: Workspace) -> None:
    outcome = work.verify()
    assert outcome.status == 2
    assert "has no MANIFEST.csv" in outcome.stderr
