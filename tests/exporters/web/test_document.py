"""The documents as text, which needs no browser."""

import html
import re

from rollwatch.exporters.web import page
from rollwatch.exporters.web.page import live_page, saved_report
from tests.support.histories import named
from tests.support.logs import trl


def policy(document):
    content = html.unescape(re.search(r'"Content-Security-Policy" content="([^"]*)"', document)[1])
    return dict(directive.split(" ", 1) for directive in content.split("; "))


def test_only_the_live_page_may_connect_and_only_to_its_own_origin():
    live, saved = policy(live_page()), policy(saved_report([named("run", trl(1, 5))], 0))
    assert (live["connect-src"], saved["connect-src"]) == ("'self'", "'none'")
    for one in live, saved:
        assert one["default-src"] == "'none'"
        assert re.fullmatch(r"'nonce-\w{64}' 'sha256-[\w+/=]+'", f"{one['script-src']} {one['style-src']}")


def test_a_name_can_neither_end_its_element_nor_know_the_nonce():
    name = '"</script><!--<script>'
    hostile, plain = (saved_report([named(one, trl(1, 5))], 0) for one in (name, "plain"))
    assert name not in hostile
    assert hostile.count("<script") == plain.count("<script")
    assert policy(hostile)["script-src"] != policy(plain)["script-src"]


def test_a_saved_report_carries_the_licence_of_its_copy_of_uplot():
    assert re.search(r"Copyright \(c\) \d+ Leon Sorokin.*var uPlot=", saved_report([named("run", trl(1, 5))], 0), re.S)


def test_a_key_that_repeats_a_signal_shares_its_exact_values_in_a_report_past_its_size(monkeypatch):
    monkeypatch.setattr(page, "_FEWEST_POINTS", 8)
    packed = page._packed(named("run", trl(1, 60)), signal_share=1, key_share=0.2)
    series = {(one.name, one.is_signal): one for one in packed.series}
    assert series["completions/mean_length", False].curves == series["length", True].curves
    assert [series[key, False].is_thinned for key in ("completions/mean_length", "epoch")] == [False, True]
