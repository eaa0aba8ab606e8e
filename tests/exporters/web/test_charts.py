"""Charts must show what the log says, where it says it."""

import math
import re

import pytest

from rollwatch.exporters.web import page as web_page
from tests.exporters.web.reading import (
    chart,
    drawn_points,
    expect,
    expect_ticks,
    is_painted,
    point_at,
    read_out,
    strokes,
    ticks,
    touch_at,
    trimode,
)
from tests.support.histories import named, verl_steps
from tests.support.logs import ABSENT, collapsed, trl
from tests.support.processes import eventually

DASH = "\N{EN DASH}"


def percent_of(locator, attribute):
    return float(locator.get_attribute(attribute).removesuffix("%"))


def test_a_trimode_run_has_every_chart_with_its_incident_on_each(show):
    page = show(named("toy", trimode()))
    for title in "Reward", "Reward components", "Completion length", "Degeneration", "Entropy", "KL":
        expect(chart(page, title).locator(".mark.critical text")).to_have_text("#1")
    expect(chart(page, "Routing").locator(".name")).to_have_text(["OPSD", "GRPO", "SFT"] * 2)
    expect(page.locator(".not-logged")).to_be_empty()


def test_what_is_not_logged_is_named_and_not_drawn(show):
    page = show(named("plain", trl(1, 30, kl=ABSENT)))
    expect(page.locator(".not-logged")).to_have_text("Not logged: KL, one-token answers, repetition, completions.")
    expect(chart(page, "KL")).to_have_count(0)
    expect(chart(page, "Routing")).to_have_count(0)


def test_an_incident_is_shaded_from_its_onset_to_its_recovery(show):
    run = named("dip", trl(1, 40) + collapsed(41, 55) + trl(56, 121))
    [incident], recovered = run.run.incidents, max(alert.ended_record for alert in run.run.alerts)
    span = chart(show(run), "Reward").locator(".mark.past .span")
    assert percent_of(span, "x") == pytest.approx((incident.onset_step - 1) / 1.2, abs=0.01)
    assert percent_of(span, "width") == pytest.approx((recovered - incident.onset_step) / 1.2, abs=0.01)


def test_hovering_one_chart_reads_out_all_of_them(show):
    page = show(named("ramp", trl(1, 101, length=lambda step: 300 + step, kl=lambda step: step / 1000)))
    length, kl = (chart(page, title).locator(".entry b") for title in ("Completion length", "KL"))
    point_at(chart(page, "Reward"), 0.3)
    expect(chart(page, "KL").locator(".at-step")).to_have_text("step 31")
    expect(length).to_have_text("331")
    expect(kl).to_have_text("0.031")
    page.mouse.move(0, 0)
    expect(length).to_have_text("401")


@pytest.mark.firefox_too
def test_a_tap_reads_out_a_step(show, browser):
    page = show(named("ramp", trl(1, 21, length=lambda step: 300 + step)), has_touch=True)
    touch_at(browser, chart(page, "Reward"), 0.5)
    expect(chart(page, "Completion length").locator(".entry b")).to_have_text("311")


@pytest.mark.firefox_too
def test_dragging_zooms_every_chart_until_it_is_undone(show):
    page = show(named("run", trl(1, 101)))
    point_at(chart(page, "Reward"), 0.19)
    page.mouse.down()
    point_at(chart(page, "Reward"), 0.39)
    page.mouse.up()
    expect_ticks(chart(page, "Entropy"), 0, ["20", "25", "30", "35", "40"])
    page.get_by_role("button", name="Steps 20").click()
    expect_ticks(chart(page, "Entropy"), 0, ["20", "40", "60", "80", "100"])


def test_a_line_can_be_shown_alone_and_smoothed_while_the_read_out_stays_exact(show):
    page = show(named("run", trl(1, 200, accuracy=lambda step: 0.5 + step % 2 / 4)))
    components = chart(page, "Reward components")
    components.get_by_role("button", name="accuracy").click()
    eventually(lambda: len(strokes(components)) == 1)
    [logged], [smooth] = strokes(components, faint=True), strokes(components)
    page.get_by_role("button", name="Smooth").click()
    eventually(lambda: not strokes(components, faint=True))
    assert strokes(components)[0]["heights"] == logged["heights"] != smooth["heights"]
    expect(components.locator(".entry b").first).to_have_text("0.5")


