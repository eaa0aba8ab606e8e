"""`Callback`: what a Hugging Face Trainer knows, and its console hides. It does not import transformers."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollwatch._recording import FILE_NAME, Recording, contained, numbers_in

if TYPE_CHECKING:
    from transformers import TrainerCallback
else:
    TrainerCallback = object

_SIGN_OF_LIFE_SECONDS = 5.0


class Callback(TrainerCallback):
    """Records a Trainer's run in a file that `rollwatch run` can follow. It never raises.

    The file is `path`, or else `rollwatch.jsonl` in the Trainer's `output_dir`.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = path
        self._training: _Training | None = None

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., None]:
            """Ignore any other event. A Trainer calls every event on every callback, and new versions add events."""
            if not name.startswith("on_"):
                raise AttributeError(name)
            return lambda *_, **__: None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        with contained():
            folder = Path(args.output_dir).absolute()
            path = folder / FILE_NAME if self._path is None else Path(self._path)
            recording = Recording(path, is_first_rank=state.is_world_process_zero, ends_with_script=False)
            self._training = _Training(recording, folder, state.global_step)
            recording.begin(step=state.global_step, total_steps=state.max_steps)
            recording.write_settings(args.to_dict())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._tell(lambda training: training.take_step(state.global_step, state.max_steps))

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._tell(_Training.keep_busy)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._tell(_Training.keep_busy)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        self._tell(lambda training: training.log(state.global_step, logs or {}))

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._tell(lambda training: training.note_save(state.global_step))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._tell(lambda training: training.end(state.global_step, state.max_steps))

    def _tell(self, news: Callable[["_Training"], None]) -> None:
        if self._training is not None:
            with contained():
                news(self._training)


class _Training:
    """One call of `Trainer.train`."""

    def __init__(self, recording: Recording, folder: Path, step: int) -> None:
        self.recording, self._folder = recording, folder
        self._step, self._step_at = step, time.monotonic()  # as last written
        self._busy_at = self._step_at
        self._checkpoints = self._on_disk()

    def take_step(self, step: int, total_steps: int) -> None:
        self.recording.note_training()
        seconds = (now := time.monotonic()) - self._step_at
        if step > self._step and (seconds >= _SIGN_OF_LIFE_SECONDS or step == total_steps):
            self.recording.write("progress", step=step, step_seconds=seconds / (step - self._step))
            self._step, self._step_at, self._busy_at = step, now, now

    def keep_busy(self) -> None:
        if (now := time.monotonic()) - self._busy_at >= _SIGN_OF_LIFE_SECONDS:
            self._busy_at = now
            self.recording.write("busy")

    def log(self, step: int, logs: Mapping[str, object]) -> None:
        if "train_runtime" not in logs:  # the closing summary is no step
            self.recording.write("metrics", step=step, metrics=dict(numbers_in(logs)))

    def note_save(self, step: int) -> None:
        """Record a save. By now the checkpoint is whole, and `save_total_limit` has taken its toll."""
        before, self._checkpoints = self._checkpoints, self._on_disk()
        path = str(self._checkpoints[step]) if step in self._checkpoints else None
        self.recording.write("saved", step=step, path=path, deleted=sorted(before.keys() - self._checkpoints.keys()))

    def end(self, step: int, total_steps: int) -> None:
        (self.recording.end if step >= total_steps else self.recording.end_early)()

    def _on_disk(self) -> dict[int, Path]:
        by_name = {path.name.removeprefix("checkpoint-"): path for path in self._folder.glob("checkpoint-*")}
        return {int(step): path for step, path in by_name.items() if step.isdecimal()}
