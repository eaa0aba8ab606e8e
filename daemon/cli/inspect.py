"""`rollwatch inspect`: how a log is read, and a `[[format]]` with which to correct that."""

import argparse
import glob
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from msgspec import Struct

from rollwatch.daemon.cli.reading import Bugs, add_log_arguments, replay_logs
from rollwatch.daemon.config.settings import Config, load_config
from rollwatch.daemon.errors import Exit
from rollwatch.daemon.formats.console import unread
from rollwatch.daemon.formats.console.custom import can_be_given, meanings_of, pattern_meanings
from rollwatch.daemon.formats.prefilter import unfiltered
from rollwatch.daemon.runs.replay import Replayed
from rollwatch.daemon.sources.whole import read_whole
from rollwatch.daemon.text import toml_string
from rollwatch.processors.assembly.items import Meanings
from rollwatch.processors.events import Fields
from rollwatch.processors.history.entries import Table, spread
from rollwatch.processors.key_mapping.layout import Layout, layout_of
from rollwatch.processors.key_mapping.reward import likely_rewards, reward_choice, unseen_reward
from rollwatch.processors.wording import counted, listed, number, printable

_ROWS_LOOKED_AT = 200  # of each table, evenly spread
_BYTES_LOOKED_AT = 4 * 2**20  # of a log that gave no records
_LONGEST_COLUMN = 60
_TABLES: tuple[Table, ...] = ("extras", "validations", "records")
_WHY_SKIPPED = {
    "repeated": "the step was known already, from another rank or a second printing",
    "stray": "not the trainer's: a printed setting, a reward function's dict or a single sample",
    "late": "came after its step had been judged, or after its rotated file had been succeeded",
    "unparsable": "looked like a record, but was cut short or malformed",
    "pattern_timeout": "your `pattern` ran out of time on it; anchor it with ^, and use fewer .*",
    "too_long": "the line was longer than we read",
    "damaged": "a binary record failed its checksum",
    "cut_short": "the file ends in the middle of a record",
    "too_many_keys": "the row had keys past the limit for one run",
    "too_many_labels": "reward components past the limit for one run",
    "too_many_alerts": "alerts past the limit for one run",
    "history_full": "rows past the limit of the history",
}


class Use(Struct, frozen=True):
    signal: str
    why: str
    is_plain: bool = True  # the signal is this key's value, so a [[format]] can say the same


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser)


def main(args: argparse.Namespace) -> int:
    bugs, config = Bugs(), load_config(args.config)
    passed_over: dict[str, str] = {}
    runs = replay_logs(args, bugs, keeps_history=True, on_passed_over=passed_over.update)
    accounts = [list(_account(run, config)) for run in runs]
    if passed_over:
        accounts.append(["Passed over:", *(f"  {path}: {why}." for path, why in sorted(passed_over.items()))])
    print("\n\n".join("\n".join(map(printable, lines)) for lines in accounts))
    return Exit.COULD_NOT_CHECK if bugs.places else Exit.DONE


def _account(run: Replayed, config: Config) -> Iterator[str]:
    snapshot, (keys, _) = run.snapshot(detail=False), run.pipeline.state.run.names()
    customs = config.formats_for(snapshot.name)
    meanings = pattern_meanings(customs) + meanings_of(customs)
    uses, latest = _uses(run, meanings, run.pipeline.state.assembly.attempt.records.meanings)
    counts = counted(snapshot.train_records, "training record"), counted(snapshot.validation_records, "validation")
    yield f"{snapshot.name}: {listed(snapshot.sources or [snapshot.source])}"
    if group := run.group:
        yield from (f"Joined: {reason}" for reason in group.reasons())
        yield from (f"Kept apart: {reason}" for reason in group.kept_apart)
        for suggestion in group.suggestions:
            yield f"Kept apart: {suggestion.message} If so, put this in the config:"
            yield from (f"  {line}" for line in suggestion.config.splitlines())
    yield f"Format: {', '.join(snapshot.formats) or 'none found'}"
    yield f"Read: {counts[0]} and {counts[1]}, in {counted(snapshot.attempts, 'attempt')}"
    if snapshot.train_records:
        yield f"Steps: {'estimated' if snapshot.step_estimated else 'as logged'}, up to {snapshot.step}"
    else:
        yield from (f"{alert.message} {alert.advice}" for alert in snapshot.alerts if alert.rule == "unreadable")
    yield from filter(None, (unseen_reward(keys, snapshot.signals), reward_choice(keys, meanings)))
    if keys:
        yield from ("", *_key_table(keys, uses, latest))
    yield from ("", "Skipped:" if snapshot.skipped else "Nothing that looked like a record was skipped.")
    for reason, count in snapshot.skipped.items():
        yield f"  {count:,} {reason}: {_WHY_SKIPPED.get(reason, reason.replace('_', ' '))}"
    if settings := list(_keys_setting(keys, uses)) or list(_pattern_setting(snapshot.source)):
        yield from ("", "# To correct this, save the lines from here on, edit them, and pass the file with --config.")
        table = "[[format]]", f"runs = {toml_string(glob.escape(snapshot.name))}"
        for pattern in filter(None, (custom.pattern for custom in customs)):
            yield from (*table, f"pattern = {toml_string(pattern)}", "")
        yield from (*table, *settings)


