"""Acknowledging incidents and muting runs, as asked from the command line or the page."""

import glob
import json
import time
from fnmatch import fnmatchcase

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.jobs.requests import Acknowledged, AckRequest, Muted, MuteRequest
from rollwatch.daemon.logs import log
from rollwatch.daemon.service.registry import Registry
from rollwatch.daemon.store.schema import Acknowledgement, StoredMute
from rollwatch.daemon.store.store import Store
from rollwatch.daemon.text import toml_string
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

    def follow(self, old_name: str, name: str) -> None:
        """Keep a run's mutes in force under the name that a join or a split has given it."""
        now = time.time()
        lost = [
            one
            for one in self._mutes
            if one.until > now and fnmatchcase(old_name, one.runs) and not fnmatchcase(name, one.runs)
        ]
        if lost:
            self._mutes += [StoredMute(glob.escape(name), one.rule, one.until) for one in lost]
            self._store.put("setting", _SETTING, self._mutes)

    def set(self, request: MuteRequest, registry: Registry, now: float) -> Muted:
        """A mute replaces the one with the same runs and rule, and one of no length lifts it."""
        names = [run.name for run in registry.visible() if fnmatchcase(run.name, request.runs)]
        known = {rule.name for name in names or (None,) for rule in registry.config.rules_for(name)}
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


def acknowledge(request: AckRequest, registry: Registry, now: float) -> Acknowledged:
    """Every incident that stands against the run's health."""
    run = registry.named(request.run)
    if run is None:
        raise UserError(f"the daemon has no run named {request.run}; `rollwatch status` lists them")
    if run.stored.inherited:
        raise UserError(f"{request.run} is being worked out again from its logs; try again in a moment")
    snapshot, note = run.snapshot(), request.note and excerpt(request.note, _NOTE_CHARS)
    standing = [one for one in snapshot.incidents if one.ending in (None, "run_ended", "run_abandoned")]
    standing = [one for one in standing if one.ending is None or one.attempt == snapshot.attempts]
    run.acknowledge({one.number: Acknowledgement(now, one.revision, note, request.false_alarm) for one in standing})
    log.info("acknowledged", run=run.name, incidents=len(standing), false_alarm=request.false_alarm)
    rules = list(dict.fromkeys(rule for incident in standing for rule in incident.rules))
    return Acknowledged(len(standing), _override(run.name, rules) if request.false_alarm and rules else None)


def _override(run: str, rules: list[str]) -> str:
    """As notes, these rules still show on the page, and page nobody."""
    settings = (f'rules.{rule if rule.isidentifier() else json.dumps(rule)}.severity = "info"\n' for rule in rules)
    return f"[[override]]\nruns = {toml_string(glob.escape(run))}\n" + "".join(settings)
