"""`rollwatch report` for a terminal: the verdict first, then the sections that the log supports."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice, starmap

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from rollwatch.exporters.cards import card_of, cards_of, in_range, incident_status, is_standing, latest, unit_note
from rollwatch.exporters.redundancy import repeats, zeros
from rollwatch.exporters.terminal.answers import answer_sections
from rollwatch.exporters.terminal.text import badge, figure, overview, safe, sparkline, table
from rollwatch.exporters.terminal.trimode import trimode_sections
from rollwatch.processors.incidents.actions import action_sentence
from rollwatch.processors.lifecycle import Crash
from rollwatch.processors.signals import COMPONENT_PREFIX
from rollwatch.processors.snapshot import Detail, RunSnapshot, spark
from rollwatch.processors.windows import SourceWindow
from rollwatch.processors.wording import counted, cut, listed, percent

_SIGNAL_ORDER = (
    *("reward", COMPONENT_PREFIX, "batch_reward", "tied", "all_tied", "reward_missing", "trace_missing"),
    *(
        "invalid_payloads",
        "invalid_actions",
        "length",
        "length_words",
        "truncated",
        "one_token",
        "bracket_then_eos",
        "repetition",
    ),
    *("loss", "grad_norm", "entropy", "kl", "sampler_gap", "importance_ratio", "validation", "validation_loss"),
    *("preference_margin", "preference_accuracy", "value_loss", "distillation_loss", "tool_calls"),
    *("accuracy", "tool_failures", "sampler_logp_gap", "sampler_kl", "staleness", "expert_load", "balance_loss"),
)
_PHASES_SHOWN = 6
_INCIDENTS_SHOWN = 10
_CRASH_LINES_SHOWN = 8
_SAMPLE_STEPS_SHOWN = 6
_SAMPLE_CHARS = 160


def render_report(runs: Sequence[RunSnapshot]) -> Iterator[RenderableType]:
    sections = [overview(cards_of(runs, None)), _side_by_side(runs)] if len(runs) > 1 else []
    for section in [*sections, *(section for run in runs for section in _sections(run))]:
        yield Padding(section, (0, 0, 1, 0), expand=False)


def _shown_signals(runs: Sequence[RunSnapshot]) -> list[str]:
    """Return the signals that tell something of any of these runs."""
    left_out = [(run, {*zeros(run), *repeats(run)}) for run in runs]
    return _in_order([name for run, silent in left_out for name in run.signals if name not in silent])


def _in_order(names: list[str]) -> list[str]:
    logged = dict.fromkeys(names)
    return [
        name for kind in _SIGNAL_ORDER for name in logged if name == kind or (kind[-1] == "/" and name.startswith(kind))
    ]


def _side_by_side(runs: Sequence[RunSnapshot]) -> RenderableType:
    def change(run: RunSnapshot, name: str) -> str:
        summary = run.signals.get(name)
        return f"{in_range(summary.first, summary)} → {latest(run, name)}" if summary else "-"

    names = [name for name in _shown_signals(runs) if "/" not in name]
    if len(runs) > 4:
        names = [name for name in names if name in ("reward", "length", "loss", "entropy")]
        return table(
            "First → last", ["run", *names], ([run.name, *(change(run, n) for n in names)] for run in runs), [0]
        )
    rows = ([name, *(change(run, name) for run in runs)] for name in names)
    return table("First → last", ["signal", *(run.name for run in runs)], rows, [0])


def _sections(run: RunSnapshot) -> Iterator[RenderableType]:
    yield safe(f"━━ {run.name} ".ljust(80, "━"), "bold")
    yield Text.assemble(badge(run.health), "  ", safe(run.verdict))
    yield from _incidents(run)
    if run.crash:
        yield from _crash(run.crash)
    yield _facts(run)
    for suggestion in run.suggestions:
        lines = f"{suggestion.message} If so, put this in the config:", *suggestion.config.splitlines()
        yield Text("\n").join(safe(line, "dim") for line in lines)
    if run.answers:
        yield from answer_sections(run.answers)
    if run.detail is None:
        return
    if _shown_signals([run]):
        yield _signals(run, run.detail)
    if unmoved := _in_order(zeros(run)):
        yield safe(f"Every number is 0: {', '.join(unmoved)}.", "dim")
    if note := unit_note(run):
        yield Text(note, "dim")
    if run.train_records and run.not_logged:
        yield Text(f"Not logged: {', '.join(run.not_logged)}.", "dim")
    if run.data_sources:
        yield _data_sources(run)
    if run.detail.trimode:
        yield from trimode_sections(run.detail.trimode, run.totals)
    if rows := run.detail.comparisons:
        keys = ["role", "label", *sorted({key for row in rows for key in row} - {"role", "label", "message"})]
        cells = (
            [figure(v) if isinstance(v, float) else str(v) for v in (row.get(k, "-") for k in keys)] for row in rows
        )
        yield table("Evaluation comparisons", keys, cells, [0, 1])
    if run.detail.samples and not (run.answers and run.answers.changes):
        yield _samples(run.detail)


def _incidents(run: RunSnapshot) -> Iterator[RenderableType]:
    if (hidden := len(run.incidents) - _INCIDENTS_SHOWN) > 0:
        yield Text(f"{counted(hidden, 'earlier incident')} not shown; --json lists them all.", "dim")
    for incident in run.incidents[-_INCIDENTS_SHOWN:]:
        status = incident_status(incident)
        text = Text.assemble(
            f"Incident {incident.number}  ", badge(incident.severity), f"  {', '.join(incident.rules)}"
        )
        text.append(f"  (record {incident.record}, {status})\n", "dim").append(safe(incident.message))
        if is_standing(run, incident):
            text.append(f"\n{action_sentence(incident.action)}", "bold")
        if incident.sample is not None:
            text.append("\nSample: ", "dim").append(safe(_short(incident.sample), "italic"))
        yield text
    if notes := [alert for alert in run.alerts if alert.severity == "info"][-_INCIDENTS_SHOWN:]:
        yield Text("\n").join(safe(f"Note ({note.rule}): {note.message} {note.advice}", "dim") for note in notes)


def _crash(crash: Crash) -> Iterator[RenderableType]:
    """The end of the traceback or, for a kill, of the log."""
    if lines := (crash.traceback.splitlines() or crash.last_lines)[-_CRASH_LINES_SHOWN:]:
        title = Text("The traceback ends:" if crash.traceback else "The log ends:", "dim")
        yield Text("\n").join([title, *(safe(f"  {line}") for line in lines)])


def _facts(run: RunSnapshot) -> RenderableType:
    card = card_of(run, None)
    records = f"{run.train_records:,} training, {run.validation_records:,} validation"
    facts = {
        "Log": listed(run.sources or [run.source]) + (f" ({', '.join(run.formats)})" if run.formats else ""),
        "State": f"{card.state}, at step {card.step}" + (f", attempt {run.attempts}" if run.attempts > 1 else ""),
        "Learning": card.learning,
        "Records": records + (f", {batches:,} reward batches" if (batches := run.totals.get("reward_batches")) else ""),
        "Time": ", ".join(f"{phase} {percent(share)}" for phase, share in islice(run.phases.items(), _PHASES_SHOWN)),
        "Lost": ", ".join(f"{key} {percent(share)}" for key, share in run.failed_ratios.items() if share),
        "Time range": run.time_range and " → ".join(run.time_range),
        "Checkpoint": run.resume_from and (run.resume_from.path or f"step {run.resume_from.step}"),
        "Skipped": ", ".join(f"{count:,} {reason}" for reason, count in run.skipped.items()),
    }
    return Text("\n").join(
        Text.assemble((f"{name:<12}", "dim"), safe(str(fact))) for name, fact in facts.items() if fact
    )


def _signals(run: RunSnapshot, detail: Detail) -> RenderableType:
    def row(name: str) -> list[str]:
        summary = run.signals[name]
        change = summary.last - summary.first
        extremes = (in_range(value, summary) for value in (summary.min, summary.max))
        return [
            name,
            in_range(summary.first, summary),
            latest(run, name),
            "+" * (change > 0) + figure(change),
            *extremes,
            sparkline(spark(detail.series[name], 18)),
        ]

    made = table(
        "", ("signal", "first", "last", "change", "min", "max", "trend"), map(row, _shown_signals([run])), [0, 6]
    )
    for column in made.columns[1:]:
        column.no_wrap = True
    return made


def _data_sources(run: RunSnapshot) -> RenderableType:
    def row(name: str, one: SourceWindow) -> list[str]:
        zero, failed = ("-" if share is None else percent(share) for share in (one.zero_ratio, one.failed_ratio))
        return [name, figure(one.reward), zero, failed, figure(one.validation)]

    rows = starmap(row, run.data_sources.items())
    return table("Data sources, lately", ("source", "reward", "paid 0", "failed", "validation"), rows, [0])


def _samples(detail: Detail) -> RenderableType:
    steps = [list(group) for _, group in groupby(detail.samples, key=lambda sample: sample.step)]
    shown = [*steps[: -1 : max(1, -(-len(steps) // _SAMPLE_STEPS_SHOWN))], steps[-1]]
    rows = ([str(one.step), figure(one.tokens), _short(one.text)] for group in shown for one in group)
    return table("Sample completions", ("step", "tokens", "text"), rows, [2])


def _short(text: str) -> str:
    return cut(text, _SAMPLE_CHARS) or "(empty)"
