"""The mutes in force, each for a glob of runs."""

import glob
import re
import time
from fnmatch import fnmatchcase

from msgspec.structs import replace

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.logs import log
from rollwatch.daemon.service.changes import Muted, MuteRequest
from rollwatch.daemon.service.registry import Registry
from rollwatch.daemon.store.schema import StoredMute
from rollwatch.daemon.store.store import Store
from rollwatch.exporters.views import MuteView
from rollwatch.processors.snapshot import Mute

MAX_MUTES = 1000
_SETTING = "mutes"


class Mutes:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._mutes = store.setting(_SETTING, list[StoredMute]())

    def of(self, run: str, now: float) -> list[Mute]:
        return [Mute(one.rule, one.until) for one in self._mutes if one.until > now and _covers(one, run)]

    def views(self, now: float) -> list[MuteView]:
        return [MuteView(one.runs, one.rule, one.until, one.spared) for one in self._in_force(now)]

    def follow(self, old_name: str, name: str) -> None:
        """Keep a run muted, or spared, under the name that a join or a split has given it."""
        mutes = []
        for one in self._in_force(time.time()):
            was_spared = fnmatchcase(old_name, one.runs) and not _covers(one, old_name)
            mutes.append(_sparing(one, glob.escape(name)) if was_spared and _covers(one, name) else one)
            if _covers(one, old_name) and not _covers(one, name):
                mutes.append(StoredMute(glob.escape(name), one.rule, one.until))
        if mutes != self._mutes:
            self._keep(mutes)

    def set(self, request: MuteRequest, registry: Registry, now: float) -> Muted:
        """Add a mute, in place of the one with the same runs and rule. One of no length lifts those of its runs."""
        every, rule = [run.name for run in registry.visible()], request.rule
        runs = glob.escape(request.runs) if request.runs in every else request.runs
        names = [name for name in every if fnmatchcase(name, runs)]
        known = {one.name for name in names or (None,) for one in registry.config.rules_for(name)}
        if rule is not None and rule not in known and all(one.rule != rule for one in self._mutes):
            raise UserError(f"there is no rule named {rule}; `rollwatch rules` lists them")
        if not request.seconds:
            return self._lift(runs, rule, names, now)
        kept = [one for one in self._in_force(now) if (one.runs, one.rule) != (runs, rule)]
        if len(kept) >= MAX_MUTES:
            raise UserError(f"{MAX_MUTES:,} mutes are in force already; use a glob, or lift some")
        self._keep([*kept, StoredMute(runs, rule, now + request.seconds)])
        log.info("muted", runs=runs, rule=rule, until=now + request.seconds)
        return Muted(names, now + request.seconds)

    def _lift(self, runs: str, rule: str | None, names: list[str], now: float) -> Muted:
        """End the mutes that lie within these runs, and have wider ones spare them."""
        kept, lifted = [], 0
        for one in self._in_force(now):
            is_meant = rule in (None, one.rule)
            if is_meant and _lies_within(one.runs, runs):
                lifted += 1
            elif is_meant and (any(_covers(one, name) for name in names) or _has_yet_to_spare(one, runs)):
                lifted += 1
                kept.append(_sparing(one, runs))
            else:
                kept.append(one)
        self._keep(kept)
        log.info("unmuted", runs=runs, rule=rule, lifted=lifted)
        return Muted(names, now, lifted, [name for name in names if any(not one.rule for one in self.of(name, now))])

    def _in_force(self, now: float) -> list[StoredMute]:
        return [one for one in self._mutes if one.until > now]

    def _keep(self, mutes: list[StoredMute]) -> None:
        self._mutes = mutes
        self._store.put("setting", _SETTING, mutes)


def _covers(mute: StoredMute, run: str) -> bool:
    return fnmatchcase(run, mute.runs) and not any(fnmatchcase(run, one) for one in mute.spared)


def _sparing(mute: StoredMute, runs: str) -> StoredMute:
    return replace(mute, spared=[*mute.spared, runs])


def _has_yet_to_spare(mute: StoredMute, runs: str) -> bool:
    """Whether the mute would cover these runs if they began."""
    return _lies_within(runs, mute.runs) and not any(_lies_within(runs, one) for one in mute.spared)


def _lies_within(inner: str, outer: str) -> bool:
    """Whether every name that one glob matches is sure to match the other."""
    name = re.sub(r"\[([*?\[])\]", r"\1", inner)
    if glob.escape(name) == inner:
        return fnmatchcase(name, outer)
    has_only_stars = not re.search(r"[?\[]", inner + outer)
    return outer in (inner, "*") or (has_only_stars and fnmatchcase(inner, outer))
