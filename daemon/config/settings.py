"""The config file: optional TOML, validated whole before anything uses it."""

import re
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import msgspec.inspect
from msgspec import Meta, Struct, field
from msgspec.structs import asdict

from rollwatch.daemon.config.jobs import JobSpec
from rollwatch.daemon.config.wandb import WandbSettings
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.formats.console.custom import CustomFormat
from rollwatch.processors import limits
from rollwatch.processors.own_keys import Exports
from rollwatch.processors.rules import RULES_BY_NAME, configure
from rollwatch.processors.rules.base import Rule
from rollwatch.processors.rules.checks import Check
from rollwatch.processors.snapshot import WindowSizes

DEFAULT_LISTEN = "127.0.0.1:9466"
TOKEN_VARIABLE = "ROLLWATCH_TOKEN"
WEBHOOK_VARIABLE = "ROLLWATCH_WEBHOOK_URL"
MAX_CONFIG_BYTES = 2**20
_MOST_CHECKS = 200
_FIXED_IN_A_CHECK = ("name", "runs", "final", "falls", "rises", "keeps_arriving")

Positive = Annotated[float, Meta(gt=0, le=1e9)]
RuleSettings = dict[str, dict[str, Any]]


class _Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Webhook(_Section, frozen=True):
    url: str | None = None
    url_env: str | None = None
    url_file: str | None = None
    # By default, as the URL's host suggests.
    format: Literal["json", "slack", "discord", "teams", "feishu", "dingtalk", "wecom"] | None = None
    secret_env: str | None = None
    secret_file: str | None = None
    severity: Literal["warning", "critical"] = "warning"
    runs: str = "*"
    finished: bool = False

    def __post_init__(self) -> None:
        if [self.url, self.url_env, self.url_file].count(None) != 2:
            raise ValueError("give exactly one of `url`, `url_env` and `url_file`")
        if self.secret_env is not None and self.secret_file is not None:
            raise ValueError("give only one of `secret_env` and `secret_file`")


class Override(_Section, frozen=True):
    runs: str
    rules: RuleSettings


class RunEntry(_Section, frozen=True):
    name: Annotated[str, Meta(min_length=1, max_length=200)]
    files: Annotated[tuple[str, ...], Meta(min_length=1)]
    in_turn: bool = False


class Http(_Section, frozen=True):
    listen: str = DEFAULT_LISTEN
    token_env: str | None = None
    token_file: str | None = None
    allow_unauthenticated: bool = False
    public_url: Annotated[str, Meta(pattern=r"^https?://[^\s<>|()#]+$")] | None = None


class Limits(_Section, frozen=True):
    runs: Annotated[int, Meta(ge=1)] = 2000
    idle_hours: Positive = 24.0
    retention_days: Positive = 14.0
    dashboard_rows: Annotated[int, Meta(ge=2, le=100_000)] = limits.DASHBOARD_ROWS
    concurrent_jobs: Annotated[int, Meta(ge=1, le=64)] = 2


class Config(_Section, frozen=True):
    sources: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    state_dir: str | None = None
    dashboard_json: str | None = None
    poll_seconds: Annotated[float, Meta(ge=0.01, le=60)] = 0.2
    http: Http = field(default_factory=Http)
    windows: WindowSizes = field(default_factory=WindowSizes)
    limits: Limits = field(default_factory=Limits)
    wandb: WandbSettings = field(default_factory=WandbSettings)
    metrics: Exports = field(default_factory=Exports)
    rules: RuleSettings = {}
    checks: Annotated[tuple[Check, ...], Meta(max_length=_MOST_CHECKS)] = field(default=(), name="check")
    runs: tuple[RunEntry, ...] = field(default=(), name="run")
    overrides: tuple[Override, ...] = field(default=(), name="override")
    formats: tuple[CustomFormat, ...] = field(default=(), name="format")
    webhooks: tuple[Webhook, ...] = field(default=(), name="webhook")
    jobs: tuple[JobSpec, ...] = field(default=(), name="job")

    def rule_names(self) -> list[str]:
        return [*RULES_BY_NAME, *(check.name for check in self.checks)]

    def rules_for(self, run: str | None) -> tuple[Rule, ...]:
        """Return a run's rules and checks. With no run: every check, and no override that is only for some runs."""
        settings = dict(self.rules)
        for override in self.overrides:
            if fnmatchcase(run or "", override.runs):
                settings |= {name: settings.get(name, {}) | values for name, values in override.rules.items()}
        wanted = (check for check in self.checks if run is None or fnmatchcase(run, check.runs))
        checks = (msgspec.convert(asdict(check) | settings.get(check.name, {}), Check) for check in wanted)
        return *configure(settings), *(rule for check in checks for rule in check.with_cases())

    def secret_variables(self) -> set[str]:
        named = [self.http.token_env, *(name for one in self.webhooks for name in (one.url_env, one.secret_env))]
        return {TOKEN_VARIABLE, WEBHOOK_VARIABLE, *filter(None, named)}

    def formats_for(self, run: str) -> list[CustomFormat]:
        return [custom for custom in self.formats if fnmatchcase(run, custom.runs)]


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    from rollwatch.daemon.config.toml import parse_toml  # most reports have no config, and need no tomllib

    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise ValueError("a config is at most 1 MiB; is this the right file?")
        if re.search(rb"\\(?:u0000|U00000000)", data):
            raise ValueError("no setting can hold a NUL character")
        config: Config = _validated(parse_toml(data.decode("utf-8-sig")), Config, "")
        _check_names(config)
        _check_rules(config, config.rules, "rules")
        for place, override in enumerate(config.overrides):
            _check_rules(config, override.rules, f"override[{place}].rules")
    except OSError as error:
        raise UserError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: TOML must be UTF-8; save the file in that encoding") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: {error}") from None
    return config


