"""Holds an answer's reward against the solution that was printed with it."""

from rollwatch.processors import lazy
from rollwatch.processors.answers.features import final_answer
from rollwatch.processors.events import Rollout
from rollwatch.processors.key_mapping.patterns import scores_the_task

SAME_PAID, SAME_UNPAID = "same_paid", "same_unpaid"
ALIKE_PAID = "alike_paid"  # the same but for case or punctuation
ALIKE_UNPAID = "alike_unpaid:"  # followed by the answer and the solution, with a line break between them
WRONG_PAID, WRONG_UNPAID = "wrong_paid", "wrong_unpaid"

_NUMBER = lazy.pattern(r"-?\d{1,15}(?:\.\d{1,15})?")
_QUOTED_CHARS = 40
_FULL_REWARD = 1.0  # less may be partial credit for coming close, or for the format


def task_reward(reward: float | None, components: dict[str, float]) -> float | None:
    """Return the component that says whether the answer was right, or else the total."""
    return next((value for name, value in components.items() if scores_the_task(name)), reward)


def grade(rollout: Rollout) -> str | None:
    """Return how the reward agrees with the solution, or None where that cannot be told."""
    paid = task_reward(rollout.reward, rollout.components)
    if paid is None or rollout.solution is None:
        return None
    answer, solution = final_answer(rollout.text), final_answer(rollout.solution)
    if answer is None or solution is None:
        return None
    if answer == solution:
        return SAME_PAID if paid > 0 else SAME_UNPAID
    if _loosely(answer) == _loosely(solution):
        return ALIKE_PAID if paid > 0 else f"{ALIKE_UNPAID}{answer[:_QUOTED_CHARS]}\n{solution[:_QUOTED_CHARS]}"
    if _NUMBER.fullmatch(answer) and _NUMBER.fullmatch(solution) and float(answer) != float(solution):
        # A total may be paid for the format alone.
        is_of_the_task = any(map(scores_the_task, rollout.components)) or paid == _FULL_REWARD
        return WRONG_PAID if is_of_the_task and paid >= _FULL_REWARD else WRONG_UNPAID
    return None


def _loosely(text: str) -> str:
    return text.casefold().rstrip(".。! ")
