"""Finds proof that two launches are one run: one resumes the other, or both are copies of one training.

Where two launches fit equally well, as in a sweep, nothing is proved of either.
"""

import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import PurePath

from msgspec import Struct

from rollwatch.daemon.runs.agreement import compare, lead, signatures
from rollwatch.daemon.runs.facts import AttemptFacts
from rollwatch.daemon.runs.launches import SAME_TIME_SECONDS, Launch, grouped, is_of_another_time, wandb_start
from rollwatch.daemon.runs.naming import output_folder
from rollwatch.processors import lazy
from rollwatch.processors.assembly.writers import SAME_MOMENT_SECONDS

SNAPSHOTS = ("state", "checkpoints")
_TRACKERS = {"wandb": "W&B", "swanlab": "SwanLab", "fragments": "Trackio"}  # that begin anew when a run is resumed
_ID_IN_A_PATH = lazy.pattern(r"/run-(?:([\w-]+)\.(?:wandb|swanlab)|\d{8}_\d{6}-([\w-]+))$")
_RESUME_WORD = lazy.pattern(
    r"[-_.]?(?:resum(?:e|ed|ing)|restart(?:ed)?|cont(?:inued?|d)?|retry|requeued?)(?![a-z])[-_]?\d*"
)
_SUFFIX = lazy.pattern(r"\.(?:log|out|err|txt|jsonl)(?:\.gz)?$")
_SETTING_OR_SERIAL = lazy.pattern(
    r"""(?P<setting>(?<![a-z])(?:seed|lr|bs|batch|len|steps?|rank|beta|temp|size|dim|[kns])[-_=]?\d+)
    | (?<![a-z\d=])(?<!\d\.)\d{3,}(?:[-_t:/]\d\d+)*(?![a-z\d])      # a job's id, a date or a time
    | (?<=[a-z])\.\d+$ | [-_.]?(?:part|attempt|try|launch)[-_]?\d+
    | (?:(?<=train)|(?<=job)|(?<=slurm))[-_]?\d+""",
    re.VERBOSE,
)
_OF_ONE_LAUNCH = lazy.pattern(r"/[a-z]{3}\d\d_\d\d-\d\d-\d\d_[^/]*|/(?:offline-)?run-\d{8}_\d{6}-.*")  # by a tracker


class Link(Struct, frozen=True):
    """Proof that two launches are of one run."""

    one: Launch
    other: Launch
    offset: int  # how many attempts later than `one` the `other` begins
    why: str
    is_by_values: bool = False  # so later values may yet contradict it


def resumes_among(launches: Sequence[Launch]) -> Iterator[Link]:
    """Yield a link from each launch to the one of its kind that resumes it."""
    for kind, of_a_kind in grouped(launches, lambda launch: launch.kind).items():
        if kind in _TRACKERS:
            yield from _resumes_by_id(of_a_kind, _TRACKERS[kind])
        if kind not in ("wandb", *SNAPSHOTS):
            links = [link for later, earlier in mid_run_launches(of_a_kind) if (link := _resume(later, earlier))]
            yield from (rivals[0] for rivals in grouped(links, lambda link: link.one).values() if len(rivals) == 1)


def mid_run_launches(launches: Sequence[Launch]) -> Iterator[tuple[Launch, list[Launch]]]:
    """Yield each launch that begins in mid-run, with the unfinished ones that begin before it."""
    begun = sorted((one for one in launches if opening_of(one).positions), key=lambda one: opening_of(one).positions[0])
    unfinished = [one for one in begun if not one.has_finished]
    starts = [opening_of(one).positions[0] for one in unfinished]
    for later in begun:
        if opening_of(later).is_mid_run or _loaded_by(later):
            yield later, unfinished[: bisect_left(starts, opening_of(later).positions[0])]