def _check_names(config: Config) -> None:
    for kind, entries in ("jobs", config.jobs), ("runs", config.runs), ("checks", config.checks):
        uses = Counter(entry.name for entry in entries)
        if repeated := next((name for name, count in uses.items() if count > 1), None):
            raise ValueError(f"two {kind} are named `{repeated}`; give each its own `name`")
    for place, check in enumerate(config.checks):
        if check.name in RULES_BY_NAME:
            raise ValueError(f"`check[{place}]`: `{check.name}` is a built-in rule; give the check another `name`")
        if check.below is not None and check.above is not None and check.below > check.above:
            raise ValueError(f"`check[{place}]` would always fire: `below` is the lower bound, and `above` the upper")
    known = config.rule_names()
    for place, job in enumerate(config.jobs):
        if unknown := [rule for rule in job.rules if rule not in known]:
            raise ValueError(f"`job[{place}]`: `rules` names `{unknown[0]}`; {_suggestion(unknown[0], known)}")


def _check_rules(config: Config, settings: RuleSettings, place: str) -> None:
    checks = {check.name: check for check in config.checks}
    for name, values in settings.items():
        if name in RULES_BY_NAME:
            _validated(values, RULES_BY_NAME[name], f"{place}.{name}")
        elif name not in checks:
            raise ValueError(f"unknown rule `{place}.{name}`; {_suggestion(name, config.rule_names())}")
        elif fixed := [key for key in values if key in _FIXED_IN_A_CHECK]:
            raise ValueError(f"`{place}.{name}.{fixed[0]}` can be set only in the [[check]] itself")
        else:
            _validated(asdict(checks[name]) | values, Check, f"{place}.{name}")


def _validated(table: dict[str, Any], kind: type[Struct], place: str) -> Any:
    """Convert a table, and turn msgspec's complaint into one that names the key and the fix."""
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        fault, _, path = str(error).partition(" - at `$")
        path = path.rstrip("`")
    expected = _type_at(kind, path)
    key = f"{place}{path}".lstrip(".")
    if (unknown := re.search(r"unknown field `(.*)`", fault)) and isinstance(expected, msgspec.inspect.StructType):
        known = [one.encode_name for one in expected.fields]
        raise ValueError(f"unknown key `{f'{key}.{unknown[1]}'.lstrip('.')}`; {_suggestion(unknown[1], known)}")
    if isinstance(expected, msgspec.inspect.LiteralType):
        fault = f"use one of {', '.join(map(str, expected.values))}"
    if isinstance(getattr(expected, "item_type", None), msgspec.inspect.StructType):
        fault = f"write each one under [[{key}]], with double brackets"
    fault = fault.replace(" | null", "").replace("`object`", "a table").replace("Object missing", "missing")
    raise ValueError(f"`{key}`: {fault[0].lower()}{fault[1:]}")


def _type_at(kind: type[Struct], path: str) -> msgspec.inspect.Type:
    found = msgspec.inspect.type_info(kind)
    for name in [*re.findall(r"\.(\w+)|\[", path), None]:
        if isinstance(found, msgspec.inspect.UnionType):
            found = next((one for one in found.types if not isinstance(one, msgspec.inspect.NoneType)), found)
        if name and isinstance(found, msgspec.inspect.StructType):
            found = next(one.type for one in found.fields if one.encode_name == name)
        elif name == "" and isinstance(found, msgspec.inspect.CollectionType):
            found = found.item_type
    return found


def _suggestion(given: str, known: list[str]) -> str:
    import difflib

    close = difflib.get_close_matches(given, known, n=1)
    return f"did you mean `{close[0]}`?" if close else f"use one of {', '.join(known)}"
