// One chart. Its legend is the read-out: the latest values, or those at the step under the cursor of any chart.

import "./plot.js";
import { address, amend, zoomed } from "./address.js";
import { h } from "./dom.js";
import { faultText } from "./live.js";
import { cursorView, gapsView, marksView } from "./marks.js";
import { levelIcon, toggle } from "./parts.js";
import { pictureOf } from "./picture.js";
import { useSeries } from "./series.js";
import { state, update } from "./state.js";
import { extent, lastReading, piecesOf, readingsAt } from "./traces.js";
import { dotted, figure, NO_VALUE, percent, tickLabel, whole } from "./wording.js";
import { plotHandlers } from "./zoom.js";

const LINE_COLOURS = 12;
const SHORT_LABEL_CHARS = 10;
const STEPS_LABELLED_IN_FULL = 20000; // a wider view says 30k
const GAP_WORDS = { "not-finite": "NaN or infinite", missing: "missing" };

const drawings = new WeakMap();

export const colourOf = (place) => `colour-${place % LINE_COLOURS}`;

/** What the charts of a view share: the steps from `first` to `last`, the scale `x` of those in view, and the marks. */
export function frameOf(attempts, marks) {
  const steps = attempts.flatMap((attempt) => [attempt.first_step, attempt.last_step]);
  const [first, last] = steps.length ? extent(steps) : [0, 1];
  const asked = zoomed();
  const zoom = asked && asked[0] < last && asked[1] > first ? asked : null; // it may be of another attempt's steps
  const [low, high] = zoom ?? (first < last ? [first, last] : [Math.max(first - 1, 0), last + 1]);
  const x = { low, high, label: high - low < STEPS_LABELLED_IN_FULL ? String : tickLabel };
  return { first, last, zoom, x, marks: marksView(marks, x) };
}

/**
 * A line of a chart: one series of the run whose document is `page`, over all its attempts or a chosen one. With
 * `asLogged`, it is the log's own key even where a signal has the same name.
 */
export function lineOf(page, key, { label, colour, attempt = null, asLogged = false }) {
  const series = useSeries(page, key, asLogged && page.keys.includes(key) && page.signals.includes(key));
  const pieces = piecesOf(series.value?.curves ?? [], page.attempts, attempt);
  return { id: `${page.run.name}: ${key}`, key, label, colour, series, pieces, run: page.run };
}

/** `chart` has an `id`, a `title` and `lines`, and may have `unit`, `shares`, `spikes`, an `alert` and `onremove`. */
export function chartView(chart, frame) {
  const isolated = chart.lines.find((line) => line.id === state.isolated[chart.id]);
  const shown = isolated ? [isolated] : chart.lines;
  const { picture, gaps } = remembered(chart, shown, frame.x);
  const switchScale = () => {
    const [on, off] = picture.isLog ? ["linear", "log"] : ["log", "linear"];
    amend({ [on]: [...address[on], chart.id], [off]: address[off].filter((id) => id !== chart.id) });
  };
  const word = (value) =>
    typeof value === "number" ? (picture.isShare ? percent : figure)(value) : (value ?? "missing");
  const pieces = shown.flatMap((line) => line.pieces);
  const endsApart = new Set(chart.lines.flatMap((line) => lastReading(line.pieces)?.step ?? [])).size > 1;
  return h(
    "figure.chart",
    { key: chart.id },
    h(
      "figcaption",
      null,
      h("h3", null, chart.title),
      chart.alert && h("span", { title: chart.alert.message }, levelIcon(chart.alert.severity)),
      chart.unit && h("span.unit", null, chart.unit),
      h("span.at-step", null, state.hoverStep != null && `step ${whole(state.hoverStep)}`),
      picture.canLog && toggle(picture.isLog, switchScale, "log"),
      chart.onremove &&
        h("button.toggle", { type: "button", "aria-label": `Remove ${chart.title}`, onclick: chart.onremove }, "×"),
    ),
    h(
      "div.plot",
      {
        tabindex: 0,
        role: "group",
        "aria-label": `${chart.title} by step. Arrow keys read it, and plus and minus zoom.`,
        ...plotHandlers(frame, pieces),
      },
      h("step-plot", { picture }),
      h("svg", { "aria-hidden": "true" }, frame.marks, gaps, cursorView(shown, picture)),
      !pieces.length && h("span.empty-plot", null, whyEmpty(shown)),
    ),
    h(
      "div.legend",
      { class: chart.lines.some(({ label }) => label.length > SHORT_LABEL_CHARS) && "tall" },
      chart.lines.map((line) => legendEntry(chart, line, { isolated, word, endsApart })),
    ),
    h(
      "p.gap-key",
      null,
      [...new Set(picture.gaps.map((gap) => gap.kind))].map((kind) => h("span", { class: kind }, GAP_WORDS[kind])),
    ),
  );
}

