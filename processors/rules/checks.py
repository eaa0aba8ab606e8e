"""The owner's own rules. One `[[check]]` is three rules under one name: the check, and two that outlast the run."""

import re
from typing import Annotated

from msgspec import Meta
from msgspec.structs import asdict

from rollwatch.processors import limits
from rollwatch.processors.incidents.alerts import Alert, Finding
from rollwatch.processors.key_mapping.patterns import is_of_validation
from rollwatch.processors.rules.base import Rule, Share
from rollwatch.processors.rules.progress import fall_that_matters
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.change import watch
from rollwatch.processors.statistics.levels import (
    count_needed,
)
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.signal_set import CheckedKey, Direction
from rollwatch.processors.statistics.streaks import KNOWN_PAST, trailing
from rollwatch.processors.wording import counted, listed, number

_MOST_RECORDS = 100  # for a bound, which must find them all in the window
_USUAL_SHARE = 0.4  # as for `reward_collapse`
_SMALLEST_CHANGE = 0.01  # of the best level, for a key with no noise to measure a change by
_UNLOGGED_RECORDS = 10
_LAST_WORDS_SECONDS = 60.0  # scripts often evaluate once more after training has finished
_NEAR_NAMES = 3

Bound = Annotated[float, Meta(ge=-1e100, le=1e100)]  # which leaves out NaN


class Check(Rule, frozen=True, kw_only=True):
    needs = ()
    advice = "This is a check from your config. Look at what changed in the run at the onset."
    topics = ("row", "life")

    name: str  # type: ignore[misc]  # every other rule has it from its class
    key: Annotated[str, Meta(min_length=1, max_length=limits.LABEL_CHARS)]
    runs: str = "*"
    below: Bound | None = None
    above: Bound | None = None
    final: bool = False
    falls: bool = False
    rises: bool = False
    keeps_arriving: bool = False
    records: Annotated[int, Meta(ge=1)] | None = None
    share: Share | None = None

    def __post_init__(self) -> None:
        has_bound = self.below is not None or self.above is not None
        if not re.fullmatch(r"\w[\w.-]{0,63}", self.name):
            raise ValueError("a `name` is up to 64 letters, digits, dots, dashes and underscores")
        if has_bound + self.falls + self.rises + self.keeps_arriving != 1:
            raise ValueError("give exactly one of a bound (`below`, `above`), `falls`, `rises` and `keeps_arriving`")
        if self.final and not has_bound:
            raise ValueError("`final` needs `below` or `above`")
        if self.keeps_arriving and self.records is None:
            raise ValueError("`keeps_arriving` needs `records`: how many may pass without the key")
        if has_bound and (self.records or 1) > _MOST_RECORDS:
            raise ValueError(f"a bound takes at most {_MOST_RECORDS} `records`")
        if self.direction and self.records is not None:
            raise ValueError("`falls` and `rises` take no `records`, since they wait as long as the noise demands")
        if self.share is not None and not self.direction:
            raise ValueError("`share` goes with `falls` or `rises`")

    @property
    def direction(self) -> Direction | None:
        return "fall" if self.falls else "rise" if self.rises else None

    @property
    def fires_when(self) -> str:  # type: ignore[override]
        records = self.records or 1
        if self.direction:
            return f"{self.key} {self.direction}s from its best level, beyond noise."
        if self.keeps_arriving:
            return f"{self.key} is not logged for {counted(records, 'record')}."
        sides = {"below": self.below, "above": self.above}
        where = " or ".join(f"{side} {bound:g}" for side, bound in sides.items() if bound is not None)
        if self.final:
            return f"The run ends with {self.key} {where}{_averaged(records)}."
        return f"{self.key} is {where}" + (f" for {records} values in a row." if records > 1 else ".")

    def with_cases(self) -> tuple[Rule, ...]:
        return self, _AfterTheEnd(**asdict(self)), _NeverLogged(**asdict(self))

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        return None if self.final or run.life.state == "stopped" else self._judge(run, firing)

    def _judge(self, run: RunState, firing: Alert | None) -> Finding | None:
        key = run.signals.keys.checked[self.key]
        if firing and firing.subject != self.key:
            firing = None  # the config has given the check another key
        if firing and key.table is None:
            return _as_before(firing)  # no value has come since, though an upgrade may have emptied the window
        if self.direction:
            return self._change(key.trends[self.direction], firing)
        if self.keeps_arriving:
            return self._silence(run, key)
        return self._final(key.series) if self.final else self._streak(key.series, firing)

    def _broken_bound(self, value: float) -> str | None:
        if self.below is not None and value < self.below:
            return f"below {self.below:g}"
        return f"above {self.above:g}" if self.above is not None and value > self.above else None

    def _streak(self, series: Series, firing: Alert | None) -> Finding | None:
        needed = count_needed(self.records or 1, firing)
        if series.gap_streak >= needed:
            return Finding("warning", f"{self.key} is not a finite number", series.gap_since, subject=self.key)
        if not series.values or not (where := self._broken_bound(series.values[-1])):
            return None
        length = trailing(series, lambda value: self._broken_bound(value) is not None)
        if length < needed:
            return None
        earlier = series.values[:-length][-KNOWN_PAST:]
        before = firing.baseline if firing else sum(earlier) / len(earlier) if earlier else None
        text = f"{self.key} is {where}, at {number(series.mean(min(length, self.records or 1)))}"
        text += "" if before is None else f" where it had been {number(before)}"
        return Finding("warning", text, series.step_of(length), before, self.key, replaces_text=True)

    def _final(self, series: Series) -> Finding | None:
        if series.gap_streak:
            return Finding("warning", f"{self.key} ended as no finite number", None, subject=self.key)
        if not (series.values or series.past.count):
            return None
        values = series.values[-(self.records or 1) :] or [series.past.last]
        if not (where := self._broken_bound(mean := sum(values) / len(values))):
            return None
        text = f"{self.key} ended {where}, at {number(mean)}{_averaged(len(values))}"
        return Finding("warning", text, None, subject=self.key, advice="This is a check from your config.")

    def _change(self, series: Series, firing: Alert | None) -> Finding | None:
        trend = series.trend
        if trend is None or trend.best is None:
            return _as_before(firing) if firing else None
        best = trend.scale.height(firing.baseline) if firing and firing.baseline is not None else trend.best.height
        margin = max(fall_that_matters(series, self.share or _USUAL_SHARE), _SMALLEST_CHANGE * abs(best))
        if (change := watch(series, trend.scale.value(best - margin), firing)) is None:
            return None
        text = f"{self.key} {'fell' if self.falls else 'rose'} from {number(change.before)} to {number(change.after)}"
        return change.finding("warning", text, self.key)

    def _silence(self, run: RunState, key: CheckedKey) -> Finding | None:
        missed = run.life.attempt_records - key.heard_at - 1  # the latest record may yet be amended
        if missed < (self.records or 1):
            return None
        text, last = f"{self.key} has not been logged for {counted(missed, 'record')}", key.series.latest_step()
        if not self._was_logged(run):
            return Finding("warning", text + self._hint(run), None, subject=self.key)
        return Finding("warning", text, None if last < 0 else last + 1, subject=self.key, replaces_text=True)

    def _hint(self, run: RunState) -> str:
        if self.key in run.history.keys:
            return ". It is there, but holds no number"
        near = _near_names(self.key, [name for names in run.names() for name in names])
        return f". The nearest {'name is' if len(near) == 1 else 'names are'} {listed(near)}" if near else ""

    def _was_logged(self, run: RunState) -> bool:
        key = run.signals.keys.checked[self.key]
        is_known = run.history.keys.get(self.key, False) or self.key in run.signals.series
        return key.table is not None or (key.has_missed_rows and is_known)

    def _stands(self, run: RunState) -> bool:
        """Whether the check itself fires, or did until the run ended. Its cases then have nothing to add."""
        own = (alert for alert in run.alert_log.alerts if alert.key == self.name and alert.attempt == run.life.attempt)
        return any(alert.ending in (None, "run_ended") for alert in own)


