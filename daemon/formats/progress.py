"""How far a run will go, and whether it is there, for files of JSON lines that have no closing line."""

from rollwatch.processors.assembly.keys import as_number, as_step
from rollwatch.processors.events import Fields

_TINKER_DONE = "progress/done_frac"  # after this row's step, which counts from 0


def total_steps(fields: Fields) -> int | None:
    if "current_steps" in fields:
        # LLaMA-Factory's later evaluations count their own batches under the same keys.
        return as_step(fields.get("total_steps")) if "loss" in fields else None
    step, done = as_step(fields.get("step")), as_number(fields.get(_TINKER_DONE))
    if step is not None and done is not None and 1e-9 < done <= 1:
        return as_step(round((step + 1) / done) - 1)
    return as_step(fields.get("max_steps"))


def is_complete(fields: Fields) -> bool:
    is_llama_factorys_last = "current_steps" in fields and fields.get("percentage") == 100 and "loss" not in fields
    return is_llama_factorys_last or fields.get(_TINKER_DONE) == 1