def copies_among(launches: Sequence[Launch], resumed: set[Launch]) -> list[Link]:
    """Return links between launches of different kinds, the nearest in the folder tree first."""
    launches = [one for one in launches if not (one.kind == "table" and one.logs[0].id.part)]
    if len({one.kind for one in launches}) < 2:
        return []
    by_values = [link for pair in _beginning_alike(launches) if (link := _by_values(*pair, resumed))]
    links = [*_unrivalled(by_values), *_unrivalled([*_named_by_consoles(launches), *_in_one_output_folder(launches)])]
    links += [*_in_one_wandb_folder(launches), *_imported_by_trackio(launches)]
    return sorted(links, key=lambda link: -nearness(link.one, link.other))


def opening_of(launch: Launch) -> AttemptFacts:
    """Return the first attempt that has records, if any has."""
    return next((one for one in launch.attempts if one.records), launch.attempts[0])


def nearness(one: Launch, other: Launch) -> int:
    """Count the folders that two launches lie in together."""
    return len(os.path.commonpath([_folder(one) or "/", _folder(other) or "/"]).rstrip("/").split("/"))


def family_of(launch: Launch) -> str:
    """Return a launch's name without what changes from one launch of a run to the next."""
    name = _RESUME_WORD.sub("", _SUFFIX.sub("", _OF_ONE_LAUNCH.sub("", launch.stem.lower())))
    return _SETTING_OR_SERIAL.sub(lambda match: match["setting"] or "", name).rstrip("-_./")


def is_a_fork(earlier: Launch, later: Launch) -> bool:
    """Whether the earlier launch was still alive once the later one had begun."""
    began_at = later.speaker.facts.began_at or later.written_at
    last_words_seconds = 2 * SAME_MOMENT_SECONDS if earlier.has_died else 0.0
    return earlier.speaker.facts.trained_at > began_at or earlier.written_at > began_at + last_words_seconds


def _resume(later: Launch, candidates: list[Launch]) -> Link | None:
    loaded, opening = _loaded_by(later), opening_of(later)

    def why(earlier: Launch) -> str | None:
        is_beside = _folder(earlier) == _folder(later) or family_of(earlier) == family_of(later)
        # Any project may save to `out/checkpoint-500`.
        if loaded and any(_is_same(loaded, one) and (is_beside or os.path.isabs(one)) for one in _saved_by(earlier)):
            return f"it loaded {loaded}, which the other had saved"
        last = earlier.attempts[-1]
        may_overlap = last.has_own_steps and opening.has_own_steps and last.last_position > opening.positions[0]
        return (
            "it takes the other's last steps again, with the same values"
            if may_overlap and compare(last, opening) == "same"
            else None
        )

    proven = {earlier: reason for earlier in candidates if (reason := why(earlier))}
    starts = [opening_of(one).positions[0] for one in proven]
    # Launches that themselves begin one after another are a chain, and its last link is the one to follow.
    if not proven or len(set(starts)) < len(starts) or is_a_fork(earlier := list(proven)[-1], later):
        return None
    return Link(earlier, later, len(earlier.attempts), proven[earlier])


def _resumes_by_id(launches: list[Launch], tracker: str) -> Iterator[Link]:
    """Link launches with one id in neighbouring folders, since a tracker makes a new one for each resume."""
    for (run_id, _), same in grouped(launches, lambda one: (_run_id(one), os.path.dirname(_folder(one)))).items():
        same.sort(key=lambda one: (wandb_start(one.logs[0]), opening_of(one).positions[:1], _folder(one)))
        for earlier, later in zip(same, same[1:] if run_id else (), strict=False):
            if not is_a_fork(earlier, later):
                yield Link(earlier, later, len(earlier.attempts), f"both are {tracker}'s run {run_id}")


