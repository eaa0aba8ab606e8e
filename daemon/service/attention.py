"""Acknowledging incidents and failed jobs, as asked from the command line or the page."""

import glob
import json
from collections.abc import Mapping

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.logs import log
from rollwatch.daemon.service.changes import Acknowledged, AckRequest, JobAckRequest
from rollwatch.daemon.service.registry import Registry
from rollwatch.daemon.store.schema import Acknowledgement
from rollwatch.daemon.store.store import Store
from rollwatch.daemon.text import toml_string
from rollwatch.exporters.cards import is_standing
from rollwatch.exporters.views import JobView
from rollwatch.processors.incidents.verdict import IncidentView
from rollwatch.processors.masking import excerpt
from rollwatch.processors.snapshot import RunSnapshot

_NOTE_CHARS = 1000
_UNDONE = 0  # no incident has this revision
_SETTING = "acknowledged_jobs"


def acknowledge(request: AckRequest, registry: Registry, now: float) -> Acknowledged:
    """Make, change or undo the acknowledgement of each incident that the request means."""
    run = registry.named(request.run)
    if run is None:
        raise UserError(f"the daemon has no run named {request.run}; `rollwatch status` lists them")
    if run.stored.inherited:
        raise UserError(f"{request.run} is being worked out again from its logs; try again in a moment")
    meant = _meant(request, run.snapshot())
    run.acknowledge({one.number: _acknowledgement(request, one, now, is_alone=len(meant) == 1) for one in meant})
    numbers = [one.number for one in meant]
    log.info("acknowledged", run=run.name, incidents=numbers, false_alarm=request.false_alarm, undo=request.undo)
    if request.undo:
        return Acknowledged(0, None, [one.number for one in meant if one.acknowledged_at])
    override = _override(run.name, meant[0].rules) if request.false_alarm and meant else None
    return Acknowledged(len(meant), override, numbers)


def _meant(request: AckRequest, run: RunSnapshot) -> list[IncidentView]:
    """Return the incident that is named, or else those that stand and are not yet acknowledged, or the only one."""
    if request.incident is not None:
        named = [one for one in run.incidents if one.number == request.incident]
        if not named:
            raise UserError(f"{run.name} has no incident {request.incident}")
        if not request.undo and request.revision not in (None, named[0].revision):
            raise UserError(f"Incident {request.incident} has got worse meanwhile. Read it again first.")
        return named
    standing = [one for one in run.incidents if is_standing(run, one)]
    new = [one for one in standing if not one.acknowledged_at]
    changes_a_note = request.note is not None and (request.undo or not new)
    if len(standing) > 1 and (request.false_alarm or changes_a_note):
        choices = "; ".join(f"{one.number} is {one.rule} ({one.severity})" for one in standing)
        raise UserError(f"say which incident of {run.name} you mean, with --incident: {choices}")
    return standing if request.undo else new or standing


def _acknowledgement(request: AckRequest, incident: IncidentView, now: float, *, is_alone: bool) -> Acknowledgement:
    keeps_note = request.note is None or (incident.note and not is_alone)
    note = incident.note if keeps_note else excerpt(request.note or "", _NOTE_CHARS) or None
    if request.undo:
        return Acknowledgement(now, _UNDONE, note, is_false_alarm=False)
    is_false_alarm = incident.is_false_alarm if request.false_alarm is None else request.false_alarm
    return Acknowledgement(incident.acknowledged_at or now, incident.revision, note, is_false_alarm)


def _override(run: str, rules: list[str]) -> str:
    """Write the override that makes these rules notes, which still show on the page and page nobody."""
    settings = (f'rules.{rule if rule.isidentifier() else json.dumps(rule)}.severity = "info"\n' for rule in rules)
    return f"[[override]]\nruns = {toml_string(glob.escape(run))}\n" + "".join(settings)


class KnownFailures:
    """The failed jobs that someone has acknowledged, where no run's incident stands for them."""

    def __init__(self, store: Store, spells: Mapping[str, str]) -> None:
        """`spells` has an id for each job of no run that keeps failing, which lasts until the job succeeds."""
        self._store, self._spells = store, spells
        self._keys = set(store.setting(_SETTING, list[str]()))

    def __contains__(self, job: JobView) -> bool:
        return self._key(job) in self._keys

    def set(self, request: JobAckRequest, jobs: list[JobView]) -> Acknowledged:
        failed = {job.id: self._key(job) for job in jobs if job.status == "failed"}
        if (key := failed.get(request.job)) is None:
            raise UserError(f"no failed job has the id {request.job}; /api/jobs lists them")
        self._keys = self._keys.intersection(failed.values()) - {key} | (set() if request.undo else {key})
        self._store.put("setting", _SETTING, sorted(self._keys))
        return Acknowledged(int(not request.undo))

    def _key(self, job: JobView) -> str:
        return self._spells.get(job.name, job.id) if job.run is None else job.id
