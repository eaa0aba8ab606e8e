"""What the model wrote, for a terminal."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from rollwatch.exporters.terminal.text import safe
from rollwatch.processors.answers.browse import Answer, Group
from rollwatch.processors.answers.summary import AnswersView
from rollwatch.processors.wording import counted, number, percent

_CHANGES_SHOWN, _PROMPTS_SHOWN = 5, 5
_QUOTED_CHARS = 200
_SIDE_BY_SIDE = 4


def answer_sections(answers: AnswersView) -> Iterator[RenderableType]:
    lines = [Text(f"What changed in the answers ({share_kept(answers)})", "bold")]
    for place, change in enumerate(answers.changes[:_CHANGES_SHOWN], 1):
        lines.append(safe(f"{place}. {change.message}"))
        if place == 1:
            examples = ("early", change.early_sample), ("late", change.late_sample)
            lines += (safe(f"   {when}: {_quoted(text or '')}", "dim") for when, text in examples)
    yield Text("\n").join(lines if answers.changes else [*lines, Text("Nothing beyond noise.")])
    kinds = (
        ("never", answers.never_rewarded, answers.never_rewarded_prompts),
        ("always", answers.always_rewarded, answers.always_rewarded_prompts),
    )
    lines = []
    for outcome, prompts, count in (kind for kind in kinds if kind[2]):
        hint = f"`rollwatch samples --prompts {outcome}` lists them."
        lines.append(Text.assemble((f"{counted(count, 'prompt')} {outcome} rewarded. ", "bold"), (hint, "dim")))
        lines += (
            safe(f"   {_quoted(one.prompt)} ({counted(one.samples, 'sample')})") for one in prompts[:_PROMPTS_SHOWN]
        )
    if lines:
        yield Text("\n").join(
            [*lines, Text(f"Such prompts took {percent(answers.wasted_ratio or 0)} of the rollouts.")]
        )


def share_kept(answers: AnswersView) -> str:
    return f"{answers.kept:,} of {counted(answers.samples, 'sample')} kept, {answers.kept / answers.samples:.1%}"


def group_sections(group: Group) -> Iterator[RenderableType]:
    """Yield a prompt, and then its answers side by side."""
    step = None if group.step is None else f"step {group.step}"
    facts = step, f"attempt {group.attempt}" * (group.attempt > 1), "validation" * group.is_validation, group.source
    yield safe(f"── {', '.join(filter(None, facts))} ".ljust(60, "─"), "bold")
    for label, text in ("Prompt", group.prompt), ("Solution", group.solution):
        if text is not None:
            yield Text.assemble((f"{label}: ", "dim"), _whole(text))
    for start in range(0, len(group.answers), _SIDE_BY_SIDE):
        answers, grid = group.answers[start : start + _SIDE_BY_SIDE], Table.grid(padding=(0, 2), expand=True)
        for _ in answers:
            grid.add_column(ratio=1, overflow="fold")
        grid.add_row(*(safe(_scores(one), "dim") for one in answers))
        grid.add_row(*(_whole(one.text or "(empty)") for one in answers))
        yield from (grid, Text())


def _scores(answer: Answer) -> str:
    scores = ("reward", answer.reward), *answer.components.items(), ("advantage", answer.advantage)
    return ", ".join(f"{name} {number(value)}" for name, value in scores if value is not None)


def _whole(text: str) -> Text:
    return Text("\n").join(map(safe, text.split("\n")))


def _quoted(text: str) -> str:
    text = " ".join(text.split())
    return (
        text if len(text) <= _QUOTED_CHARS else f"{text[: _QUOTED_CHARS // 2]} … {text[-_QUOTED_CHARS // 2 :]}"
    ) or "(empty)"