def _imported_by_trackio(launches: Sequence[Launch]) -> Iterator[Link]:
    """Link fragments to the database beside their inbox, into which Trackio's dashboard moves them."""
    stored = {(_folder(one), _run_id(one)): one for one in launches if one.kind == "trackio"}
    for fragments in (one for one in launches if one.kind == "fragments" and _run_id(one)):
        if run := stored.get((os.path.dirname(os.path.dirname(fragments.stem)), _run_id(fragments))):
            offset = max(len(run.attempts) - len(fragments.attempts), 0)
            yield Link(run, fragments, offset, f"both are Trackio's run {_run_id(run)}")


def _beginning_alike(launches: Sequence[Launch]) -> list[tuple[Launch, Launch]]:
    """Return the pairs that are worth comparing, so that a sweep of a thousand does not cost a million comparisons."""
    places = {launch: place for place, launch in enumerate(launches)}
    index: dict[tuple[int, int], dict[str, list[int]]] = {}
    pairs: set[tuple[int, int]] = set()
    for launch in launches:
        for signal, value in {key for attempt in launch.attempts for key in signatures(attempt)}:
            for near in value - 1, value, value + 1:
                others = (same for kind, same in index.get((signal, near), {}).items() if kind != launch.kind)
                pairs.update((other, places[launch]) for same in others for other in same)
            index.setdefault((signal, value), {}).setdefault(launch.kind, []).append(places[launch])
    return [(launches[one], launches[other]) for one, other in sorted(pairs)]


def _by_values(one: Launch, other: Launch, resumed: set[Launch]) -> Link | None:
    def is_last(launch: Launch, number: int) -> bool:
        return number == len(launch.attempts) - 1 and launch not in resumed

    def agree(ours: int, theirs: int) -> bool:
        are_last = is_last(one, ours), is_last(other, theirs)
        may_part = (one.kind in SNAPSHOTS and not are_last[1]) or (other.kind in SNAPSHOTS and not are_last[0])
        is_same = compare(one.attempts[ours], other.attempts[theirs], may_part=may_part) == "same"
        return is_same and not (all(are_last) and is_of_another_time(one, other))

    def misfit(pair: tuple[int, int]) -> tuple[float, int]:
        """Rank a pair of attempts by how their lengths differ, since a relaunch may repeat the very values."""
        return abs(lead(one.attempts[pair[0]], other.attempts[pair[1]])), abs(pair[0] - pair[1])

    if _is_left_over(one, other) or _is_left_over(other, one):
        return None
    trained = ([number for number, attempt in enumerate(launch.attempts) if attempt.records] for launch in (one, other))
    if not (agreeing := [(ours, theirs) for ours, theirs in product(*trained) if agree(ours, theirs)]):
        return None
    ours, theirs = min(agreeing, key=misfit)
    later_pairs = zip(one.attempts[ours + 1 :], other.attempts[theirs + 1 :], strict=False)
    if any(compare(*pair) == "different" for pair in later_pairs):
        return None
    return Link(one, other, ours - theirs, "their values agree on several steps", is_by_values=True)


def _is_left_over(snapshot: Launch, launch: Launch) -> bool:
    """Whether a snapshot was written long before a launch, and yet is further on than that has ever been."""
    is_older = snapshot.kind in SNAPSHOTS and 0 < snapshot.written_at < launch.written_at - SAME_TIME_SECONDS
    return is_older and all(lead(snapshot.attempts[-1], attempt) > 0 for attempt in launch.attempts)


def _named_by_consoles(launches: Sequence[Launch]) -> Iterator[Link]:
    """Link a console to the tracker's run whose id it prints, or to the folder that it saves to."""
    by_id = grouped((one for one in launches if one.kind in _TRACKERS), _run_id)
    by_folder = grouped((one for one in launches if _output_of(one)), lambda one: PurePath(_output_of(one) or "").name)
    for console in (one for one in launches if one.kind == "console"):
        for log in console.logs:
            for number, attempt in enumerate(log.facts.attempts):
                named = by_id.get(attempt.tracker_id, [])[:1] if attempt.tracker_id else []
                found = [(one, f"the console names {_TRACKERS[one.kind]}'s run {attempt.tracker_id}") for one in named]
                if attempt.output_dir and not attempt.records and number == len(log.facts.attempts) - 1:
                    inside = by_folder.get(PurePath(attempt.output_dir).name, [])
                    found += [
                        (one, f"the console saves to {attempt.output_dir}, where the other is written")
                        for one in inside
                        if _is_same(attempt.output_dir, _output_of(one) or "") and _are_written_together(console, one)
                    ]
                ours = console.attempts[min(number, len(console.attempts) - 1)]
                for other, why in found:
                    if compare(ours, other.attempts[0]) != "different":
                        yield Link(console, other, number, why)


