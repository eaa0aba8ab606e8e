"""What the page reads. The daemon serves these documents, and a saved report carries them. They are no public API."""

import re

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.exporters.cards import Card, card_of, incident_status, is_standing, unit_note
from rollwatch.exporters.views import JobView, as_seen
from rollwatch.processors.events import Fields
from rollwatch.processors.history.run_history import Attempt, RunFacts, RunHistory
from rollwatch.processors.incidents.verdict import IncidentView
from rollwatch.processors.key_mapping.patterns import is_of_validation
from rollwatch.processors.snapshot import RunSnapshot

_SCORE = re.compile("reward|score|acc|pass", re.IGNORECASE)
_NO_MEAN = re.compile("(?<![a-z])(?:std|min|max|best|worst|maj|runtime|second)(?![a-z])", re.IGNORECASE)
_VALIDATION_LINES = 4


class Job(Struct, frozen=True):
    job: JobView
    is_cut: bool


class Overview(Struct, frozen=True):
    now: float
    cards: list[Card]
    jobs: list[Job]
    problems: list[str]
    not_ready: str | None


class Episode(Struct, frozen=True):
    """How an incident stands, and where it lies on the step axis."""

    status: str
    is_standing: bool
    from_step: int | None
    to_step: int | None


class RunPage(Struct, frozen=True):
    run: RunSnapshot
    card: Card
    attempts: list[Attempt]
    episodes: dict[int, Episode]  # by incident
    signals: list[str]
    keys: list[str]
    validation_keys: list[str]  # to chart, where no validation signal is known
    unit_note: str | None
    has_samples: bool
    comparisons: list[Fields]
    settings: dict[str, str]


def shown_job(job: JobView, kept_chars: int) -> Job:
    is_cut = len(job.output) >= kept_chars
    # The cut may have gone through a colour code.
    output = (job.output.partition("\n")[2] or job.output) if is_cut else job.output
    return Job(replace(job, summary=as_seen(job.summary), output=as_seen(output)), is_cut)


def run_page(past: RunHistory, now: float | None) -> RunPage:
    run, history, facts = past.run, past.history, past.facts
    recoveries = [alert.ended_record for alert in run.alerts if alert.ending == "recovered" and alert.ended_record]
    steps_of_records = {row.number: row.step for row in history.rows("records", recoveries)}
    return RunPage(
        run=run,
        card=card_of(run, now),
        attempts=past.attempts,
        episodes={one.number: _episode(past, one, steps_of_records) for one in run.incidents},
        signals=facts.signals,
        keys=facts.keys,
        validation_keys=_validation_keys(facts) if run.validation_records else [],
        unit_note=unit_note(run),
        has_samples=bool(history.count("rollouts") or history.count("samples")),
        comparisons=facts.comparisons,
        settings=facts.settings,
    )


def _validation_keys(facts: RunFacts) -> list[str]:
    """Return the keys that look most like a validation's scores. Rules need more proof than a chart does."""
    if not {"validation", "validation_loss"}.isdisjoint(facts.signals):
        return []
    means = [key for key in facts.keys if is_of_validation(key) and not _NO_MEAN.search(key)]
    return ([key for key in means if _SCORE.search(key)] or means)[:_VALIDATION_LINES]


def _episode(past: RunHistory, incident: IncidentView, steps_of_records: dict[int, int]) -> Episode:
    run = past.run
    members = [alert for alert in run.alerts if alert.incident == incident.number]
    # The incident's own onset is that of its first sign, which need not be the step that its headline names.
    named = (one.onset_step for one in members if one.message == incident.headline and one.onset_step is not None)
    began = next(named, incident.onset_step)
    if began is None:
        began = ended = None if incident.rule == "job_failed" else incident.step
    elif incident.ending == "recovered":
        ended = max(steps_of_records.get(alert.ended_record or 0, began) for alert in members)
    else:
        ended = next((one.last_step for one in past.attempts if one.number == incident.attempt), began)
    return Episode(incident_status(incident), is_standing(run, incident), began, ended)
