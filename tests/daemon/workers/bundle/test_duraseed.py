"""The shipped spec, on a checkout with one file of each kind."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from rollwatch.daemon.cli import main
from tests.daemon.workers.bundle.workspace import Workspace, bundle, snapshot

MATH = "runs/math/revision-sd-20260926/s2"
CLONE = "endpoint-clone/endpoint-clone-20260910T162817Z"
CORPUS = f"runs/{CLONE}/acquisition/corpus/group-0000/samples.json"
ADAPTER = f"artifacts/{CLONE}/adapters/u10/adapter_config.json"
JAILBREAK = "ai2-adapt-dev/tulu_v3.9_wildjailbreak_decontaminated_50k"
TRAINING_NOTE = "prompt_token_ids removed (third-party prompt); decoded text added"


@pytest.fixture
def checkout(work: Workspace, tokenizer: Path) -> Workspace:
    generation = {"prompt_token_ids": [3], "generation": {"prompt_token_ids": [3], "completion_token_ids": [1, 2]}}
    for path in (
        "runs/decision-probe/dc-20260924/M0/u1/think.jsonl",
        "runs/decision-probe/dc-20260924/M0/u1/scratch.jsonl",
        "runs/decision-probe/dc-20260923/M0/u1/think.jsonl",
        f"{MATH}/eval/aime/M0/u5-free.partial.jsonl",
        "runs/math/unlisted/eval/aime/M0/u0-free.jsonl",
    ):
        work.write_rows(path, {"task_id": "t"})
    work.write_rows(f"{MATH}/eval/aime/M0/u0-free.jsonl", {"task_id": "t", "sampler_path": "tinker://x"})
    work.write_rows(f"{MATH}/habit.jsonl", {"id": f"{JAILBREAK}_1", **generation}, {"id": "oasst_1", **generation})
    work.write_rows(f"{MATH}/sharp-t03.jsonl", {"generation": None}, generation)
    work.write(f"{MATH}/arms.json", '{"D":["t"]}')
    np.savez(work.source / MATH / "scores.npz", task_ids=np.array(["a", "b", "c"]))
    work.write(CORPUS, json.dumps({"sampler_path": "tinker://x", "records": [{"sampler_path": "tinker://x"}]}))
    work.write(ADAPTER, "{}")
    assert bundle("--duraseed", work.source, "--out", work.out, "--tokenizer", tokenizer).status == 0
    return work


def test_the_manifest_lists_what_the_paper_publishes(checkout: Workspace) -> None:
    *listed, states = checkout.manifest().values()
    assert [(line["path"], line["rows"], line["note"]) for line in listed] == [
        ("runs/decision-probe/dc-20260924/M0/u1/think.jsonl.gz", "1", ""),
        (f"{CORPUS}.gz", "1", "Tinker checkpoint URIs removed"),
        (f"{MATH}/arms.json", "", ""),
        (f"{MATH}/eval/aime/M0/u0-free.jsonl.gz", "1", "Tinker checkpoint URIs removed"),
        (f"{MATH}/habit.jsonl.gz", "1", f"{TRAINING_NOTE}; 1 rows withheld (WildJailbreak, WildGuardMix prompts)"),
        (f"{MATH}/habit_withheld.jsonl.gz", "1", "ids of the withheld habit rows, no text"),
        (f"{MATH}/scores.npz", "3", ""),
        (f"{MATH}/sharp-t03.jsonl.gz", "2", TRAINING_NOTE),
        (ADAPTER, "", "not included, available on request"),
    ]
    assert (listed[-1]["bytes"], listed[-1]["sha256"]) == ("2", hashlib.sha256(b"{}").hexdigest())
    assert (states["rows"], states["bytes"]) == ("86", "")
    assert checkout.verify().status == 0


def test_totals_are_by_run(checkout: Workspace) -> None:
    lines = (checkout.out / "TOTALS.csv").read_bytes().decode().split("\r\n")
    assert [line.rsplit(",", 2)[0] for line in lines] == [
        "group,files,rows",
        "decision-probe/dc-20260924,1,1",
        f"{CLONE},1,1",
        "math/revision-sd-20260926,6,8",
        "total,8,10",
        "",
    ]


def test_prompts_and_checkpoint_addresses_are_gone(checkout: Workspace) -> None:
    assert checkout.rows(f"{MATH}/habit.jsonl") == [
        {"id": "oasst_1", "generation": {"completion_token_ids": [1, 2], "completion_text": "one two"}}
    ]
    assert checkout.unzipped(CORPUS) == b'{"records": [{}]}'


def test_the_printed_spec_builds_the_same_bundle(
    checkout: Workspace, tokenizer: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    shipped = snapshot(checkout.out)
    assert main(["bundle", "--print-spec"]) == 0
    checkout.spec = checkout.write("bundle.toml", capsys.readouterr().out)
    checkout.out = checkout.folder / "second"
    checkout.build("--tokenizer", tokenizer)
    assert snapshot(checkout.out) == shipped


def test_a_checkout_given_by_a_link_may_not_hold_the_bundle(work: Workspace) -> None:
    (link := work.folder / "link").symlink_to(work.source)
    assert "overlap" in bundle("--duraseed", link, "--out", work.source / "bundle").stderr
