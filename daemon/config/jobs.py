"""A `[[job]]` of the config, and the argument list that it becomes."""

import re
import sys
from collections.abc import Mapping
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Annotated, Literal

from msgspec import Meta, Struct

from rollwatch.processors import lazy
from rollwatch.processors.incidents.alerts import SEVERITY_RANK, Action, Alert

Trigger = Literal["run_finished", "run_crashed", "alert", "validation", "interval", "manual"]

PLACEHOLDERS = ("run", "source", "rule", "severity", "action", "cause", "step", "checkpoint", "verdict")
# `${HOME}`, `{}` and JSON are left alone, and `{{run}}` is a literal `{run}`.
_PLACEHOLDER = lazy.pattern(r"\{(\{[a-z_]+\})\}|(?<!\$)\{([a-z_]+)\}")
_SCRIPT_FOLLOWS = lazy.pattern(r"(?:.*/)?(?:(?:ba|da|z|k|fi)?sh|python[\d.]*|perl|ruby|node)")
_FROM_THE_LOG = ("run", "source", "checkpoint", "verdict")
_MEANS_SOMETHING_TO_A_SHELL = lazy.pattern(r"[^\w@%+=:,./-]")
_CODE_FOLLOWS = lazy.pattern(r"-[A-Za-z]*c[A-Za-z]*|--(?:wrap|command|eval|exec)")
_JOINS_ITS_ARGUMENTS = lazy.pattern(r"(?:.*/)?(?:ssh|pdsh|clush|watch|tmux|parallel|eval)")
_STOPS_A_RUN = lazy.pattern(
    r"\b(?:p?kill|killall|killpg|scancel|qdel|bkill|(?:systemctl|docker|podman|job) (?:--user )?stop|kubectl delete)\b"
)
_NAMES_A_STOP = lazy.pattern(r"(?<![a-z])(?:stop|kill|cancel|abort|terminate|halt)(?![a-z])", re.IGNORECASE)
_KINDS = ("command", "stop", "keep_checkpoint", "bundle", "wandb_check")
_WHY_UNKNOWN = {
    "checkpoint": "no checkpoint from before the fault is known to be whole and this run's; `output_dir` may help",
    "step": "the log shows no step yet",
    **dict.fromkeys(("rule", "severity", "action", "cause"), "only an alert or a crash has one"),
}

_KEEP_CHECKPOINT = PurePath(__file__).parents[1] / "workers/keep_checkpoint.py"

Seconds = Annotated[float, Meta(gt=0, le=1e9)]


class MissingValueError(Exception):
    """A placeholder has no value that is safe to use."""


