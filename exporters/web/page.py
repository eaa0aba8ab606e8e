"""The built-in page: one self-contained document, which either polls the daemon or carries its runs inside it."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from rollwatch import __version__
from rollwatch.exporters.cards import Card
from rollwatch.exporters.views import to_json

_ASSETS = files("rollwatch.exporters") / "web"
_STYLES = ("base.css", "overview.css", "run.css", "charts.css", "sweep.css")


@cache
def live_page() -> str:
    """Asks for data at relative URLs, so it also works under a reverse proxy's prefix."""
    return _render(None, {})


def saved_page(cards: Sequence[Card], documents: Mapping[str, object]) -> str:
    """Needs no daemon, and can make no request."""
    return _render(cards, {name: _embeddable(document) for name, document in documents.items()})


def _render(cards: Sequence[Card] | None, documents: dict[str, str]) -> str:
    style = "\n".join((_ASSETS / "styles" / name).read_text(encoding="utf-8") for name in _STYLES)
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
    return environment.from_string((_ASSETS / "page.html").read_text(encoding="utf-8")).render(
        policy="; ".join(f"{directive} {sources}" for directive, sources in policy.items()),
        style=style,
        import_map=import_map,
        nonce=nonce,
        version=__version__,
        cards=cards,
        documents=documents,
    )


def _import_map() -> str:
    """Each module is a data URL. Those have no folder to be relative to, so they import each other by name."""
    imports = {}
    for script in sorted((_ASSETS / "scripts").iterdir(), key=lambda script: script.name):
        name, source = f"rollwatch/{script.name}", script.read_text(encoding="utf-8")
        source = source.replace(' from "./', ' from "rollwatch/') + f"//# sourceURL={name}"
        imports[name] = f"data:text/javascript;base64,{base64.b64encode(source.encode()).decode()}"
    return _embeddable({"imports": imports})


def _embeddable(document: object) -> str:
    """Entities mean nothing inside a script element, and only a `<` can end one early."""
    return to_json(document).decode().replace("<", "\\u003c")