@pytest.mark.firefox_too
def test_a_finger_and_the_keyboard_zoom_too(show, browser):
    page = show(named("run", trl(1, 101, length=lambda step: 300 + step)), has_touch=True)
    plot, zoom = chart(page, "Reward").locator(".plot"), page.get_by_role("button", name=re.compile("^Steps"))
    touch_at(browser, chart(page, "Reward"), 0.2, 0.4, 0.6)
    expect(zoom).to_contain_text(f"21{DASH}61")
    for key, length in ("Home", "321"), ("ArrowRight", "322"), ("End", "361"), ("ArrowLeft", "360"):
        plot.press(key)
        expect(read_out(page, "Completion length")).to_have_text(length)
    for key, steps in ("+", f"50{DASH}70"), ("Shift+ArrowRight", f"60{DASH}80"):
        plot.press(key)
        expect(zoom).to_contain_text(steps)
    page.reload()
    expect(zoom).to_contain_text(f"60{DASH}80")
    plot.press("0")
    expect(zoom).to_have_count(0)


@pytest.fixture(scope="module")
def long_run():
    def reward(step):
        return 100.0 if 7000 <= step < 7010 else 100.25 + step * 7919 % 201 / 1000

    return named("long", verl_steps(1, 10_000, critic__score__mean=reward)), reward


def test_a_long_run_is_drawn_one_way_and_keeps_a_short_collapse(show, long_run):
    reward = chart(show(long_run[0]), "Reward")
    [lows, _], [line] = strokes(reward, faint=True), strokes(reward)
    assert min(zip(lows["heights"], lows["steps"], strict=True)) == (1, pytest.approx(7005, abs=40))
    assert [is_painted(reward, step, 1.0005, lows["colour"]) for step in (5000, 7005)] == [False, True]
    heights = [y for x, y in zip(line["steps"], line["heights"], strict=True) if not 6500 < x < 7500]
    assert max(heights) - min(heights) < 0.0002  # though the values themselves span 0.002


@pytest.mark.firefox_too
def test_a_smoothed_line_follows_its_trend_to_both_ends(show):
    def length(step):
        return 1000 + step + (400 if step == 3001 else (-1) ** step * 100)

    [line] = strokes(chart(show(named("long", verl_steps(1, 3001, response_length__mean=length))), "Completion length"))
    assert [1000 * height for height in line["heights"]] == pytest.approx([1000 + x for x in line["steps"]], abs=35)
    assert line["heights"] == sorted(line["heights"])


@pytest.mark.firefox_too
def test_zooming_reaches_single_steps_with_the_logs_own_values(show, long_run):
    run, reward = long_run
    page = show(run, at="#run=long&zoom=1-11")
    assert len(strokes(chart(page, "Reward"))[0]["dots"]) >= 11
    for step in 1, 2, 7:
        point_at(chart(page, "Reward"), (step - 1) / 10)
        expect(read_out(page, "Reward")).to_have_text(f"{reward(step):g}")


def test_a_report_past_its_size_keeps_the_extremes_and_says_so(show, long_run, monkeypatch):
    monkeypatch.setattr(web_page, "EXACT_SIGNAL_VALUES", 3000)
    page = show(long_run[0])
    expect(page.locator(".signals")).to_contain_text("only the highs, lows and gaps are drawn")
    assert ticks(chart(page, "Reward"), 1)[0] == "100"


@pytest.mark.firefox_too
def test_attempts_are_marked_and_read_apart_with_their_samples_and_scores(show):
    def attempt(first, last, length, score):
        said = f"[response] of length {length}\n" + f"step:{last} - val-core/math/reward/mean@1:{score}\n"
        return verl_steps(first, last, response_length__mean=length) + said

    page = show(named("resumed", attempt(1, 70, 300.0, 0.3) + attempt(51, 70, 320.0, 0.4) + verl_steps(71, 101)))
    length = chart(page, "Completion length")
    expect(length.locator(".restart text")).to_have_text("attempt 2")
    assert percent_of(length.locator(".restart line"), "x1") == 50
    [kept, discarded, resumed] = strokes(length)
    assert (discarded["steps"], kept["colour"]) == (list(range(51, 71)), resumed["colour"])
    assert discarded["colour"] != kept["colour"]
    point_at(length, 0.69)
    expect(length.locator(".entry")).to_have_text("mean320attempt 2 · 300 in attempt 1")
    expect(chart(page, "Validation score").locator(".entry")).to_have_text("score0.4attempt 2 · 0.3 in attempt 1")
    expect(page.locator(".samples li")).to_have_text(
        ["step 71attempt 2of length 320.0", "step 71attempt 1of length 300.0"]
    )
    page.get_by_label("Attempt", exact=True).select_option("1")
    expect(read_out(page, "Validation score")).to_have_text("0.3")
    expect(page.locator(".samples .completion")).to_have_text("of length 300.0")