class BundleJob(Struct, frozen=True, forbid_unknown_fields=True):
    out: str
    duraseed: str | None = None
    spec: str | None = None
    tokenizer: str | None = None
    workers: Annotated[int, Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        if (self.duraseed is None) == (self.spec is None):
            raise ValueError("give exactly one of `duraseed` and `spec`")


class WandbCheckJob(Struct, frozen=True, forbid_unknown_fields=True):
    """A job that runs `wandb-check`. With no `project` and no `offline` folder, it reads the run's own log."""

    project: str | None = None
    run_name: str = "{run}"
    entity: str | None = None
    offline: str | None = None
    reward_tolerance: Annotated[int, Meta(ge=0)] | None = None
    trace_tolerance: Annotated[int, Meta(ge=0)] | None = None
    max_shortfall: Annotated[int, Meta(ge=0)] | None = None


class KeepCheckpointJob(Struct, frozen=True, forbid_unknown_fields=True):
    out: str


class JobSpec(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    on: Trigger | tuple[Trigger, ...] = "manual"
    runs: str = "*"
    rules: tuple[str, ...] = ()
    severity: Literal["warning", "critical"] = "warning"
    action: Action | None = None
    every_seconds: Seconds | None = None
    command: tuple[str, ...] | None = None
    bundle: BundleJob | None = None
    wandb_check: WandbCheckJob | None = None
    keep_checkpoint: KeepCheckpointJob | None = None
    stop: bool = False
    grace_seconds: Annotated[float, Meta(ge=0, le=3000)] = 60.0
    output_dir: str | None = None
    stops_run: bool | None = None
    timeout_seconds: Seconds = 3600.0
    retries: Annotated[int, Meta(ge=0, le=100)] | None = None
    retry_seconds: Seconds = 10.0
    dry_run: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,63}", self.name):
            raise ValueError("a `name` is up to 64 letters, digits, dots, dashes and underscores")
        if sum(bool(getattr(self, kind)) for kind in _KINDS) != 1:
            raise ValueError("give exactly one of `command`, `stop`, `keep_checkpoint`, `bundle` and `wandb_check`")
        if self.stop and not {"alert", "run_crashed", "manual"}.issuperset(self.triggers):
            raise ValueError("a `stop` starts only on `alert`, `run_crashed` or `manual`")
        if ("interval" in self.triggers) != (self.every_seconds is not None):
            raise ValueError('`on = "interval"` and `every_seconds` go together')
        if self.action and "alert" not in self.triggers:
            raise ValueError('an `action` needs `on = "alert"`')
        for name in self.placeholders:
            if name not in PLACEHOLDERS:
                raise ValueError(f"unknown placeholder {{{name}}}; use {', '.join(PLACEHOLDERS)}, or double the braces")
        if self.command:
            _check_no_text_becomes_code(self.command)

    @property
    def triggers(self) -> tuple[Trigger, ...]:
        return (self.on,) if isinstance(self.on, str) else self.on

    @property
    def kind(self) -> str:
        return next(kind for kind in _KINDS if getattr(self, kind))

    @property
    def evidently_stops_run(self) -> bool:
        says_so = bool(_STOPS_A_RUN.search(" ".join(self.command or ()))) if self.stops_run is None else self.stops_run
        return self.stop or says_so

    @property
    def is_a_stop(self) -> bool:
        """Whether it is held to a stop's guards. A name such as `halt.sh` is reason enough for care."""
        names = (self.name, *(PurePath(argument).name for argument in (self.command or ())[:2]))
        is_named_so = self.may_stop_run and any(map(_NAMES_A_STOP.search, names))
        return self.evidently_stops_run or is_named_so

    @property
    def may_stop_run(self) -> bool:
        return self.stop or (self.command is not None and self.stops_run is not False)

    @property
    def names_checkpoint(self) -> bool:
        return "checkpoint" in self.placeholders

    @property
    def most_attempts(self) -> int:
        """Return how often to try it. Workers are safe to repeat, a command may not be, and a stop has its moment."""
        return 1 + (self.retries if self.retries is not None else 0 if self.command or self.stop else 2)

    @property
    def placeholders(self) -> set[str]:
        return {name for argument in (*self._template(), self.output_dir or "") for name in _names(argument)}

    def wants(self, trigger: Trigger, run: str) -> bool:
        return trigger in self.triggers and self.is_for(run)

    def is_for(self, run: str) -> bool:
        return fnmatchcase(run, self.runs)

    def wants_alert(self, alert: Alert) -> bool:
        # Unless it is asked for by name, one job's failure must not start the next for ever.
        listed = alert.rule in self.rules if self.rules else alert.rule != "job_failed"
        is_grave_enough = SEVERITY_RANK[alert.severity] >= SEVERITY_RANK[self.severity]
        return listed and is_grave_enough and self.action in (None, alert.action)

    def arguments(self, values: Mapping[str, str]) -> list[str]:
        if self.command:
            _check_no_value_becomes_code(self.command, values)
        return [_fill(argument, values) for argument in self._template()]

    def output_dirs(self, values: Mapping[str, str]) -> list[str]:
        """Return where `output_dir` may be. A relative one starts from our working folder, or the trainer's."""
        if self.output_dir is None or not values.keys() >= set(_names(self.output_dir)):
            return []
        folder = _PLACEHOLDER.sub(lambda found: found[1] or values[found[2]], self.output_dir)
        return [folder] if folder.startswith(("/", "~")) else [str(Path(folder).absolute()), folder]

    def _template(self) -> list[str]:
        if self.command:
            return list(self.command)
        if self.stop:
            options = [f"--grace-seconds={self.grace_seconds}", *["--dry-run"] * self.dry_run]
            return [sys.executable, "-P", "-m", "rollwatch.daemon.workers.stop", *options]
        if self.keep_checkpoint:
            return [sys.executable, "-I", "-S", str(_KEEP_CHECKPOINT), "{checkpoint}", self.keep_checkpoint.out]
        worker = self.bundle or self.wandb_check or WandbCheckJob()
        settings = {name: getattr(worker, name) for name in worker.__struct_fields__}
        project, run_name = settings.pop("project", None), settings.pop("run_name", None)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if value is not None]
        if project is not None:
            flags += ["--", project, run_name]
        elif self.wandb_check and self.wandb_check.offline is None:
            flags.append("--log={source}")
        return [sys.executable, "-P", "-m", "rollwatch", self.kind.replace("_", "-"), "--json", *flags]


def _names(argument: str) -> list[str]:
    return [name for _, name in _PLACEHOLDER.findall(argument) if name]


def _check_no_text_becomes_code(command: tuple[str, ...]) -> None:
    if _names(command[0]):
        raise ValueError("the program in `command` cannot be a placeholder")
    interpreter = False
    for argument, following in pairwise(command):
        interpreter |= bool(_SCRIPT_FOLLOWS.fullmatch(argument))
        is_script = interpreter and re.fullmatch(r"-[a-z]*[ce]", argument)
        if is_script and (unsafe := [name for name in _names(following) if name in _FROM_THE_LOG]):
            raise ValueError(
                f"{{{unsafe[0]}}} inside a script would run text from a log as code; "
                f'pass it as a further argument, or read "$ROLLWATCH_{unsafe[0].upper()}"'
            )


def _check_no_value_becomes_code(command: tuple[str, ...], values: Mapping[str, str]) -> None:
    """Refuse a placeholder that could run as code. No list of interpreters is complete, so any shell is assumed."""
    for place, argument in enumerate(command[1:], 1):
        is_whole = _PLACEHOLDER.fullmatch(argument)
        is_script = _CODE_FOLLOWS.fullmatch(command[place - 1]) or any(
            map(_JOINS_ITS_ARGUMENTS.fullmatch, command[:place])
        )
        for name in _names(argument) if is_script or not is_whole else ():
            if unsafe := _MEANS_SOMETHING_TO_A_SHELL.search(values.get(name, "")):
                raise MissingValueError(
                    f"{{{name}}} holds {unsafe[0]!a}, which a shell would interpret; "
                    f'pass it as an argument of its own, or read "$ROLLWATCH_{name.upper()}"'
                )


def _fill(argument: str, values: Mapping[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        literal, name = match.groups()
        if literal:
            return str(literal)
        if name not in values:
            raise MissingValueError(f"{{{name}}} is not known: {_WHY_UNKNOWN.get(name, 'the trigger names no run')}")
        return values[name]

    filled = _PLACEHOLDER.sub(value, argument)
    if filled.startswith("-") and not argument.startswith("-"):
        raise MissingValueError(f"{argument} would begin with a dash, and be taken for an option")
    return filled