/** Every move of the pointer redraws the page, and must not walk a long run again. */
function remembered(chart, lines, x) {
  const wantsLog = address.log.includes(chart.id) || (address.linear.includes(chart.id) ? false : undefined);
  const options = { ...chart, wantsLog, isSmooth: !address.raw };
  const cuts = String(
    lines.map((line) => [line.id, line.colour, line.pieces.map((piece) => [piece.attempt, piece.end])]),
  );
  const inputs = [x.low, x.high, wantsLog, options.isSmooth, cuts, ...lines.map((line) => line.series.value)];
  const owner = chart.lines[0].series;
  const last = drawings.get(owner)?.[chart.id];
  if (last?.inputs.length === inputs.length && last.inputs.every((input, place) => input === inputs[place]))
    return last;
  const picture = pictureOf(lines, x, options);
  const fresh = { picture, gaps: gapsView(picture), inputs };
  drawings.set(owner, { ...drawings.get(owner), [chart.id]: fresh });
  return fresh;
}

function whyEmpty(lines) {
  const error = lines.find((line) => line.series.error)?.series.error;
  if (error) return faultText(error);
  return lines.some((line) => !line.series.value) ? "Loading…" : "No values";
}

function legendEntry(chart, line, { isolated, word, endsApart }) {
  const isHovered = state.hoverStep != null;
  const [reading, ...earlier] = isHovered ? readingsAt(line.pieces, state.hoverStep) : [lastReading(line.pieces)];
  const isOfAnotherAttempt =
    reading && (reading.isDiscarded || earlier.length || (!isHovered && reading.attempt !== line.run.attempts));
  const note = dotted(
    // A last value must pass neither for the current one, nor for one of the same step as its neighbours.
    !isHovered && reading && (endsApart || reading.step < latestStep(line)) && `at step ${whole(reading.step)}`,
    reading?.range?.[0] < reading?.range?.[1] && reading.range.map(word).join(" to "),
    reading?.count > 1 && `last of ${reading.count}`,
    isOfAnotherAttempt && `attempt ${reading.attempt}`,
    ...earlier.map(({ attempt, value }) => `${word(value)} in attempt ${attempt}`),
  );
  const [isAlone, hasOthers] = [line === isolated, chart.lines.length > 1];
  const isolate = () => update({ isolated: { ...state.isolated, [chart.id]: isAlone ? null : line.id } });
  return h(
    hasOthers ? "button.entry" : "span.entry",
    {
      key: line.id,
      class: `${line.colour} ${isolated && !isAlone ? "dimmed" : ""}`,
      title: hasOthers ? `${line.id}. Click to show it alone.` : line.id,
      ...(hasOthers && { type: "button", "aria-pressed": String(isAlone), onclick: isolate }),
    },
    h("span.name", null, line.label),
    h("b", { class: typeof reading?.value === "string" && "not-finite" }, reading ? word(reading.value) : NO_VALUE),
    note && h("span.note", null, note),
  );
}

/** Of the run, when this series was last asked for. */
function latestStep({ series, run }) {
  return series.error ? run.step : (series.value.step ?? run.step);
}

export function thinningNote(charts) {
  const isThinned = charts.some((chart) => chart.lines.some((line) => line.series.value?.isThinned));
  return isThinned && "There are too many steps to hold them all, so only the highs, lows and gaps are drawn.";
}
