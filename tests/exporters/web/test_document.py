"""The documents as text, which needs no browser."""

import html
import json
import re
from importlib.resources import files

from msgspec.structs import replace

from rollwatch.exporters.web.page import live_page, static_page
from tests.support.logs import collapsed, judged, trl


def policy(document):
    content = html.unescape(re.search(r'"Content-Security-Policy" content="([^"]*)"', document)[1])
    return dict(directive.split(" ", 1) for directive in content.split("; "))


def test_only_the_live_page_may_connect_and_only_to_its_own_origin():
    live, saved = policy(live_page()), policy(static_page([]))
    assert (live["connect-src"], saved["connect-src"]) == ("'self'", "'none'")
    for one in live, saved:
        assert one["default-src"] == "'none'"
        assert all(re.fullmatch(r"'sha256-[\w+/=]+'", one[kind]) for kind in ("script-src", "style-src"))


def test_every_style_and_script_that_ships_is_inlined():
    assets = [one for one in (files("rollwatch.exporters") / "web").iterdir() if one.name.endswith((".js", ".css"))]
    assert assets
    assert [one.name for one in assets if one.read_text(encoding="utf-8") not in live_page()] == []


def test_a_report_carries_its_runs_worst_first_and_none_can_end_the_element():
    name = "</script><!--<script>"
    document = static_page([judged(trl(1, 40)), replace(judged(trl(1, 40) + collapsed(41, 60)), name=name)])
    runs = json.loads(re.search(r'id="report">(.*?)</script>', document, re.DOTALL)[1])
    assert [(run["name"], run["health"]) for run in runs] == [(name, "critical"), ("run", "ok")]
    assert name not in document
