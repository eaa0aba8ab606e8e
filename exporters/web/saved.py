"""A saved report: the page, with every document and series that it would otherwise ask the daemon for."""

from collections.abc import Sequence

from msgspec import Raw, Struct

from rollwatch.exporters.cards import cards_of
from rollwatch.exporters.sweep import sweep_table
from rollwatch.exporters.table import strict
from rollwatch.exporters.views import to_json
from rollwatch.exporters.web.documents import Overview, run_page
from rollwatch.exporters.web.page import saved_page
from rollwatch.processors.history.comparison import Profile, compare
from rollwatch.processors.history.dossier import Dossier
from rollwatch.processors.history.outcome import outcome_of

EXACT_SIGNAL_VALUES = 2_000_000  # in one report, over all its runs; a value takes about 10 bytes
EXACT_KEY_VALUES = 1_000_000
_FEWEST_POINTS = 200
_RUNS_COMPARED_EVERY_WAY = 12


class Packed(Struct):
    """A run's series. Most share their steps, and a signal is often a key by another name, so lists are kept once."""

    lists: list[Raw] = []
    series: dict[str, list[tuple[int, int, int]]] = {}  # each attempt, with the places of its steps and its values
    thinned: list[str] = []


def saved_report(dossiers: Sequence[Dossier], made_at: float, *, opens_on: str = "overview") -> str:
    cards = cards_of((one.run for one in dossiers), None)
    documents: dict[str, object] = {
        "report": {"opens_on": opens_on, "names": [one.run.name for one in dossiers]},
        "overview": Overview(made_at, cards, [], [], None),
        "sweep": sweep_table([outcome_of(one) for one in dossiers]),
    }
    profiles = [Profile.of(one) for one in dossiers] if len(dossiers) > 1 else []
    for first in profiles if len(profiles) <= _RUNS_COMPARED_EVERY_WAY else profiles[:1]:
        documents[f"compare/{first.name}"] = [compare(first, other) for other in profiles]
    signal_share = _share(EXACT_SIGNAL_VALUES, [(one, one.particulars.signals) for one in dossiers])
    key_share = _share(EXACT_KEY_VALUES, [(one, one.particulars.keys) for one in dossiers])
    for one in dossiers:
        shares = dict.fromkeys(one.particulars.keys, key_share) | dict.fromkeys(one.particulars.signals, signal_share)
        documents[f"run/{one.run.name}"] = run_page(one, None)
        documents[f"series/{one.run.name}"] = _packed(one, shares)
    return saved_page(cards, documents)


def _share(room: int, wanted: list[tuple[Dossier, list[str]]]) -> float:
    return room / max(sum(dossier.run.train_records * len(names) for dossier, names in wanted), room)


def _packed(dossier: Dossier, shares: dict[str, float]) -> Packed:
    packed, places = Packed(), dict[bytes, int]()

    def place_of(values: Sequence[object]) -> int:
        return places.setdefault(to_json(values).strip(), len(places))

    for name, share in shares.items():
        curves, most = dossier.curves(name), max(int(share * dossier.run.train_records), _FEWEST_POINTS)
        if share < 1 and sum(len(curve.steps) for curve in curves) > most:
            curves = dossier.curves(name, most)
            packed.thinned.append(name)
        packed.series[name] = [
            (one.attempt, place_of(one.steps), place_of([*map(strict, one.values)])) for one in curves
        ]
    packed.lists = list(map(Raw, places))
    return packed
