"""The contract of a rule. An instance is the rule's settings, and it keeps no state of its own."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from rollwatch.processors.incidents.alerts import Alert, Finding, Grouping, Severity
from rollwatch.processors.state import RunState

Topic = Literal["record", "probe", "sample", "routing", "reward_batch", "validation", "row", "life"]

Share = Annotated[float, Meta(gt=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]
Factor = Annotated[float, Meta(gt=1)]
Records = Annotated[int, Meta(ge=1, le=100)]


class Rule(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: ClassVar[str]
    case: ClassVar[str] = ""  # tells apart two checks that share a name and may fire at once
    fires_when: ClassVar[str]
    needs: ClassVar[tuple[str, ...]]  # any one of these signals will do; none means that it always applies
    advice: ClassVar[str]
    topics: ClassVar[tuple[Topic, ...]] = ("record",)
    grouping: ClassVar[Grouping] = "symptom"
    clear_records: ClassVar[int] = 5  # how long it must see nothing before its alert resolves
    relapse_records: ClassVar[int] = 100  # firing again this soon reopens the incident
    outlasts_run: ClassVar[bool] = False
    concerns_weights: ClassVar[bool] = True  # so a checkpoint from after its onset is not one to go back to

    enabled: bool = True
    severity: Severity | None = None  # replaces the rule's own choice between warning and critical

    def check(self, run: RunState, firing: Alert | None) -> Finding | None:
        """What is wrong now, if anything. This runs on every record, so rule out the healthy case first."""
        raise NotImplementedError