def _uses(run: Replayed, meanings: Meanings, of_the_format: Meanings) -> tuple[dict[str, list[Use]], Fields]:
    """What each key was taken for, and its latest value."""
    uses: dict[str, list[Use]] = {}
    latest: Fields = {}
    for table in _TABLES:
        for row in run.history.rows(table, spread(run.history.count(table), _ROWS_LOOKED_AT)):
            latest |= row.fields
            for key, use in _uses_in(layout_of(tuple(row.fields), of_the_format + meanings), meanings):
                is_applied = use.signal == "step" or use.signal in row.signals
                if is_applied and use not in uses.setdefault(key, []):
                    uses[key].append(use)
    return uses, latest


def _uses_in(layout: Layout, meanings: Meanings) -> Iterator[tuple[str, Use]]:
    def why(name: str, key: str, otherwise: str = "") -> str:
        return "your [[format]]" if (name, key) in meanings else otherwise

    if layout.step_key:
        yield layout.step_key, Use("step", why("step", layout.step_key))
    derived = {one.signal for one in layout.derived}
    for name, key in layout.training + layout.details:
        if name not in derived:
            yield key, Use(name, why(name, key, "a guess from its words" if name in layout.guessed else "a known key"))
    for one in (*layout.derived, *layout.missing_in_validation):
        yield from ((key, Use(one.signal, "worked out from it", is_plain=False)) for key in one.keys)
    for name, keys in layout.validation.items():
        share = f"the mean of {len(keys)} keys" if len(keys) > 1 else ""
        yield from ((key, Use(name, why(name, key, share), is_plain=not share)) for key in keys)


def _key_table(keys: list[str], uses: dict[str, list[Use]], latest: Fields) -> Iterator[str]:
    """Keys that are not judged come last. They are still kept, for `export`, the page and checks."""
    rows = [("Key", "Latest", "Taken for")]
    for key in sorted(keys, key=lambda key: not uses.get(key)):
        taken = "; ".join(use.signal + (f" ({use.why})" if use.why else "") for use in uses.get(key, ()))
        value = latest.get(key)
        rows.append((key, number(value) if isinstance(value, int | float) else "", taken or "-"))
    width = min(max(len(key) for key, _, _ in rows), _LONGEST_COLUMN)
    return (f"  {key:<{width}}  {value:>10}  {taken}" for key, value, taken in rows)


def _keys_setting(keys: list[str], uses: dict[str, list[Use]]) -> Iterator[str]:
    chosen = {use.signal: key for key in reversed(keys) for use in uses.get(key, ()) if use.is_plain}
    chosen = {name: key for name, key in chosen.items() if can_be_given(name)}
    lines = [
        f"{toml_string(name) if '/' in name else name} = {toml_string(key)}" for name, key in reversed(chosen.items())
    ]
    if "reward" not in chosen and unseen_reward(keys, chosen) and (likely := likely_rewards(keys)):
        lines += [f"reward = {toml_string(likely[0])}  # our best guess, which we did not use"]
    if lines:
        yield from ("[format.keys]", *lines)


def _pattern_setting(source: str) -> Iterator[str]:
    if not Path(source).is_file():  # a pipe cannot be read again
        return
    blocks, size_bytes = [], 0
    for block, _ in read_whole(source):
        blocks.append((filtered := unfiltered(block)).lines)
        if (size_bytes := size_bytes + filtered.size_bytes) > _BYTES_LOOKED_AT:
            break
    lines = (line.decode(errors="replace") for line in chain.from_iterable(blocks) if isinstance(line, bytes))
    if found := unread.commonest(lines):
        yield f"# {counted(found.count, 'line')} were not read that look like: {found.example}"
        yield "# The groups' names are our guesses."
        yield f"pattern = {toml_string(found.pattern)}"