def _in_one_output_folder(launches: Sequence[Launch]) -> Iterator[Link]:
    """Link TRL's completions by their folder. They are a sample of each batch, so their values prove nothing."""
    for inside in grouped((one for one in launches if _output_of(one)), _output_of).values():
        for completions in (one for one in inside if one.logs[0].id.series == "completions"):
            for other in inside:
                if other is not completions and opening_of(other).records and _are_written_together(completions, other):
                    yield Link(other, completions, 0, "they are written to one trainer's output folder")


def _in_one_wandb_folder(launches: Sequence[Launch]) -> Iterator[Link]:
    """Link tables to the W&B run below whose file they are saved."""
    runs = {os.path.dirname(log.id.path): one for one in launches if one.kind == "wandb" for log in one.logs}
    for tables in (one for one in launches if one.logs[0].id.series == "tables"):
        if run := runs.get(tables.stem.rpartition("/files/media/table")[0]):
            yield Link(run, tables, 0, "W&B has saved these tables with that run")


def _unrivalled(links: Iterable[Link]) -> list[Link]:
    """Keep the links of which each end has no other fit, for that attempt and kind, that is as near and as timely."""

    def ends(link: Link) -> list[tuple[Launch, int, str]]:
        return [(link.one, max(link.offset, 0), link.other.kind), (link.other, max(-link.offset, 0), link.one.kind)]

    def merit(link: Link) -> tuple[int, bool]:
        return nearness(link.one, link.other), _are_written_together(link.one, link.other)

    distinct = list({(link.one, link.other): link for link in reversed(list(links))}.values())[::-1]
    rivals: dict[tuple[Launch, int, str], list[tuple[int, bool]]] = {}
    for link in distinct:
        for end in ends(link):
            rivals.setdefault(end, []).append(merit(link))
    return [link for link in distinct if all(sum(one >= merit(link) for one in rivals[end]) == 1 for end in ends(link))]


def _are_written_together(one: Launch, other: Launch) -> bool:
    return abs(one.written_at - other.written_at) <= SAME_TIME_SECONDS


def _folder(launch: Launch) -> str:
    return launch.stem if launch.logs[0].id.series else os.path.dirname(launch.stem)


def _output_of(launch: Launch) -> str | None:
    """Return the trainer's output folder, for the kinds of log that are written inside it."""
    is_inside = launch.kind in ("callback", "tensorboard", "checkpoints") or launch.logs[0].id.series == "completions"
    return str(output_folder(PurePath(_folder(launch)))) if is_inside else None


def _run_id(launch: Launch) -> str | None:
    """Return the id that a tracker's own log has."""
    found = _ID_IN_A_PATH.search(launch.stem)
    return found[1] or found[2] if found else launch.attempts[0].tracker_id


def _loaded_by(launch: Launch) -> str | None:
    return next(filter(None, (log.facts.resumed_from for log in launch.logs)), None)


def _saved_by(launch: Launch) -> Iterator[str]:
    return (path for log in launch.logs for path in log.facts.saved)


def _is_same(one: str, other: str) -> bool:
    """Whether two paths may name one folder. Either may be relative."""
    short, long = sorted((PurePath(one).parts, PurePath(other).parts), key=len)
    return bool(short) and long[-len(short) :] == short
