"""What a reader of the page does, and the logs that they look at."""

import json
import re

import pytest

from rollwatch.daemon.cli.demo import toy_steps

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = '</script><!--<img src=x onerror="window.ran=1"><b id=planted>&amp; {{ 7*7 }}'
MARKUP_NAME = '<img src=x onerror="window.ran=1"> &run=#1+%41'  # a file's name has no slash


def trimode(steps=60, collapse_step=40):
    return "".join(toy_steps(steps, collapse_step=collapse_step))


def sample(step, text):
    head = f"[OPSD-DETAIL][2026-01-01 00:00:00][rank=0/1][step={step}][every=1][generation]"
    return f"{head} sample[0] | effective_tokens=9 | text={text!r}\n"


def evaluation(label, **scores):
    return json.dumps({"message": "eval_result", "role": "center", "label": label, **scores}) + "\n"


def chart(page, title):
    return page.locator(".chart").filter(has=page.get_by_role("heading", name=title, exact=True))


def point_at(figure, share):
    """Moves the mouse this far along a chart's step axis."""
    plot = figure.locator(".plot > svg")
    plot.scroll_into_view_if_needed()
    left, top, width = plot.evaluate("(svg) => { const b = svg.getBoundingClientRect(); return [b.x, b.y, b.width] }")
    figure.page.mouse.move(left + share * width, top + 40)


def read_out(page, title):
    return chart(page, title).locator(".entry b")


def drawn_points(path):
    return [(float(x), float(y)) for x, y in re.findall(r"[ML](-?[\d.]+) (-?[\d.]+)", path.get_attribute("d"))]


def select(locator):
    locator.evaluate("(node) => getSelection().selectAllChildren(node)")


def selected(page):
    return page.evaluate("getSelection().toString()")


def markup_took_effect(page):
    return page.evaluate("Boolean(window.ran || document.querySelector('img, #planted'))")
