"""Translates a row's keys into our vocabulary: by the user's word, then by known trainers' keys, then by a guess."""

import math
from functools import lru_cache
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert
from msgspec.structs import replace

from rollwatch.processors.assembly.items import Meanings, Row
from rollwatch.processors.batch import Columns
from rollwatch.processors.events import Fields, Signals
from rollwatch.processors.key_mapping import guesses, known
from rollwatch.processors.key_mapping.details import counts_zero_rewards, detail_in, detail_keys
from rollwatch.processors.key_mapping.known import Derivation
from rollwatch.processors.key_mapping.patterns import is_of_validation
from rollwatch.processors.key_mapping.sources import rows_by_source, validation_sources
from rollwatch.processors.limits import LARGEST_VALUE
from rollwatch.processors.signals import BY_SOURCE, COMPONENT_PREFIX, SIGNALS, VALIDATION_SIGNALS, is_detail

_MAKE_A_RECORD = ("loss", "reward", "length", "truncated")
_GUESSES_THAT_MAKE_A_RECORD = ("loss", "reward")  # a length may be a setting
_BY_SOURCE = ("reward", "reward_zero", "tied", "failed")
_OF_ANY_RUN = ("expert_load", "balance_loss", "sampler_kl", "sampler_logp_gap")
_FiniteColumn = list[Annotated[float, Meta(gt=-LARGEST_VALUE, lt=LARGEST_VALUE)]]
_LARGEST_STEP = 10**12


class Layout(Struct, frozen=True):
    """What to take from rows that have one set of keys."""

    step_key: str | None
    training: Meanings
    details: Meanings  # the series beneath the total
    defining: tuple[str, ...]  # the signals that make such a row a training record; none if it is not one
    validation: dict[str, list[str]]  # the keys whose mean each series is
    has_validation: bool
    guessed: frozenset[str]  # the training signals whose keys we know only by their words
    derived: tuple[Derivation, ...]
    missing_in_validation: tuple[Derivation, ...]
    implied: tuple[Derivation, ...]  # signals that follow from other signals


@lru_cache(maxsize=256)
def layout_of(keys: tuple[str, ...], meanings: Meanings = ()) -> Layout:
    """Work out what rows with these keys give. `meanings` are the user's or the format's, and win over the tables."""
    given = {name: key for name, key in meanings if key in keys}
    step_key = given.pop("step", None) or next((key for key in known.STEP_KEYS if key in keys), None)
    given_training = {name: key for name, key in given.items() if name not in VALIDATION_SIGNALS}
    by_short_name = {known.short_name(key): key for key in keys}
    of_training, of_validation = _by_stage(by_short_name)

    training = known.training_keys(of_training) | given_training
    spoken_for = {*training.values(), *given.values()}
    if known.is_kto(training) and "kl" not in given:
        del training["kl"]
    free = (
        [] if known.is_trainers_aside(by_short_name) else [one for one in of_training.values() if one not in spoken_for]
    )
    details = detail_keys(free) if free else {}
    free = [key for key in free if detail_in(key) in (None, "accuracy")]
    # Where the user has named a key, we guess no other in its place.
    guessed = guesses.training_keys(free, {*training, *(name for name, _ in meanings)})
    makers = {*training, *(name for name in _GUESSES_THAT_MAKE_A_RECORD if name in guessed)}
    training = guessed | training
    if makers.isdisjoint(_MAKE_A_RECORD) and (only := _only_component(training)) and "epoch" not in by_short_name:
        training["reward"], makers = only, {"reward"}

    validation = guesses.validation_keys([key for key in of_validation if key not in spoken_for])
    validation |= known.validation_keys(of_validation)
    validation |= {name: [key] for name, key in given.items() if name in VALIDATION_SIGNALS}
    derivations = tuple(one for one in known.possible(known.DERIVATIONS, by_short_name) if one.signal not in given)
    for source, key in (
        validation_sources(scores, of_validation).items() if (scores := validation.get("validation")) else ()
    ):
        validation[SIGNALS["validation"].labelled(BY_SOURCE, source)] = [key]
    by_source, derived_by_source, of_sources = _by_source(of_training, training)
    # A supervised run's error rate or accuracy is its model's, and a key that a share follows from needs no series.
    unwanted = of_sources.union(*(one.keys for one in derivations if is_detail(one.signal)))
    is_rl = "reward" in training or "length" in training
    details = {name: key for name, key in details.items() if key not in unwanted and (is_rl or name in _OF_ANY_RUN)}
    details |= by_source | {name: training.pop(name) for name in list(training) if is_detail(name)}
    derivations += derived_by_source
    return Layout(
        step_key=step_key or guesses.step_key(keys),
        training=tuple(training.items()),
        details=tuple(details.items()),
        defining=tuple(name for name in _MAKE_A_RECORD if name in makers) or tuple(given_training),
        validation=validation,
        has_validation=bool(validation)
        or any(key.startswith(("eval_", "eval/", "val-", "val/")) for key in of_validation),
        guessed=frozenset(guessed),
        derived=derivations,
        missing_in_validation=known.possible(known.MISSING_IN_VALIDATION, by_short_name),
        implied=known.implied({*training, *details, *(one.signal for one in derivations)}, of_training),
    )


