"""Charts must show what the log says, where it says it."""

import math

import pytest

from tests.exporters.web.reading import chart, expect, named, point_at, trimode
from tests.support.logs import ABSENT, collapsed, trl, verl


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
    [incident], recovered = run.incidents, max(alert.ended_record for alert in run.alerts)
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


def test_a_tap_reads_out_a_step(show):
    page = show(named("ramp", trl(1, 21, length=lambda step: 300 + step)), has_touch=True)
    chart(page, "Reward").locator(".plot > svg").tap()
    expect(chart(page, "Completion length").locator(".entry b")).to_have_text("311")


def test_dragging_zooms_every_chart_until_it_is_undone(show):
    page = show(named("run", trl(1, 101)))
    ticks = chart(page, "Entropy").locator("text.step")
    point_at(chart(page, "Reward"), 0.19)
    page.mouse.down()
    point_at(chart(page, "Reward"), 0.39)
    page.mouse.up()
    expect(ticks).to_have_text(["20", "25", "30", "35", "40"])
    page.get_by_role("button", name="Steps 20").click()
    expect(ticks).to_have_text(["20", "40", "60", "80", "100"])


def test_a_line_can_be_shown_alone_and_smoothed_while_the_read_out_stays_exact(show):
    page = show(named("run", trl(1, 60, accuracy=lambda step: 0.5 + step % 2 / 4)))
    components = chart(page, "Reward components")
    components.get_by_role("button", name="accuracy").click()
    expect(components.locator("path.line")).to_have_count(1)
    jagged = components.locator("path.line").get_attribute("d")
    page.get_by_role("button", name="Smooth").click()
    expect(components.locator("path.raw")).to_have_attribute("d", jagged)
    expect(components.locator("path.line")).not_to_have_attribute("d", jagged)
    expect(components.locator(".entry b").first).to_have_text("0.5")


def test_after_a_restart_the_latest_attempt_is_read_out_and_the_lost_steps_are_dashed(show):
    def attempt(first, last, length):
        return "".join(verl(step, response_length__mean=length) for step in range(first, last + 1))

    run = named("resumed", attempt(1, 70, 300.0) + attempt(51, 101, 320.0))
    assert run.attempts == 2
    length = chart(show(run), "Completion length")
    assert percent_of(length.locator(".restart"), "x1") == 50
    assert length.locator("path.discarded").get_attribute("d").startswith("M50.00 ")
    for share, value in (0.3, "300"), (0.6, "320"):
        point_at(length, share)
        expect(length.locator(".entry b")).to_have_text(value)


def test_missing_values_break_the_line_and_an_old_value_is_dated(show):
    text = trl(1, 101, kl=lambda step: math.nan if 30 < step < 60 or step > 80 else 0.05)
    kl = chart(show(named("gaps", text)), "KL")
    expect(kl.locator(".stopped")).to_have_text("last at step 80")
    assert kl.locator("path.line").get_attribute("d").count("M") == 2
    point_at(kl, 0.45)
    expect(kl.locator(".entry b")).to_have_text("\N{EN DASH}")


def test_a_spike_gets_a_log_axis_that_can_be_switched_off(show):
    kl = chart(show(named("spike", trl(1, 60, kl=lambda step: 1e4 if step == 30 else 0.01))), "KL")
    expect(kl.locator("text.value")).to_have_text(["0.01", "1", "100", "10k"])
    kl.get_by_role("button", name="log").click()
    expect(kl.locator("text.value")).to_have_text(["0", "5000", "10k"])


@pytest.mark.parametrize("text", [trl(1, 1), trl(1, 9, loss=lambda step: (-1) ** step * 1e99, kl=5e-324, entropy=0.0)])
def test_lone_flat_and_extreme_values_are_drawn(show, text):
    page = show(named("edge", text))
    expect(chart(page, "Loss").locator("path.dots")).to_have_count(1)
    drawn = page.locator(".charts").inner_html()
    assert "NaN" not in drawn and "Infinity" not in drawn
