// One run's charts, with its incidents and restarts marked on each.

import { address, amend, chosenAttempt } from "./address.js";
import { chartsFor, SIGNAL_WORDS, titleOf } from "./catalogue.js";
import { chartView, colourOf, frameOf, lineOf, thinningNote } from "./chart.js";
import { h } from "./dom.js";
import { chosenCharts, finderView } from "./finder.js";
import { section } from "./parts.js";
import { isAlwaysZero, tellingSignals } from "./redundancy.js";
import { whole } from "./wording.js";
import { zoomControls } from "./zoom.js";

export function signalsView(page) {
  if (!page.attempts.length) return null;
  const { run } = page;
  const attempt = chosenAttempt(page.attempts);
  const frame = frameOf(attempt ? [attempt] : page.attempts, marksOf(page, attempt));
  const standing = run.alerts.filter(
    (alert) => alert.ending !== "recovered" && page.details[alert.incident]?.is_standing,
  );
  const filled = (chart) => {
    const alerts = standing.filter((alert) => chart.rules?.includes(alert.rule));
    const line = ({ key, label }, place) =>
      lineOf(page, key, { label, colour: colourOf(place), attempt: attempt?.number, asLogged: chart.asLogged });
    return {
      ...chart,
      lines: chart.lines.map(line),
      alert: alerts.find((one) => one.severity === "critical") ?? alerts[0],
    };
  };
  const usual = chartsFor(tellingSignals(page), page.validation_keys).map(filled);
  const isZero = (line) => isAlwaysZero(line, [page]);
  const isOmitted = (chart, line) => isZero(line) && !(chart.alert && chart.lines.every(isZero));
  const zeros = usual.flatMap((chart) =>
    chart.lines.filter((line) => isOmitted(chart, line)).map((line) => titleOf(chart, line.label)),
  );
  const telling = usual
    .map((chart) => ({ ...chart, lines: chart.lines.filter((line) => !isOmitted(chart, line)) }))
    .filter((chart) => chart.lines.length)
    .sort((a, b) => Boolean(b.alert) - Boolean(a.alert));
  const charts = [...chosenCharts([page]).map(filled), ...telling];
  const notes = [
    !address.raw && "A line is smoothed to suit the zoom. The faint band behind it holds every value.",
    !attempt &&
      page.attempts.some((one) => one.discarded_from != null) &&
      "Grey curves are steps that a restart discarded.",
    thinningNote(charts),
    page.unit_note,
    run.step_estimated && "The log prints no step numbers, so these are estimated.",
  ];
  return section(
    "signals",
    "Signals",
    [attemptChooser(page), zoomControls(frame)],
    finderView([page]),
    h(
      "div.charts",
      null,
      charts.map((chart) => chartView(chart, frame)),
    ),
    h("p.footnote.zeros", null, zeros.length > 0 && `Zero throughout: ${[...new Set(zeros)].join("; ")}.`),
    h("p.footnote.not-logged", null, notLogged(page)),
    h("p.footnote", null, notes.filter(Boolean).join(" ")),
  );
}

function marksOf({ run, attempts, details }, chosen) {
  const incidents = run.incidents.flatMap(({ number, severity, headline, attempt }) => {
    const { from_step: from, to_step: to, is_standing: isStanding } = details[number];
    if (from == null || (chosen && attempt !== chosen.number)) return [];
    const kind = `${severity} ${isStanding ? "standing" : "past"}`;
    return { kind, label: `#${number}`, title: `Incident ${number}: ${headline}`, from, to: Math.max(from, to) };
  });
  const restarts = (chosen ? [] : attempts.slice(1)).map(({ number, first_step: step }) => {
    const title = `Attempt ${number} begins at step ${whole(step)}`;
    return { kind: "restart", label: `attempt ${number}`, title, from: step, to: step };
  });
  return [...incidents.reverse(), ...restarts.reverse()];
}

function attemptChooser({ attempts }) {
  const option = (value, text) => h("option", { value, selected: value === (address.attempt ?? "") }, text);
  const optionOf = ({ number, first_step, last_step }) =>
    option(String(number), `Attempt ${number}: steps ${whole(first_step)}–${whole(last_step)}`);
  return (
    attempts.length > 1 &&
    h(
      "select",
      { "aria-label": "Attempt", onchange: (event) => amend({ attempt: event.target.value, zoom: null }) },
      option("", "All attempts"),
      attempts.map(optionOf),
    )
  );
}

/** Without this, a quiet chart of degeneration would vouch for things that nobody measured. */
function notLogged({ run, signals, has_samples: hasSamples }) {
  const absent = run.not_logged.map((name) => SIGNAL_WORDS[name] ?? name);
  const generates = signals.includes("length");
  if (generates && !signals.includes("one_token")) absent.push("one-token answers");
  if (generates && !(signals.includes("repetition") || signals.includes("repeat_loop"))) absent.push("repetition");
  if (!hasSamples) absent.push("completions");
  return absent.length > 0 && `Not logged: ${absent.join(", ")}.`;
}
