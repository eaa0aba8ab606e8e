"""How a run differs from another: where its signals part, and in which settings."""

from msgspec import Struct

from rollwatch.processors.history.dossier import Dossier
from rollwatch.processors.history.lineage import Line
from rollwatch.processors.history.parting import FEWEST_STEPS, Parting, aligned, find_parting, margin_of, precedence
from rollwatch.processors.incidents.verdict import Health
from rollwatch.processors.wording import counted, listed, number

_REWARDS = {"reward", "batch_reward"}


class Profile(Struct, frozen=True):
    """All of a run that a comparison reads."""

    name: str
    health: Health
    last_step: int | None
    lines: dict[str, Line]
    settings: dict[str, str]

    @classmethod
    def of(cls, dossier: Dossier) -> "Profile":
        run, signals = dossier.run, dossier.particulars.signals
        # A policy's loss is noise about zero by construction, and says nothing that its reward does not.
        is_rl = not _REWARDS.isdisjoint(signals) and "preference_margin" not in signals
        compared = [name for name in signals if margin_of(name) and not (is_rl and name == "loss")]
        lines = {name: dossier.line(name) for name in sorted(compared, key=precedence)}
        return cls(run.name, run.health, run.step, lines, dossier.particulars.settings)


class SettingChange(Struct, frozen=True):
    name: str
    value: str | None
    first_value: str | None


class Difference(Struct, frozen=True, kw_only=True):
    """One run against the first. The first, against itself, parts nowhere."""

    name: str
    health: Health
    parts_at_step: int | None = None
    signal: str | None = None
    finding: str
    partings: list[Parting] = []  # every signal that parts, earliest first
    compared_signals: list[str] = []
    compared_to_step: int | None = None
    settings: list[SettingChange] | None = None  # None unless both runs log theirs
    settings_finding: str = ""


def compare(first: Profile, other: Profile) -> Difference:
    if other is first:
        return Difference(name=first.name, health=first.health, finding="The others are compared with this run.")
    partings, reach = [], {}
    for signal, line in first.lines.items():
        if signal in other.lines and (margin := margin_of(signal)):
            steps, first_values, values = aligned(line, other.lines[signal])
            if parting := find_parting(signal, steps, first_values, values, margin):
                partings.append(parting)
            if parting or len(steps) >= FEWEST_STEPS:
                reach[signal] = int(steps[-1])
    partings.sort(key=lambda parting: parting.step)
    to_step = max(reach.values(), default=None)
    changes = _changes(first.settings, other.settings) if first.settings and other.settings else None
    return Difference(
        name=other.name,
        health=other.health,
        parts_at_step=partings[0].step if partings else None,
        signal=partings[0].signal if partings else None,
        finding=_parted(first, partings) if partings else _not_parted(first, other, to_step),
        partings=partings,
        compared_signals=list(reach),
        compared_to_step=to_step,
        settings=changes,
        settings_finding=_settings_finding(first, other, changes),
    )


def _parted(first: Profile, partings: list[Parting]) -> str:
    lead, *rest = partings
    value, first_value = _told_apart(lead.value, lead.first_value)
    also = f" Also in {listed([f'{one.signal} (step {one.step:,})' for one in rest])}." if rest else ""
    return f"Parts from {first.name} at step {lead.step:,}, in {lead.signal}: {value} against {first_value}.{also}"


def _told_apart(value: float | None, other: float | None) -> list[str]:
    is_close = value is not None and other is not None and number(value) == number(other)
    return ["no number" if one is None else f"{one:.6g}" if is_close else number(one) for one in (value, other)]


def _not_parted(first: Profile, other: Profile, to_step: int | None) -> str:
    if to_step is None:
        return f"Cannot be compared with {first.name}: no signal has {FEWEST_STEPS} steps in both."
    shorter = min(first, other, key=lambda run: run.last_step or 0)
    where = (
        f", where {shorter.name} ends" if first.last_step != other.last_step and shorter.last_step == to_step else ""
    )
    return f"Does not part from {first.name} beyond noise, up to step {to_step:,}{where}."


def _settings_finding(first: Profile, other: Profile, changes: list[SettingChange] | None) -> str:
    if changes is None:
        silent = [run.name for run in (first, other) if not run.settings]
        return "Neither run logs its settings." if len(silent) == 2 else f"{silent[0]} does not log its settings."
    if not changes:
        return "The logged settings are the same."
    return f"{counted(len(changes), 'logged setting')} {'differs' if len(changes) == 1 else 'differ'}."


def _changes(first: dict[str, str], other: dict[str, str]) -> list[SettingChange]:
    changes = (SettingChange(name, other.get(name), first.get(name)) for name in sorted(first | other))
    differing = [change for change in changes if change.value != change.first_value]
    # A name that only one has is more often another version of the trainer than a choice.
    return sorted(differing, key=lambda change: None in (change.value, change.first_value))
