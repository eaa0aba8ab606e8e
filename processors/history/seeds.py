"""Sorts the runs of a sweep into groups that differ only in their seed: by their settings, or else by their names."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Literal

from msgspec import Struct

from rollwatch.processors import lazy

Settings = Mapping[str, str]

_SEED_SETTING = lazy.pattern(r"(?:^|[._/-])(?:seeds?|random_state)(?:_(?:value|offset|id))?$", re.IGNORECASE)
_OF_THE_LAUNCH = lazy.pattern(
    r"""(?:^|[._/-])(?:
      (?:out(?:put)?s?|log(?:ging|s)?|save|ckpt|checkpoints?|results?|work|run|exp(?:eriment)?|cache|te?mp|tb|tensorboard
        |wandb|swanlab|default_local|default_hdfs|rollout_data|validation_data|dump|profile)_?(?:dir|path|folder|root|file)
    | (?:run|exp(?:eriment)?|job|trial|task|wandb|swanlab|mlflow|hub_model)_?(?:name|id|uuid)
    | wandb_(?:group|tags|notes) | host(?:name)? | (?:master|server|router)_(?:addr|ip|host) | port | pid | uuid
    | local_rank | process_index | timestamp | (?:start|launch)_time | created_at
    )$ | ^(?:name|id|save|out|output|date|notes|tags|rank|device)$""",
    re.VERBOSE | re.IGNORECASE,
)
_OF_THE_RECIPE = lazy.pattern(r"model|data|file|reward|policy|base|prompt|template|lr|rate|load|init", re.IGNORECASE)
_SEED_IN_A_NAME = lazy.pattern(
    r"[-_.,/ ]?(?:seed[-_=: ]?|(?<![a-z\d])(?:s|sd|rep|repeat)[-_=]?)(\d+)(?![a-z\d]|\.\d)", re.I
)
_SERIAL_AT_THE_END = lazy.pattern(r"(.+?)(?<!\de)[-_/](?:run|trial|r)?[-_]?(\d{1,4})", re.IGNORECASE)
_TAKES_A_NUMBER = lazy.pattern(
    r"(?<![a-z])(?:lr|bs|batch|size|len|steps?|epochs?|rank|alpha|beta|kl|temp|dim|layers|gpus|nodes|stage|[gknv])$",
    re.I,
)
_LAUNCH_TIME = lazy.pattern(r"[-_/]?20\d\d-?\d\d-?\d\d(?:[-_T]\d\d[-:]?\d\d(?:[-:]?\d\d)?)?(?!\d)")
_UNSET = ("None", "")
_FEWEST_TO_SHOW_A_HABIT = 3  # two runs differ in every run in whatever they differ in


class Seeds(Struct, frozen=True):
    """Runs that differ only in their seed."""

    seeds: dict[str, tuple[str, ...]]  # by run, with all that its settings and its name say of its seed
    stem: str | None  # what their names have in common, if they are alike
    settings: dict[str, str | None]  # those in which the sweep's groups differ
    grouped_by: Literal["settings", "name"]


def names_the_launch(setting: str) -> bool:
    """Whether a setting says where or when a run was made, such as its output folder, and not how it trains."""
    return _OF_THE_LAUNCH.search(setting) is not None


def sort_into_groups(runs: Mapping[str, Settings]) -> tuple[list[Seeds], list[str]]:
    """Return the groups in the order of their first runs, and the settings that differ and were left out."""
    stems, seeds = _read_names(runs), {}
    for run, settings in runs.items():
        logged = (value for name, value in sorted(settings.items()) if _SEED_SETTING.search(name))
        seeds[run] = tuple(one for one in (*logged, stems[run][1]) if one not in _UNSET)
    logging = {run: settings for run, settings in runs.items() if settings}
    names = sorted({name for settings in logging.values() for name in settings if not _SEED_SETTING.search(name)})
    differing = [name for name in names if len({settings.get(name) for settings in logging.values()}) > 1]
    telling = _telling(differing, logging, seeds)

    def stem_of(run: str) -> str:
        return stems[run][0]

    alike = _sorted_by(logging, lambda run: _recipe(logging[run], telling))
    groups = [part for same in alike for part in _parted_by_name(same, stem_of, seeds)]
    for silent in _sorted_by((run for run in runs if run not in logging), stem_of):
        homes = [group for group in groups if stem_of(silent[0]) in map(stem_of, group)]
        if len(homes) == 1:
            homes[0] += silent
        else:
            groups.append(silent)

    def described(group: list[str]) -> Seeds:
        its_stems, settings = set(map(stem_of, group)), next(filter(None, map(runs.get, group)), None)
        return Seeds(
            {run: seeds[run] for run in runs if run in group},
            its_stems.pop() if len(its_stems) == 1 else None,
            {name: settings.get(name) for name in telling} if settings else {},
            "settings" if all(run in logging for run in group) else "name",
        )

    groups.sort(key=lambda group: min(map(list(runs).index, group)))
    return list(map(described, groups)), [name for name in differing if name not in telling]


def _telling(differing: list[str], runs: Mapping[str, Settings], seeds: Mapping[str, tuple[str, ...]]) -> list[str]:
    """Return the settings that tell one recipe from another."""
    telling = [
        name
        for name in differing
        if not names_the_launch(name) and len({_recipe(settings, [name]) for settings in runs.values()}) > 1
    ]

    values = {name: {settings.get(name, "") for settings in runs.values()} for name in telling}
    unshared = [name for name in telling if len(values[name]) == len(runs) >= _FEWEST_TO_SHOW_A_HABIT]
    serials = [name for name in unshared if not _OF_THE_RECIPE.search(name) and all(map(_is_a_serial, values[name]))]

    def seeds_without(dropped: list[str]) -> list[list[tuple[str, ...]]]:
        groups = _sorted_by(runs, lambda run: _recipe(runs[run], [name for name in telling if name not in dropped]))
        return [sorted(seeds[run] for run in group) for group in groups]

    # A value that no two runs share is a label, unless it is what was swept. The seeds show which.
    grid = seeds_without(unshared)
    is_a_grid = len(grid) > 1 and all(one == grid[0] and len(one) > 1 for one in grid)
    labels = unshared if is_a_grid else serials
    are_seeds_distinct = all(len(set(one)) == len(one) for one in seeds_without(labels))
    return [name for name in telling if name not in labels] if are_seeds_distinct else telling


def _is_a_serial(value: str) -> bool:
    """Whether it is a text with digits in it, as an id or a time is."""
    return bool(re.search(r"\d", value)) and not re.fullmatch(r"[-+\d.e\[\](), ]+", value)


def _recipe(settings: Settings, names: list[str]) -> tuple[str | None, ...]:
    return tuple(_SEED_IN_A_NAME.sub("", settings[name]) if name in settings else None for name in names)


def _parted_by_name(
    runs: list[str], stem_of: Callable[[str], str], seeds: Mapping[str, tuple[str, ...]]
) -> list[list[str]]:
    """Part runs of equal settings where their names or seeds show a change that no setting does, as in the code."""
    families, known = _sorted_by(runs, stem_of), [seeds[run] for run in runs if seeds[run]]
    series = sum(len(family) > 1 for family in families)
    has_a_seed_twice, has_one_seed = len(set(known)) < len(known), len(known) == len(runs) and len(set(known)) == 1
    return families if series > 1 or (series and has_a_seed_twice) or has_one_seed else [runs]


def _read_names(runs: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Return each name without its seed, and that seed."""
    read, numbered = {}, {}
    for run in runs:
        seed = "/".join(_SEED_IN_A_NAME.findall(run))
        read[run] = (_LAUNCH_TIME.sub("", _SEED_IN_A_NAME.sub("", run)).strip("-_./") if seed else run), seed
        if not seed and (serial := _SERIAL_AT_THE_END.fullmatch(run)) and not _TAKES_A_NUMBER.search(serial[1]):
            numbered[run] = serial[1], serial[2]
    # A bare number may be anything. It is taken for a seed where several recipes count through the same ones.
    counts = {
        numbered[family[0]][0]: tuple(sorted(int(numbered[run][1]) for run in family))
        for family in _sorted_by(numbered, lambda run: numbered[run][0])
    }
    uses = Counter(one for one in counts.values() if len(one) > 1 and one == tuple(range(one[0], one[-1] + 1)))
    return read | {run: parts for run, parts in numbered.items() if uses[counts[parts[0]]] > 1}


def _sorted_by(runs: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return list(groups.values())
