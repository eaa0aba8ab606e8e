"""Whether one checkpoint is whole, as each trainer lays it out."""

import io
import json
import zipfile

import pytest

from rollwatch.daemon.checkpoints.layouts import read_checkpoint
from tests.support.folders import write

STATE = {"trainer_state.json": json.dumps({"global_step": 5, "log_history": []})}
HEADER = json.dumps({"w": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}}).encode()
TENSORS = len(HEADER).to_bytes(8, "little") + HEADER + bytes(16)
TRACKER = "../latest_checkpointed_iteration.txt"


def torch_file():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", bytes(100))
    return file.getvalue()


def shards(*ranks):
    return {f"actor/model_world_size_2_rank_{rank}.pt": torch_file() for rank in ranks}


WHOLE = {
    "a Trainer's": ("checkpoint-5", {"model.safetensors": TENSORS, **STATE}),
    "an adapter": ("checkpoint-5", {"adapter_model.safetensors": TENSORS, "adapter_config.json": "{}", **STATE}),
    "verl's": ("global_step_5", {"data.pt": "x", TRACKER: "5", **shards(0, 1)}),
    "Megatron's": ("iter_0000005", {"__0_0.distcp": "x", ".metadata": "x", TRACKER: "10"}),
}
NOT_WHOLE = {
    "no state yet": ("checkpoint-5", {"model.safetensors": TENSORS, "config.json": "{}"}),
    "half a state": ("checkpoint-5", {"model.safetensors": TENSORS, "trainer_state.json": '{"global_step": 5, "lo'}),
    "no weights": ("checkpoint-5", {"optimizer.pt": torch_file(), **STATE}),
    "empty weights": ("checkpoint-5", {"model.safetensors": "", **STATE}),
    "tensors cut short": ("checkpoint-5", {"model.safetensors": TENSORS[:-1], **STATE}),
    "an archive cut short": ("checkpoint-5", {"pytorch_model.bin": torch_file()[:-30], **STATE}),
    "an optimizer cut short": (
        "checkpoint-5",
        {"model.safetensors": TENSORS, "optimizer.pt": torch_file()[:40], **STATE},
    ),
    "a shard missing": ("checkpoint-5", {"model-00001-of-00002.safetensors": TENSORS, **STATE}),
    "marked": ("checkpoint-5", {"model.safetensors": TENSORS, "checkpoint-is-incomplete.txt": "", **STATE}),
    "verl's without its actor": ("global_step_5", {"data.pt": "x", "critic/model.pt": torch_file()}),
    "a rank of verl's missing": ("global_step_5", {"data.pt": "x", **shards(0)}),
    "not yet acknowledged": ("global_step_5", {"data.pt": "x", TRACKER: "4", **shards(0, 1)}),
    "Megatron's without metadata": ("iter_0000005", {"__0_0.distcp": "x"}),
}


@pytest.mark.parametrize("case", [*WHOLE, *NOT_WHOLE])
def test_a_checkpoint_is_whole_only_with_all_its_weights(tmp_path, case):
    name, files = (WHOLE | NOT_WHOLE)[case]
    for file, content in files.items():
        write(tmp_path / name, file, content)
    assert read_checkpoint(tmp_path / name).is_whole == (case in WHOLE)