@pytest.mark.firefox_too
def test_nan_missing_and_absent_are_told_apart_and_never_borrow_a_neighbour(show):
    odd = {31: math.nan, 51: None, 71: ABSENT, 101: math.inf}
    page = show(named("gaps", trl(1, 101, kl=lambda step: odd.get(step, 0.05))))
    kl = chart(page, "KL")
    expect(read_out(page, "KL")).to_have_text("Infinity")
    assert [x for x, _ in drawn_points(kl.locator("path.not-finite"))] == [30, 100]
    assert [x for x, _ in drawn_points(kl.locator("path.missing"))] == [50]
    blue = strokes(kl)[0]["colour"]
    assert [is_painted(kl, step, 5, blue) for step in (20, 31, 51, 71)] == [True, False, False, True]
    for step, text in (30, "0.05"), (31, "NaN"), (51, "missing"), (71, DASH):
        point_at(chart(page, "Reward"), (step - 1) / 100)
        expect(read_out(page, "KL")).to_have_text(text)


def test_the_last_value_of_a_series_that_stopped_is_dated(show):
    page = show(named("stopped", trl(1, 80) + trl(81, 101, kl=ABSENT)))
    expect(chart(page, "KL").locator(".note")).to_have_text("at step 80")


def test_any_logged_key_can_be_found_and_charted(show):
    page = show(named("run", trl(1, 30, **{"tools/search success": lambda step: step / 8})))
    page.get_by_text("Chart any of").click()
    page.get_by_label("Find a key").fill("SEARCH tool")
    page.keyboard.press("Enter")
    page.reload()
    expect(read_out(page, "tools/search success")).to_have_text("3.75")
    page.get_by_role("button", name="Remove tools").click()
    expect(chart(page, "tools/search success")).to_have_count(0)


def test_labels_neither_overlap_nor_leave_their_chart(show):
    rewinds = "".join(
        verl_steps(first, first + 300, critic__score__mean=lambda step: -12345.6 + step / 1e4)
        for first in (9001, 9290, 9295, 9300)
    )
    page = show(named("crowded", rewinds), viewport={"width": 320, "height": 700})
    reward = chart(page, "Reward")
    expect(reward.locator(".restart")).to_have_count(3)
    axis_width = reward.locator(".plot > svg").bounding_box()["x"] - reward.locator("canvas").bounding_box()["x"]
    widest = "({ plot }) => Math.max(...plot.axes[1]._values.map((text) => plot.ctx.measureText(text).width))"
    assert 30 < reward.locator("step-plot").evaluate(widest) < axis_width - 6
    assert reward.locator(".plot > svg").bounding_box() == pytest.approx(
        reward.locator(".u-over").bounding_box(), abs=1
    )
    frame, labels = reward.bounding_box(), [label.bounding_box() for label in reward.locator("text").all()]
    for place, one in enumerate(labels):
        assert frame["x"] < one["x"] < one["x"] + one["width"] < frame["x"] + frame["width"]
        for other in labels[:place]:
            assert any(
                one[edge] >= other[edge] + other[size] or other[edge] >= one[edge] + one[size]
                for edge, size in (("x", "width"), ("y", "height"))
            )


@pytest.mark.firefox_too
def test_a_spike_gets_a_log_axis_and_a_link_keeps_the_scale_that_was_chosen(show, visit):
    page = show(named("spike", trl(1, 60, kl=lambda step: 1e4 if step == 30 else 0.01)))
    expect_ticks(chart(page, "KL"), 1, ["0.01", "1", "100", "10k"])
    for title in "KL", "Completion length":
        chart(page, title).get_by_role("button", name="log").click()
    for one in page, visit(page.url):
        expect_ticks(chart(one, "KL"), 1, ["0", "2000", "4000", "6000", "8000", "10k"])
        expect_ticks(chart(one, "Completion length"), 1, ["100", "1000"])


