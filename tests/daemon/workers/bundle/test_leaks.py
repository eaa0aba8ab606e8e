"""What is withheld stays so under any other name, and out of the bundle's own tables."""

import pytest

PUBLIC = "[[files]]\ninclude = ['public/**']\naction = 'copy'\n"
FORBID = "[redact]\nforbid = ['alice']\n"


def link(work, kind, path, target):
    (work.source / path).parent.mkdir(parents=True, exist_ok=True)
    getattr(work.source / path, kind)(work.source / target)


@pytest.mark.parametrize("kind", ["symlink_to", "hardlink_to"])
@pytest.mark.parametrize(
    ("rest", "fault"),
    [
        ("exclude = ['private']", "is excluded"),
        ("exclude = ['**/a.jsonl']", "is excluded"),
        ("[[absent]]\ninclude = ['private/*']", "is listed as absent"),
        ("[[files]]\ninclude = ['private/*']\naction = 'copy'\ndrop = ['prompt']", "has another"),
    ],
)
def test_a_link_publishes_no_more_than_its_target_would(work, kind, rest, fault):
    work.use(PUBLIC + rest)
    work.write_rows("private/a.jsonl", {"prompt": "secret"})
    link(work, kind, "public/b.jsonl", "private/a.jsonl")
    assert f"public/b.jsonl is, through a link, the same file as private/a.jsonl, which {fault}" in work.refusal()
    assert not work.out.exists()


@pytest.mark.parametrize(("excluded", "target"), [("store", "store"), ("private", "private"), ("store/*", "private")])
def test_nor_does_a_link_to_a_folder_or_to_another_link(work, excluded, target):
    work.use(PUBLIC.replace("**", "*/.env") + f"exclude = ['{excluded}']")
    work.write("store/.env", "secret")
    link(work, "symlink_to", "private", "store")
    link(work, "symlink_to", "public/run", target)
    assert "which is excluded" in work.refusal()


def test_links_that_withhold_nothing_are_published(work):
    work.use("[[files]]\ninclude = ['*/*.jsonl']\naction = 'copy'\nexclude = ['latest']")
    work.write_rows("run/a.jsonl", {})
    link(work, "symlink_to", "latest", "run")
    link(work, "symlink_to", "best", "run")
    work.build()
    assert list(work.manifest()) == ["best/a.jsonl", "run/a.jsonl"]


@pytest.mark.parametrize(
    ("path", "rest"),
    [
        ("public/alice-run/b.jsonl", ""),
        ("alice.bin", "[[absent]]\ninclude = ['*.bin']"),
        ("other", "[[absent]]\nlabel = 'kept by alice'"),
        ("other", "note = 'ask alice'"),
    ],
)
def test_a_forbidden_string_in_a_path_or_a_note_stops_the_build(work, path, rest):
    work.use(FORBID + PUBLIC + rest)
    work.write_rows("public/a.jsonl", {})
    work.write_rows(path, {})
    assert "holds the forbidden text 'alice'" in work.refusal()
    assert not any(file.is_file() and file.stat().st_size for file in work.out.rglob("*"))


def test_a_name_that_becomes_forbidden_leaves_the_bundle_and_its_ledger(work):
    work.use(PUBLIC)
    work.write_rows("public/a.jsonl", {})
    work.write_rows("public/alice/b.jsonl", {})
    work.build()
    work.use(FORBID + PUBLIC + "exclude = ['public/alice']")
    work.build()
    for file in work.out.rglob("*"):
        assert file.name != "alice" and (file.is_dir() or b"alice" not in file.read_bytes())
