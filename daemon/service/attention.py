"""Acknowledging incidents and muting runs, as asked from the command line or the page."""

import json
from fnmatch import fnmatchcase

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.jobs.requests import Acknowledged, AckRequest, Muted, MuteRequest
from rollwatch.daemon.logs import log
from rollwatch.daemon.service.fleet import Fleet
from rollwatch.daemon.store.schema import Acknowledgement, StoredMute
from rollwatch.daemon.store.store import Store
from rollwatch.processors.masking import excerpt
from rollwatch.processors.snapshot import Mute

MAX_MUTES = 1000
_NOTE_CHARS = 1000
_SETTING = "mutes"


class Mutes:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._mutes = store.setting(_SETTING, list[StoredMute]())

    def of(self, run: str, now: float) -> list[Mute]:
        return [Mute(one.rule, one.until) for one in self._mutes if one.until > now and fnmatchcase(run, one.runs)]

    def set(self, request: MuteRequest, fleet: Fleet, now: float) -> Muted:
        """A mute replaces the one with the same runs and rule, and one of no length lifts it."""
        names = [run.name for run in fleet.visible() if fnmatchcase(run.name, request.runs)]
        known = {rule.name for name in names or (None,) for rule in fleet.config.rules_for(name)}
        if request.rule is not None and request.rule not in known:
            raise UserError(f"there is no rule named {request.rule}; `rollwatch rules` lists them")

        def is_replaced(mute: StoredMute) -> bool:
            lifts_all = not request.seconds and request.rule is None
            return mute.runs == request.runs and (lifts_all or mute.rule == request.rule)

        kept = [mute for mute in self._mutes if mute.until > now and not is_replaced(mute)]
        if len(kept) >= MAX_MUTES:
            raise UserError(f"{MAX_MUTES:,} mutes are in force already; use a glob, or lift some")
        until = now + request.seconds
        self._mutes = kept + [StoredMute(request.runs, request.rule, until)] * bool(request.seconds)
        self._store.put("setting", _SETTING, self._mutes)
        log.info("muted" if request.seconds else "unmuted", runs=request.runs, rule=request.rule, until=until)
        return Muted(names, until)


def acknowledge(request: AckRequest, fleet: Fleet, now: float) -> Acknowledged:
    """Every incident that stands against the run's health."""
    run = next((run for run in fleet.visible() if run.name == request.run), None)
    if run is None:
        raise UserError(f"the daemon has no run named {request.run}; `rollwatch status` lists them")
    snapshot, note = run.snapshot(), request.note and excerpt(request.note, _NOTE_CHARS)
    standing = [one for one in snapshot.incidents if one.ending in (None, "run_ended", "run_abandoned")]
    standing = [one for one in standing if one.ending is None or one.attempt == snapshot.attempts]
    run.acknowledge({one.number: Acknowledgement(now, one.revision, note, request.false_alarm) for one in standing})
    log.info("acknowledged", run=run.name, incidents=len(standing), false_alarm=request.false_alarm)
    rules = list(dict.fromkeys(rule for incident in standing for rule in incident.rules))
    return Acknowledged(len(standing), _override(run.name, rules) if request.false_alarm and rules else None)


def _override(run: str, rules: list[str]) -> str:
    """As notes, these rules still show on the page, and page nobody."""
    literal = "".join(f"[{char}]" if char in "*?[" else char for char in run)
    quoted = json.dumps(literal, ensure_ascii=False).replace("\x7f", "\\u007f")
    settings = (f'rules.{rule if rule.isidentifier() else json.dumps(rule)}.severity = "info"\n' for rule in rules)
    return f"[[override]]\nruns = {quoted}\n" + "".join(settings)
