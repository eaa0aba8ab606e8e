"""What a reader of the page does, and the logs that they look at."""

import json
import re

import pytest

from rollwatch.daemon.cli.demo import toy_steps
from tests.support.processes import eventually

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


def touch_at(browser, figure, *shares):
    """Draws a finger along a chart's step axis, or taps one place on it."""
    plot = figure.locator(".plot > svg")
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    browser.touch(figure.page, [(box["x"] + share * box["width"], box["y"] + 40) for share in shares])


def read_out(page, title):
    return chart(page, title).locator(".entry b")


def drawn_points(path):
    return [(float(x), float(y)) for x, y in re.findall(r"[ML](-?[\d.]+) (-?[\d.]+)", path.get_attribute("d"))]


def ticks(figure, axis):
    """The labels that uPlot has drawn on the axis of steps (0) or of values (1)."""
    return _of_plot(figure, f"plot.axes[{axis}]._values")


def expect_ticks(figure, axis, labels):
    eventually(lambda: ticks(figure, axis) == labels, explain=lambda: ticks(figure, axis))


def strokes(figure, *, faint=False):
    """The lines that uPlot has drawn, or the edges of their bands. Each has `steps`, `heights` and `colour`."""
    found = _of_plot(
        figure,
        "plot.series.slice(1).map((one, place) => ({ steps: plot.data[place + 1][0], heights: plot.data[place + 1][1],"
        " colour: one._stroke, faint: one.alpha < 1, dots: one.points.filter() ?? [] }))",
    )
    return [one for one in found if one["faint"] == faint][::-1]


def is_painted(figure, step, height, colour):
    """Whether the canvas has this colour, given as `#rrggbb`, within a pixel of this point."""
    corner = f"plot.valToPos({step}, 'x', true) - 1, plot.valToPos({height}, 'y', true) - 1"
    data = _of_plot(figure, f"[...plot.ctx.getImageData({corner}, 3, 3).data]")
    wanted = pytest.approx(list(bytes.fromhex(colour[1:])), abs=12)
    return any(data[start : start + 3] == wanted for start in range(0, len(data), 4))


def _of_plot(figure, expression):
    figure.locator("canvas").wait_for()
    return figure.locator("step-plot").evaluate(f"({{ plot }}) => {expression}")


def select(locator):
    locator.evaluate("(node) => getSelection().selectAllChildren(node)")


def selected(page):
    return page.evaluate("getSelection().toString()")


def markup_took_effect(page):
    return page.evaluate("Boolean(window.ran || document.querySelector('img, #planted'))")