@pytest.mark.parametrize(
    "text",
    [
        trl(1, 1),
        trl(
            1, 9, loss=lambda step: (-1) ** step * 1.7e308, kl=5e-324, grad_norm=lambda step: 10.0 ** (70 * step - 350)
        ),
        trl(1, 9, loss=lambda step: 1e15 + step / 8, kl=lambda step: 1e-40 * step, grad_norm=lambda step: -3e50),
    ],
    ids=["lone", "widest", "narrowest"],
)
def test_lone_flat_and_extreme_values_are_drawn_with_an_axis(show, text):
    page = show(named("edge", text))
    for figure in (chart(page, title) for title in ("Loss", "KL", "Gradient norm")):
        [line], labels = strokes(figure), ticks(figure, 1)
        assert is_painted(figure, line["steps"][0], line["heights"][0], line["colour"])
        assert len(set(labels)) == len(labels) > 1 and not re.search("NaN|Infinity", str(labels))


def test_lines_are_painted_again_when_the_colours_or_the_width_change(show):
    page = show(named("flat", trl(1, 20, length=300.0)))
    length = chart(page, "Completion length")
    assert is_painted(length, 10, 3, "#2f6bdb")
    page.emulate_media(color_scheme="dark")
    eventually(lambda: is_painted(length, 10, 3, "#6ea3ff"))
    page.set_viewport_size({"width": 320, "height": 700})
    eventually(lambda: length.locator("canvas").bounding_box()["width"] < 300)


@pytest.mark.firefox_too
def test_another_attempt_is_drawn_whatever_steps_were_in_view(show):
    page = show(named("resumed", verl_steps(1, 70) + verl_steps(51, 200)), at="#run=resumed&zoom=150-180")
    page.get_by_label("Attempt", exact=True).select_option("1")
    expect_ticks(chart(page, "Reward"), 0, ["10", "20", "30", "40", "50", "60", "70"])
    page.evaluate("location.hash = 'run=resumed&attempt=2&zoom=5-20'")
    expect_ticks(chart(page, "Reward"), 0, ["100", "150", "200"])


@pytest.mark.firefox_too
def test_the_finder_takes_the_exact_key_even_if_a_signal_has_its_name(show, start_daemon, visit, tmp_path):
    (log := tmp_path / "run.log").write_text(text := verl_steps(1, 20, **{"a/length/max": 9.0, "length": 7.0}))
    for page in show(named("run", text)), visit(start_daemon(log).url + "/#run=run"):
        page.get_by_text("Chart any of").click()
        page.get_by_label("Find a key").fill("length")
        page.keyboard.press("Enter")
        expect(read_out(page, "length")).to_have_text("7")
        expect(read_out(page, "Completion length")).to_have_text("300")


@pytest.mark.firefox_too
def test_the_mark_is_at_the_step_that_the_headline_names(show):
    run = named("run", trl(1, 40) + trl(41, 46, accuracy=0.0, format=0.0) + collapsed(47, 101))
    assert run.run.verdict.endswith("step 47.") and run.run.incidents[0].onset_step == 41
    assert percent_of(chart(show(run), "Reward").locator(".mark .onset"), "x1") == 46


@pytest.mark.firefox_too
def test_validations_that_give_no_signal_still_get_a_chart(show):
    scores = {"val-aux/aime/reward/mean@30": lambda step: step / 8, "val-aux/aime/reward/best@2/mean": 1.0}
    page = show(named("run", verl_steps(1, 5, **scores)), named("less", verl_steps(1, 4, **scores)), at="#run=run")
    expect(chart(page, "Validation").locator(".entry")).to_have_text("val-aux/aime/reward/mean@300.625")
    page.evaluate("location.hash = 'view=compare&pick=run&pick=less'")
    expect(chart(page, "Validation: val-aux/aime/reward/mean@30").locator(".entry b")).to_have_text(["0.625", "0.5"])


@pytest.mark.firefox_too
def test_zeros_and_a_lone_component_that_repeats_the_total_are_left_out(show):
    gap = lambda step: math.nan if step == 9 else 0.0  # noqa: E731
    page = show(named("quiet", trl(1, 30, format=ABSENT, kl=0.0)), named("odd", trl(1, 30, format=0.0, kl=gap)))
    page.get_by_role("link", name="quiet").click()
    expect(page.locator(".zeros")).to_have_text("Zero throughout: Degeneration: truncated; KL.")
    assert not {"KL", "Degeneration", "Reward components"} & set(page.locator(".chart h3").all_inner_texts())
    page.get_by_role("link", name="odd").click()
    expect(chart(page, "KL").locator(".gap-key")).to_have_text("NaN or infinite")
    expect(chart(page, "Reward components").locator(".name")).to_have_text(["accuracy", "format"])