class _AfterTheEnd(Check, frozen=True):
    """Judges the final value, and any that comes once training is over."""

    case = "after_the_end"
    clear_records = 0
    outlasts_run = True

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        if self.final:
            is_of_training = run.signals.keys.checked[self.key].table == "records"
            is_due = firing or _is_over(run) or (is_of_training and run.life.state == "finished")
        else:
            is_due = run.life.state == "finished" and not self._stands(run)
        return self._judge(run, firing) if is_due else None


class _NeverLogged(Check, frozen=True):
    """Says that a check's key was never logged: only in a note while the run lasts, so that a typo cannot stop it."""

    case = "never_logged"
    advice = "Mend the check's `key`, or narrow its `runs`. `rollwatch inspect LOG` lists the keys of a log."
    grouping = "standalone"
    clear_records = 0
    outlasts_run = True

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        if self._was_logged(run) or not run.history.rows:
            return None
        if self._stands(run):
            return _as_before(firing) if firing else None
        if _is_over(run) and (firing is None or firing.severity == "info"):
            return Finding("warning", self._explain(run, "was never logged"), None)
        if firing:
            return _as_before(firing)  # looking for near names is too slow to do at every row
        awaits_evaluation = is_of_validation(self.key) and not run.life.validations
        if run.observations() <= _UNLOGGED_RECORDS or awaits_evaluation:
            return None
        return Finding("info", self._explain(run, "has not been logged yet"), None)

    def _explain(self, run: RunState, absence: str) -> str:
        return f"Check {self.name} has nothing to judge: {self.key} {absence}{self._hint(run)}"


def _is_over(run: RunState) -> bool:
    """Whether the last value has come. A crash is told already, and what it cut short is no further news."""
    life, tick = run.life, run.tick
    if run.input_ended:
        return life.state != "crashed"
    return life.state == "finished" and tick is not None and tick.time - (life.last_arrival or 0) >= _LAST_WORDS_SECONDS


def _as_before(alert: Alert) -> Finding:
    return Finding(alert.severity, alert.text, alert.onset_step, alert.baseline, alert.subject)


def _averaged(count: int) -> str:
    return f" as the mean of its last {count} values" if count > 1 else ""


def _near_names(key: str, names: list[str]) -> list[str]:
    """Those that hold it whole come first, as `env/tool_success/mean` does."""
    import difflib

    names = [name for name in names if len(name) <= limits.LABEL_CHARS]
    holding = sorted((name for name in names if key.lower() in name.lower()), key=len)
    return list(dict.fromkeys([*holding, *difflib.get_close_matches(key, names)]))[:_NEAR_NAMES]
