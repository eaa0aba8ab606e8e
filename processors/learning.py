"""Whether a run is learning, in one line. It is a description, and never an alert."""

from typing import Literal

from msgspec import Struct

from rollwatch.processors.incidents.verdict import lead_order, topic_of
from rollwatch.processors.rules.progress import fall_that_matters, is_supervised
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.series import Series
from rollwatch.processors.statistics.trend import Level, robust_noise
from rollwatch.processors.wording import number

Direction = Literal["improving", "plateaued", "flat", "declining", "unknown"]

_TITLES = {"reward": "reward", "preference_margin": "the preference margin", "loss": "the loss"}
_FEWEST_RECORDS = 10
_LEVELS = 20  # that a short attempt is cut into
_SIGMAS = 3.0  # lower than an alert's, since this is said once and wakes nobody
_NOISE_DOUBT = 4.0  # few values may understate their noise, so it is widened about as Student's t would
_DECLINE_SHARE = 0.25  # of the gain
_STILL_GAINING_SHARE = 0.05


class Learning(Struct, frozen=True):
    """Of the latest attempt and those that it resumes. `before` is its start or, in a decline, its best."""

    trend: Direction
    text: str
    signal: str | None = None
    before: float | None = None
    now: float | None = None
    change: float | None = None
    since_step: int | None = None


def judge_learning(run: RunState) -> Learning:
    measures = ("reward", "preference_margin", *(("loss",) if is_supervised(run) else ()))
    name = next((name for name in measures if run.signals.get(name)), None)
    if name is None:
        return Learning("unknown", "The log has no reward or supervised loss to tell learning by.")
    series = run.signals[name]
    if series.count < _FEWEST_RECORDS or series.trend is None:
        return Learning("unknown", "It is too early to tell whether the run is learning.", name)
    trend, first, last, since = _shape(series)
    if trend == "declining":
        since = _onset_told(run, name) or since
    before, now = series.trend.scale.value(first.height), series.trend.scale.value(last.height)
    moved = f"{_TITLES[name]} {'rose' if now > before else 'fell'} from {number(before)} to {number(now)}"
    text = {
        "improving": f"Improving: {moved} since step {since}.",
        "plateaued": f"Plateaued since step {since}, after {moved}.",
        "declining": f"Declining: {moved} since step {since}.",
        "flat": f"Flat: {_TITLES[name]} is about {number(now)}, with no clear gain since step {since}.",
    }[trend]
    return Learning(trend, text, name, before, now, now - before, since)


def _onset_told(run: RunState, name: str) -> int | None:
    """Return the onset that an incident gives for this signal's fall, so that a report has only one."""
    standing = (one for one in run.alert_log.alerts if one.ending in (None, "run_ended") and one.severity != "info")
    its = [one for one in standing if one.attempt == run.life.attempt and topic_of(one) == name and one.onset_step]
    return min(its, key=lead_order).onset_step if its else None


def _shape(series: Series) -> tuple[Direction, Level, Level, int]:
    """The direction, the two levels that show it, and the step at which it began."""
    trend = series.trend
    assert trend is not None and trend.start is not None and trend.best is not None
    start, best = trend.start, trend.best
    course = trend.course(series.values, series.steps, max(min(series.count // _LEVELS, 16), 1))
    if earlier := trend.before(course[0].first_step):  # a resume goes on with what was learned before it
        start, course = earlier[0], [*earlier, *course]
    noise = robust_noise(trend.scale.heights(series.values[-48:])) * (1 + _NOISE_DOUBT / series.count)
    now, latest, previous = (_part(course, *shares, least_noise=noise) for shares in ((0.9, 1), (0.75, 1), (0.5, 0.75)))

    fall = best.height - best.luck(series.count) - now.height
    if fall > max(fall_that_matters(series, _DECLINE_SHARE), _SIGMAS * now.error_from(best)):
        near_best = [level for level in course if level.height >= best.height - fall / 4]
        return "declining", best, now, max([best.first_step, *(level.first_step for level in near_best)])
    gain = now.height - start.height
    if not any(level.height - start.height > _SIGMAS * level.error_from(start) for level in (now, latest)):
        early, late = (_part(course, *shares, least_noise=noise) for shares in ((0, 1 / 3), (0.5, 1)))
        if early.height - late.height > _SIGMAS * late.error_from(early):
            return "declining", early, late, early.first_step
        return "flat", start, latest, start.first_step
    recent_gain = latest.height - previous.height
    arrived = next((level for level in course if level.height >= latest.height - gain / 10), latest)
    is_gaining = recent_gain > max(_STILL_GAINING_SHARE * gain, latest.error_from(previous))
    if is_gaining or arrived.first_step >= latest.first_step:
        return "improving", start, now, start.first_step
    return "plateaued", start, latest, arrived.first_step


def _part(course: list[Level], begin: float, end: float, *, least_noise: float) -> Level:
    """The level of the attempt between two shares of its length."""
    total, passed, levels = sum(level.count for level in course), 0, []
    for level in course:
        if passed + level.count > begin * total and passed < end * total:
            levels.append(level)
        passed += level.count
    pooled = Level.pooled(levels)
    return Level(pooled.height, max(pooled.noise, least_noise), pooled.count, pooled.first_step)
