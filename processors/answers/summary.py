"""What a run's snapshot says of its answers."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.processors.answers.changes import Change
from rollwatch.processors.answers.prompts import Prompt
from rollwatch.processors.answers.state import Answers
from rollwatch.processors.incidents.alerts import Alert

_PROMPTS_SHOWN = 20


class AnswersView(Struct, frozen=True):
    samples: int  # all that were read, kept or not
    validation_samples: int
    kept: int
    changes: list[Change]
    never_rewarded: list[Prompt]  # the most sampled
    always_rewarded: list[Prompt]
    never_rewarded_prompts: int
    always_rewarded_prompts: int
    wasted_ratio: float | None  # of the training rollouts whose prompt is known, those spent on either kind


def view_answers(answers: Answers, alerts: Sequence[Alert]) -> AnswersView:
    never, always = answers.prompts.listed("never"), answers.prompts.listed("always")
    wasted = sum(one.samples for one in (*never, *always))
    return AnswersView(
        samples=answers.samples,
        validation_samples=answers.validation_samples,
        kept=answers.kept,
        changes=[_as_alerted(change, alerts) for change in answers.changes()],
        never_rewarded=never[:_PROMPTS_SHOWN],
        always_rewarded=always[:_PROMPTS_SHOWN],
        never_rewarded_prompts=len(never),
        always_rewarded_prompts=len(always),
        wasted_ratio=wasted / answers.prompts.samples if answers.prompts.samples else None,
    )


def _as_alerted(change: Change, alerts: Sequence[Alert]) -> Change:
    """Tell a change that has raised an alert in that alert's words, so that one report gives it one onset."""
    is_a_fall = (change.after or 0) < (change.before or 0)
    subject = change.message.partition(" went from ")[0].replace("</", "<") + " went from "
    standing = (one for one in alerts if one.ending in (None, "run_ended") and (one.rule == "tag_lost") == is_a_fall)
    alert = next((one for one in standing if one.text.replace("</", "<").startswith(subject)), None)
    if alert is None or alert.onset_step is None or ("validation answers" in alert.text) != change.is_validation:
        return change
    return replace(change, message=f"{alert.text}, from step {alert.onset_step}.", from_step=alert.onset_step)
