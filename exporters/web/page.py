"""Renders the built-in page as one document, which either polls the daemon or, once saved, carries its runs."""

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from msgspec import Raw, Struct, msgpack

from rollwatch import __version__
from rollwatch.exporters.cards import Card, cards_of
from rollwatch.exporters.sweep import sweep_table
from rollwatch.exporters.table import strict
from rollwatch.exporters.views import MOST_COMPARED, to_json
from rollwatch.exporters.web.documents import Overview, run_page, seeds_of
from rollwatch.processors.answers.browse import spread_of_groups
from rollwatch.processors.history.compare import Profile, compare
from rollwatch.processors.history.curves import curves
from rollwatch.processors.history.run_history import RunHistory
from rollwatch.processors.history.summary import outcome_of

EXACT_SIGNAL_VALUES = 2_000_000  # in one report, over all its runs; a value takes about 10 bytes
EXACT_KEY_VALUES = 1_000_000
SAMPLE_CHARS = 4_000_000
_FEWEST_POINTS = 200
_RUNS_COMPARED_EVERY_WAY = 12
_ASSETS = files("rollwatch.exporters") / "web"
_STYLES = ("vendor/uPlot.min.css", *(f"styles/{name}.css" for name in ("base", "overview", "run", "charts", "sweep")))


@cache
def live_page() -> str:
    """Render the daemon's page. It asks for data at relative URLs, so it also works under a proxy's prefix."""
    return _render(None, {})


def saved_page(cards: Sequence[Card], documents: Mapping[str, object]) -> str:
    """Render a page that holds its data. It needs no daemon, and can make no request."""
    return _render(cards, {name: _embeddable(document) for name, document in documents.items()})


def _render(cards: Sequence[Card] | None, documents: dict[str, str]) -> str:
    style = "\n".join(map(_asset, _STYLES))
    import_map = _import_map()
    # A hash cannot vouch for what a script imports, while a nonce is handed down. This one depends on all the text
    # from logs, so no such text can hold it.
    nonce = hashlib.sha256(to_json([import_map, documents])).hexdigest()
    policy = {
        "default-src": "'none'",
        "script-src": f"'nonce-{nonce}'",
        "style-src": f"'sha256-{base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()}'",
        "img-src": "data:",  # the tab's icon
        "connect-src": "'self'" if cards is None else "'none'",
        "base-uri": "'none'",
        "form-action": "'none'",
        "require-trusted-types-for": "'script'",  # with no policy defined, innerHTML and its kin throw
    }
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    return environment.from_string(_asset("page.html")).render(
        policy="; ".join(f"{directive} {sources}" for directive, sources in policy.items()),
        style=style,
        uplot=f"/*\n{_asset('vendor/uPlot.LICENSE')}\n*/\n{_asset('vendor/uPlot.iife.min.js')}",
        import_map=import_map,
        nonce=nonce,
        version=__version__,
        cards=cards,
        documents=documents,
    )


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _import_map() -> str:
    """Map each module's name to a data URL. Those have no folder to be relative to, so they import by name."""
    imports = {}
    for script in sorted((_ASSETS / "scripts").iterdir(), key=lambda script: script.name):
        name, source = f"rollwatch/{script.name}", script.read_text(encoding="utf-8")
        source = re.sub(r'\b(from|import) "\./', r'\1 "rollwatch/', source) + f"//# sourceURL={name}"
        imports[name] = f"data:text/javascript;base64,{base64.b64encode(source.encode()).decode()}"
    return _embeddable({"imports": imports})


def _embeddable(document: object) -> str:
    """Encode JSON for a script element, in which entities mean nothing and only a `<` can end it early."""
    return to_json(document).decode().replace("<", "\\u003c")


class PackedSeries(Struct):
    name: str
    is_signal: bool
    is_thinned: bool
    curves: list[tuple[int, int, int]]  # each attempt, with the places of its steps and its values


class Packed(Struct):
    """A run's series. Most share their steps, and a signal is often a key by another name, so lists are kept once."""

    lists: list[Raw]
    series: list[PackedSeries]


def saved_report(histories: Sequence[RunHistory], made_at: float, *, opens_on: str = "overview") -> str:
    cards = cards_of((one.run for one in histories), None)
    documents: dict[str, object] = {
        "report": {"opens_on": opens_on, "names": [one.run.name for one in histories]},
        "overview": Overview(made_at, cards),
        "sweep": sweep_table([outcome_of(one) for one in histories]),
    }
    profiles = [Profile.of(one) for one in histories] if len(histories) > 1 else []
    for first in profiles if len(profiles) <= _RUNS_COMPARED_EVERY_WAY else profiles[:1]:
        documents[f"compare/{first.name}"] = [compare(first, other) for other in profiles]
    if profiles and (opens_on == "compare" or len(profiles) <= MOST_COMPARED):
        documents["seeds"] = seeds_of(profiles)
    signal_share = _share(EXACT_SIGNAL_VALUES, [(one, one.facts.signals) for one in histories])
    key_share = _share(EXACT_KEY_VALUES, [(one, one.facts.keys) for one in histories])
    for one in histories:
        documents[f"run/{one.run.name}"] = run_page(one, None)
        documents[f"samples/{one.run.name}"] = spread_of_groups(one.history, SAMPLE_CHARS // len(histories))
        documents[f"series/{one.run.name}"] = _packed(one, signal_share, key_share)
    return saved_page(cards, documents)


def _share(room: int, wanted: list[tuple[RunHistory, list[str]]]) -> float:
    return room / max(sum(past.run.train_records * len(names) for past, names in wanted), room)


def _packed(past: RunHistory, signal_share: float, key_share: float) -> Packed:
    places, exact = dict[bytes, int](), dict[bytes, PackedSeries]()

    def place_of(values: Sequence[object]) -> int:
        return places.setdefault(to_json(values).strip(), len(places))

    def pack(name: str, share: float, *, is_signal: bool) -> PackedSeries:
        found = curves(past.history, name, is_signal=is_signal)
        digest = hashlib.sha256(msgpack.encode(found)).digest()
        if twin := exact.get(digest):  # it takes no more room, so it need not be thinned
            return PackedSeries(name, is_signal, twin.is_thinned, twin.curves)
        most = max(int(share * past.run.train_records), _FEWEST_POINTS)
        if is_thinned := share < 1 and sum(len(curve.steps) for curve in found) > most:
            found = curves(past.history, name, is_signal=is_signal, most=most)
        placed = [(one.attempt, place_of(one.steps), place_of([*map(strict, one.values)])) for one in found]
        packed = PackedSeries(name, is_signal, is_thinned, placed)
        return packed if is_thinned else exact.setdefault(digest, packed)

    series = [pack(name, signal_share, is_signal=True) for name in past.facts.signals]
    series += [pack(name, key_share, is_signal=False) for name in past.facts.keys]
    return Packed(list(map(Raw, places)), series)