def _by_source(
    of_training: dict[str, str], totals: dict[str, str]
) -> tuple[dict[str, str], tuple[Derivation, ...], set[str]]:
    """Read each source's keys as a row of their own. Return its series, those that follow, and all such keys."""
    series, derived, taken = dict[str, str](), list[Derivation](), set[str]()
    parts = {key for name, key in totals.items() if name.startswith(COMPONENT_PREFIX)}
    for source, row in rows_by_source(
        dict.fromkeys(short for short, key in of_training.items() if key not in parts)
    ).items():
        keys = {as_total: of_training[short] for as_total, short in row.items()}
        own = known.training_keys({key: key for key in keys})
        own = guesses.training_keys(keys, own) | own
        if "reward" not in own:
            continue
        taken.update(keys.values())
        failed = [key for name, key in detail_keys(keys).items() if name.startswith("failed{")]
        own |= {"failed": min(failed, key=lambda key: "error" not in key.lower())} if failed else {}
        if zero_rate := next(filter(counts_zero_rewards, keys), None):
            own["reward_zero"] = zero_rate
        series |= {SIGNALS[name].labelled(BY_SOURCE, source): keys[own[name]] for name in _BY_SOURCE if name in own}
        ties = [
            one for one in known.possible((*known.DERIVATIONS, known.TIED_IN_A_SOURCE), keys) if one.signal == "tied"
        ]
        derived += (replace(one, signal=SIGNALS["tied"].labelled(BY_SOURCE, source)) for one in ties[:1])
    return series, tuple(derived), taken


def _by_stage(by_short_name: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    """The keys of training, still by their short names, and the keys of validation."""
    val_is_training = known.val_means_training(by_short_name)
    of_training, of_validation = {}, []
    for short, key in by_short_name.items():
        if is_of_validation(key) and not (val_is_training and short.startswith("val/")):
            of_validation.append(key)
        else:
            of_training[short] = key
    return of_training, of_validation


def _only_component(training: dict[str, str]) -> str | None:
    """Return the key of a lone component. An export of one chart may hold one reward function, and no total."""
    components = [key for name, key in training.items() if name.startswith(COMPONENT_PREFIX)]
    return components[0] if len(components) == 1 else None


def training_signals(layout: Layout, fields: Fields) -> Signals:
    signals = {
        name: value if type(value := fields[key]) is float else as_number(value)
        for name, key in layout.training + layout.details
    }
    for derivation in layout.derived:
        if (value := _derive(derivation, fields)) is not None:
            signals[derivation.signal] = value
    for one in layout.implied:
        if None not in (values := [signals.get(name) for name in one.keys]):
            signals[one.signal] = one.compute(*values)
    return signals


def signal_columns(layout: Layout, fields: Columns) -> Columns | None:
    """Return the signals of a batch, or None unless each of them is a finite number in every row."""
    keys = {*(key for _, key in layout.training + layout.details), *(key for one in layout.derived for key in one.keys)}
    try:
        numbers = convert({key: fields[key] for key in keys}, dict[str, _FiniteColumn])
        signals = {name: numbers[key] for name, key in layout.training + layout.details}
        for derivations, inputs in (layout.derived, numbers), (layout.implied, signals):
            for one in derivations:
                signals[one.signal] = convert(list(map(one.compute, *(inputs[key] for key in one.keys))), _FiniteColumn)
    except ValidationError:
        return None
    return signals


def validation_signals(layout: Layout, fields: Fields) -> Signals:
    signals: Signals = {}
    for name, keys in layout.validation.items():
        if values := [value for key in keys if (value := as_number(fields[key])) is not None]:
            signals[name] = sum(values) / len(values)
    if missing := [share for one in layout.missing_in_validation if (share := _derive(one, fields)) is not None]:
        signals["validation_missing"] = max(missing)
    return signals


def _derive(derivation: Derivation, fields: Fields) -> float | None:
    values = [as_number(fields[key]) for key in derivation.keys]
    return derivation.compute(*values) if all(value is not None and math.isfinite(value) for value in values) else None


def as_number(value: Any) -> float | None:
    return value if type(value) is float else float(value) if isinstance(value, int | float) else None


def step_of(row: Row, layout: Layout) -> int | None:
    return as_step(row.fields[layout.step_key]) if row.step is None and layout.step_key else row.step


def as_step(value: Any) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 <= value < _LARGEST_STEP else None
