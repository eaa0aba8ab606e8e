"""Reads one checkpoint as its trainer lays it out, and tells whether its weights are all there. It may block."""

import json
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from rollwatch.processors import lazy
from rollwatch.processors.events import Signals, Weights
from rollwatch.processors.key_mapping.layout import as_number, layout_of, training_signals

NUMBERED = lazy.pattern(r"(?:checkpoint-|global_step_?|iter_|step[-_])(\d{1,12})(?:\.(?:pth?|ckpt|safetensors|bin))?")
_TRAINER_STATE = "trainer_state.json"
_NOT_WEIGHTS = lazy.pattern(
    r"(?:training_args|optim|scheduler|scaler|rng_state|random_states|extra_state|tokenizer|spiece).*"
    r"|data\.pt|latest|.*\.(?:jsonl?|txt|md|ya?ml|jinja|py|log|lock|tmp)"
)
_BEING_WRITTEN = lazy.pattern(r"checkpoint-is-incomplete\.txt|.*\.(?:tmp|incomplete|partial)")
_SHARD_OF = lazy.pattern(r"(.*)-\d{5}-of-(\d{5})\.\w+|(model)_world_size_(\d+)_rank_\d+\.pt")
_MOST_JSON_BYTES = 256 * 2**20
_ROWS_KEPT = 256  # more than a buffered console can lag behind a save
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


class StateRow(Struct, frozen=True):
    step: int
    epoch: float | None
    signals: Signals


class TrainerState(Struct, frozen=True):
    """What a Hugging Face Trainer had logged when it saved."""

    step: int
    rows: list[StateRow]  # the latest training rows


class OnDisk(Struct, frozen=True):
    path: Path
    is_whole: bool
    modified_ns: list[int]  # of each file of weights
    state: TrainerState | None = None

    @property
    def number(self) -> int:
        return number_in(self.path) or 0

    def weights(self) -> Weights:
        return Weights(len(self.modified_ns), max(self.modified_ns))

    def still_has(self, weights: Weights) -> bool:
        """Whether all of these weights are still there. Files may have been added, as by a merge of its shards."""
        return sum(modified <= weights.modified_ns for modified in self.modified_ns) >= weights.files


def number_in(path: Path) -> int | None:
    return int(name[1]) if (name := NUMBERED.fullmatch(path.name)) else None


def read_checkpoint(path: Path, *, was_whole: bool = False) -> OnDisk:
    """Read a folder or, for a plain loop, one file. Of one that `was_whole`, only its files' times are needed."""
    with suppress(OSError):
        files = [path] if path.is_file() else [Path(top, name) for top, _, names in os.walk(path) for name in names]
        of_the_policy = path / "actor" if (path / "data.pt").exists() or (path / "critic").exists() else path  # verl
        weights = [one for one in files if one.is_relative_to(of_the_policy) and not _NOT_WEIGHTS.fullmatch(one.name)]
        modified_ns = [file.stat().st_mtime_ns for file in weights]
        if was_whole:
            return OnDisk(path, True, modified_ns)
        state = _state_in(path)
        is_whole = (
            any(file.stat().st_size for file in weights)
            and all(_is_complete(file) for file in files if file in weights or file.stat().st_size)
            and _has_every_shard(weights)
            and not any(_BEING_WRITTEN.fullmatch(file.name) for file in files)
            and (state is not None or not _is_a_trainers(path))
            and _is_acknowledged(path)
        )
        return OnDisk(path, is_whole, modified_ns, state)
    return OnDisk(path, False, [])


def _is_a_trainers(path: Path) -> bool:
    """Whether a Trainer made this folder. It writes its state last, so one without that is half written."""
    signs = (path / name for name in (_TRAINER_STATE, "training_args.bin", "config.json", "adapter_config.json"))
    return path.name.startswith("checkpoint-") and (
        any(sign.exists() for sign in signs) or any(path.parent.glob(f"checkpoint-*/{_TRAINER_STATE}"))
    )


def _is_acknowledged(path: Path) -> bool:
    """Whether a save has ended. verl and Megatron then write its number beside it, perhaps many steps later."""
    with suppress(OSError, ValueError):
        if number := number_in(path):
            return number <= int((path.parent / "latest_checkpointed_iteration.txt").read_bytes()[:32])
    return True


def _has_every_shard(weights: list[Path]) -> bool:
    sets: dict[tuple[Path, str, int], int] = {}
    for file in weights:
        if name := _SHARD_OF.fullmatch(file.name):
            key = file.parent, name[1] or name[3], int(name[2] or name[4])
            sets[key] = sets.get(key, 0) + 1
    is_listed = all((file.parent / ".metadata").exists() for file in weights if file.suffix == ".distcp")
    return is_listed and all(found >= expected for (_, _, expected), found in sets.items())


def _is_complete(file: Path) -> bool:
    """Whether a file is as long as it says. `torch.save` writes a zip archive, and safetensors list their offsets."""
    if file.suffix not in (".safetensors", ".bin", ".pt", ".pth", ".ckpt"):
        return True
    with file.open("rb") as opened:
        head = opened.read(9)
        if head.startswith(b"PK\3\4"):
            from zipfile import is_zipfile  # which few reports need

            return is_zipfile(opened)
        if file.suffix != ".safetensors" or head[8:] != b"{":
            return bool(head)
        with suppress(*_UNREADABLE):
            header_bytes = int.from_bytes(head[:8], "little")
            tensors = json.loads(b"{" + opened.read(min(header_bytes - 1, _MOST_JSON_BYTES)))
            ends = [one["data_offsets"][1] for name, one in tensors.items() if name != "__metadata__"]
            return bool(8 + header_bytes + max(ends, default=0) <= file.stat().st_size)
    return False


def _state_in(folder: Path) -> TrainerState | None:
    with suppress(OSError):
        if (status := (path := folder / _TRAINER_STATE).stat()).st_size <= _MOST_JSON_BYTES and path.is_file():
            return _parsed_state(path, status.st_ctime_ns, status.st_size)
    return None


@lru_cache(maxsize=128)
def _parsed_state(path: Path, _changed_ns: int, _size_bytes: int) -> TrainerState | None:
    with suppress(*_UNREADABLE):
        saved = json.loads(path.read_bytes())
        rows = [
            StateRow(int(row["step"]), as_number(row.get("epoch")), training_signals(layout, row))
            for row in saved.get("log_history", [])[-_ROWS_KEPT:]
            if (layout := layout_of(tuple(row))).defining
        ]
        return TrainerState(int(saved["global_step"]), rows)
    return None
