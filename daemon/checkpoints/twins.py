"""Chooses among folders whose checkpoints all fit a run's records, as those of launches with one seed do."""

from collections.abc import Iterable
from pathlib import Path

from rollwatch.daemon.checkpoints.search import CLOCK_SKEW_SECONDS, Distance, Found, Search
from rollwatch.processors.events import Sighting


def folder_of(checkpoint: str | None) -> Path:
    return Path(checkpoint or "").parent


def own_folders(search: Search, found: Found, attempt: int, claims: Iterable[Sighting]) -> set[Path]:
    """Those that the run names, or else the one that is most closely tied to it. A tie proves nothing."""
    ranks: dict[Path, tuple[bool, Distance]] = {}
    for claim in (one for one in claims if one.key[0] == attempt):
        folder = folder_of(claim.found_at)
        if claim.weights and (distance := found.distances.get(folder)):
            precedes_the_log = claim.weights.modified_ns / 1e9 < (found.born_at or 0.0) - CLOCK_SKEW_SECONDS
            ranks[folder] = min((precedes_the_log, distance), ranks.get(folder, (True, distance)))
    if named := {folder for folder, (_, distance) in ranks.items() if not distance.is_guessed}:
        return named
    closest = {folder for folder, rank in ranks.items() if rank == min(ranks.values())}
    saves = (one for one in search.saves if one.origin == "found" and one.attempt == attempt and not one.is_unusable)
    chosen_before = {folder_of(one.found_at) for one in saves}
    # Once the trainer has gone, so has what its process could tell us.
    is_clear = len(closest) == 1 and (search.is_live or not chosen_before)
    return closest if is_clear else chosen_before
