"""What the page reads. The daemon serves these documents, and a saved report carries them. They are no public API."""

import re
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from rollwatch.exporters.cards import (
    STALE_SECONDS,
    Card,
    action_due,
    card_of,
    incident_status,
    is_standing,
    trouble_at,
    unit_note,
)
from rollwatch.exporters.redundancy import repeats, zeros
from rollwatch.exporters.views import JobView, Watching, as_seen, is_muted
from rollwatch.processors.events import Fields
from rollwatch.processors.history.compare import Profile
from rollwatch.processors.history.groups import Band, Sweep, bands_of, judge_sweep
from rollwatch.processors.history.run_history import Attempt, RunFacts, RunHistory
from rollwatch.processors.incidents.alerts import Action
from rollwatch.processors.incidents.verdict import IncidentView
from rollwatch.processors.key_mapping.patterns import is_of_validation
from rollwatch.processors.snapshot import RunSnapshot

_SCORE = re.compile("reward|score|acc|pass", re.IGNORECASE)
_NO_MEAN = re.compile("(?<![a-z])(?:std|min|max|best|worst|maj|runtime|second)(?![a-z])", re.IGNORECASE)
_VALIDATION_LINES = 4


class Job(Struct, frozen=True):
    job: JobView
    is_cut: bool
    is_failing: bool  # it has failed, and has not been run since
    is_acknowledged: bool
    needs_attention: bool
    incident: tuple[int, int] | None  # the number and revision of its run's incident that stands for it


class Overview(Struct, frozen=True):
    now: float
    cards: list[Card]
    jobs: list[Job] = []
    watching: Watching = Watching()
    not_ready: str | None = None
    link_command: str | None = None  # how to get the secret, for a reader who has not given it


class IncidentDetail(Struct, frozen=True):
    """How an incident stands, and where it lies on the step axis."""

    status: str
    is_standing: bool
    action: Action | None
    trouble_at: float | None
    from_step: int | None
    to_step: int | None


class RunPage(Struct, frozen=True):
    run: RunSnapshot
    card: Card
    attempts: list[Attempt]
    details: dict[int, IncidentDetail]  # by incident
    signals: list[str]
    zeros: list[str]
    repeats: list[str]
    keys: list[str]
    validation_keys: list[str]  # to chart, where no validation signal is known
    unit_note: str | None
    has_samples: bool
    comparisons: list[Fields]
    settings: dict[str, str]


class Seeds(Struct, frozen=True):
    sweep: Sweep
    bands: list[dict[str, Band]]  # of each group, by signal


def seeds_of(profiles: Sequence[Profile]) -> Seeds | None:
    """Judge the groups of seeds among these runs. None if each run is a group by itself."""
    sweep, by_name = judge_sweep(profiles), {one.name: one for one in profiles}
    if len(sweep.groups) == len(profiles):
        return None
    counted = ([by_name[name] for name in group.counted] for group in sweep.groups)
    return Seeds(sweep, [bands_of(runs) if len(runs) > 1 else {} for runs in counted])


def shown_jobs(
    jobs: list[JobView], runs: list[RunSnapshot], is_known: Callable[[JobView], bool], kept_chars: int, now: float
) -> list[Job]:
    """Return the jobs by the time that the page gives for each, newest first."""
    by_name, shown, ended = {run.name: run for run in runs}, [], set()
    for job in sorted(jobs, key=lambda job: -(job.finished_at or job.started_at or job.queued_at)):
        is_failing, run = job.status == "failed" and (job.name, job.run) not in ended, by_name.get(job.run or "")
        if job.status in ("ok", "failed"):
            ended.add((job.name, job.run))
        open_ones = (one for one in run.incidents if not one.ending) if run and is_failing else ()
        incident = next((one for one in open_ones if one.rule == "job_failed"), None)
        is_acknowledged = bool(incident.acknowledged_at) if incident else is_failing and is_known(job)
        is_old = job.run is not None and now - (job.finished_at or now) > STALE_SECONDS
        is_quiet = is_old or is_acknowledged or bool(run and incident and is_muted(incident, run.mutes))
        is_cut = len(job.output) >= kept_chars
        # The cut may have gone through a colour code.
        output = (job.output.partition("\n")[2] or job.output) if is_cut else job.output
        seen = replace(job, summary=as_seen(job.summary), output=as_seen(output))
        named = (incident.number, incident.revision) if incident else None
        shown.append(Job(seen, is_cut, is_failing, is_acknowledged, is_failing and not is_quiet, named))
    return shown


def run_page(past: RunHistory, now: float | None) -> RunPage:
    run, history, facts = past.run, past.history, past.facts
    recoveries = [alert.ended_record for alert in run.alerts if alert.ending == "recovered" and alert.ended_record]
    steps_of_records = {row.number: row.step for row in history.rows("records", recoveries)}
    return RunPage(
        run=run,
        card=card_of(run, now),
        attempts=past.attempts,
        details={one.number: _detail_of(past, one, steps_of_records) for one in run.incidents},
        signals=facts.signals,
        zeros=zeros(run),
        repeats=repeats(run),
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


def _detail_of(past: RunHistory, incident: IncidentView, steps_of_records: dict[int, int]) -> IncidentDetail:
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
    action, since = action_due(run, incident), trouble_at(run, incident)
    return IncidentDetail(incident_status(incident), is_standing(run, incident), action, since, began, ended)
