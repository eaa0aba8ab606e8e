"""The built-in page: one self-contained document, which either polls the daemon or carries its runs inside it."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from msgspec.structs import replace

from rollwatch import __version__
from rollwatch.exporters.views import to_json, worst_first
from rollwatch.processors.snapshot import RunSnapshot

_STYLES = ("base.css", "overview.css", "run.css")
# Joined into one module, so each file can use the names of those before it.
_SCRIPTS = (
    *("dom.js", "wording.js", "state.js", "parts.js", "series.js", "scales.js", "marks.js", "catalogue.js"),
    *("chart.js", "incidents.js", "evidence.js", "jobs.js", "overview.js", "run.js", "feed.js", "app.js"),
)


@cache
def live_page() -> str:
    """Asks for data at relative URLs, so it also works under a reverse proxy's prefix."""
    return _render(None)


def static_page(runs: list[RunSnapshot]) -> str:
    """Needs no daemon and can make no request. Charts and samples come from each run's `detail`."""
    return _render([_without_tables(run) for run in worst_first(runs)])


def _without_tables(run: RunSnapshot) -> RunSnapshot:
    """The page draws TriMode from the series, and the tables would only add weight."""
    return replace(run, detail=replace(run.detail, trimode=None)) if run.detail else run


def _render(runs: list[RunSnapshot] | None) -> str:
    style, script = ("\n".join(map(_asset, names)) for names in (_STYLES, _SCRIPTS))
    policy = {
        "default-src": "'none'",
        "script-src": _hash(script),
        "style-src": _hash(style),
        "img-src": "data:",  # the tab's icon
        "connect-src": "'self'" if runs is None else "'none'",
        "base-uri": "'none'",
        "form-action": "'none'",
        "require-trusted-types-for": "'script'",  # with no policy defined, innerHTML and its kin throw
    }
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    return environment.from_string(_asset("page.html")).render(
        policy="; ".join(f"{directive} {sources}" for directive, sources in policy.items()),
        style=style,
        script=script,
        version=__version__,
        runs=runs,
        runs_json=None if runs is None else _embeddable(to_json(runs)),
    )


def _asset(name: str) -> str:
    return (files("rollwatch.exporters") / "web" / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _embeddable(json: bytes) -> str:
    """Entities mean nothing inside a script element, and only a `<` can end one early."""
    return json.decode().replace("<", "\\u003c")
