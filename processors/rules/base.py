"""The contract of a rule. An instance is the rule's settings, and it keeps no state of its own."""

import math
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from rollwatch.processors.incidents.alerts import Alert, Finding, Grouping, Severity
from rollwatch.processors.state import RunState
from rollwatch.processors.statistics.series import Series

Topic = Literal[
    "record", "probe", "sample", "answers", "routing", "reward_batch", "validation", "complaint", "row", "life"
]

Share = Annotated[float, Meta(gt=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]
Factor = Annotated[float, Meta(gt=1)]
Records = Annotated[int, Meta(ge=1, le=100)]


Band = tuple[float, float]  # a value is calm if it lies strictly between the two

ALWAYS_CALM: Band = (-math.inf, math.inf)
NEVER_CALM: Band = (math.inf, -math.inf)


def above(line: float) -> Band:
    return line, math.inf


def below(line: float) -> Band:
    return -math.inf, line


def away_from_zero(series: Series) -> Band:
    return above(0) if series.values[-1] > 0 else below(0)


class Rule(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: ClassVar[str]
    case: ClassVar[str] = ""  # tells apart two rules that share a name and may fire at once
    precedence: ClassVar[int]  # causes come first: of an incident's gravest alerts, the lowest here leads it
    fires_when: ClassVar[str]
    needs: ClassVar[tuple[str, ...]]  # any one of these signals will do; none means that it always applies
    also_reads: ClassVar[tuple[str, ...]] = ()  # further signals that have a calm band
    advice: ClassVar[str]
    topics: ClassVar[tuple[Topic, ...]] = ("record",)
    grouping: ClassVar[Grouping] = "symptom"
    clear_records: ClassVar[int] = 5  # how long it must see nothing before its alert resolves
    relapse_records: ClassVar[int] = 100  # firing again this soon reopens the incident
    stop_records: ClassVar[int | None] = None  # critical for this many in a row, it shows that going on is waste
    outlasts_run: ClassVar[bool] = False
    concerns_weights: ClassVar[bool] = True  # so a checkpoint from after its onset is not one to go back to
    # An alert then quotes an error line that began to repeat at its onset. With `all`, it also names keys that moved.
    seeks_cause: ClassVar[Literal["lines", "all"] | None] = None

    enabled: bool = True
    severity: Severity | None = None  # replaces the rule's own choice between warning and critical

    def calm_band(self, run: RunState, name: str, series: Series) -> Band:
        """Return the values of one needed signal between which the rule, unless it is firing, has nothing to find.

        The band must hold until a value leaves it or the signal's best level changes. It only saves time, so a rule
        that says nothing here looks at every record.
        """
        return NEVER_CALM

    def is_roused(self, series: Series) -> bool:
        """Whether a signal that has left its band is worth a look. It may read nothing else of the run."""
        return True

    @classmethod
    def is_an_aside(cls, run: RunState, alert: Alert) -> bool:
        """Whether a warning that stands has proved harmless to this run, and so is not its verdict."""
        return False

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        """Return what is wrong now, if anything."""
        raise NotImplementedError
