// One chart. Its legend is the read-out: the latest values, or those at the step under the cursor of any chart.

import { address, zoomed } from "./address.js";
import { h } from "./dom.js";
import { faultText } from "./live.js";
import { levelIcon, toggle } from "./parts.js";
import { axesView, drawLines, marksView, offset, rule, span } from "./plot.js";
import { stepScale } from "./scales.js";
import { useSeries } from "./series.js";
import { state, update } from "./state.js";
import { extent, lastReading, piecesOf, readingsAt } from "./traces.js";
import { dotted, figure, NO_VALUE, percent, whole } from "./wording.js";
import { plotHandlers } from "./zoom.js";

const LINE_COLOURS = 12;
const SHORT_LABEL_CHARS = 10;
const GAP_WORDS = { "not-finite": "NaN or infinite", missing: "missing" };

const drawings = new WeakMap();

export const colourOf = (place) => `colour-${place % LINE_COLOURS}`;

/** What the charts of a view share: the steps from `first` to `last`, the scale `x` of those in view, and the marks. */
export function frameOf(attempts, marks) {
  const steps = attempts.flatMap((attempt) => [attempt.first_step, attempt.last_step]);
  const [first, last] = steps.length ? extent(steps) : [0, 1];
  const x = stepScale(...(zoomed() ?? [first, last]));
  return { first, last, x, marks: marksView(marks, x) };
}

/** A line of a chart: one key of the run whose document is `page`, over all its attempts or a chosen one. */
export function lineOf(page, key, { label, colour, attempt = null }) {
  const series = useSeries(page, key);
  const pieces = piecesOf(series.value?.curves ?? [], page.attempts, attempt);
  return { id: `${page.run.name}: ${key}`, label, colour, series, pieces, run: page.run };
}

/** `chart` has an `id`, a `title` and `lines`, and may have `unit`, `shares`, `spikes`, an `alert` and `onremove`. */
export function chartView(chart, frame) {
  const isolated = chart.lines.find((line) => line.id === state.isolated[chart.id]);
  const shown = isolated ? [isolated] : chart.lines;
  const drawn = remembered(chart, shown, frame.x);
  const { y, isLog } = drawn;
  const switchScale = () => update({ logScale: { ...state.logScale, [chart.id]: !isLog } });
  const word = (value) =>
    typeof value === "number" ? (drawn.isShare ? percent : figure)(value) : (value ?? "missing");
  const widestLabel = y.ticks.map(y.label).reduce((a, b) => (b.length > a.length ? b : a), "");
  const pieces = shown.flatMap((line) => line.pieces);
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
      drawn.canLog && toggle(isLog, switchScale, "log"),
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
      h("span.ruler", { "aria-hidden": "true" }, widestLabel),
      h(
        "svg",
        { "aria-hidden": "true", class: zoomed() && "zoomed" },
        drawn.axes,
        frame.marks,
        drawn.curves,
        drawn.gaps,
        cursorView(shown, frame.x, y),
      ),
      !pieces.length && h("span.empty-plot", null, whyEmpty(shown)),
    ),
    h(
      "div.legend",
      { class: chart.lines.some(({ label }) => label.length > SHORT_LABEL_CHARS) && "tall" },
      chart.lines.map((line) => legendEntry(chart, line, isolated, word)),
    ),
    h(
      "p.gap-key",
      null,
      [...drawn.gapKinds].map((kind) => h("span", { class: kind }, GAP_WORDS[kind])),
    ),
  );
}

/** Every move of the pointer redraws the page, and must not walk a long run again. */
function remembered(chart, lines, x) {
  const options = { ...chart, wantsLog: state.logScale[chart.id], isSmooth: !address.raw };
  const cuts = String(lines.flatMap((line) => line.pieces.map((piece) => [piece.attempt, piece.end])));
  const inputs = [x.low, x.high, options.wantsLog, options.isSmooth, cuts, ...lines.map((line) => line.series.value)];
  const owner = chart.lines[0].series;
  const last = drawings.get(owner)?.[chart.id];
  if (last?.inputs.length === inputs.length && last.inputs.every((input, place) => input === inputs[place]))
    return last;
  const drawn = drawLines(lines, x, options);
  const fresh = { ...drawn, axes: axesView(x, drawn.y), inputs };
  drawings.set(owner, { ...drawings.get(owner), [chart.id]: fresh });
  return fresh;
}

function whyEmpty(lines) {
  const error = lines.find((line) => line.series.error)?.series.error;
  if (error) return faultText(error);
  return lines.some((line) => !line.series.value) ? "Loading…" : "No values";
}

function cursorView(lines, x, y) {
  const { hoverStep, dragFrom, dragTo } = state;
  if (hoverStep == null || hoverStep < x.low || hoverStep > x.high) return null;
  const dot = (line, { value }) =>
    typeof value === "number" &&
    h("circle", { class: line.colour, cx: offset(x.at(hoverStep)), cy: offset(100 - y.at(value)), r: 3.5 });
  return h(
    "g.cursor",
    null,
    dragFrom != null && span("drag", ...extent([dragFrom, dragTo]), x),
    rule("hair", hoverStep, x),
    lines.map((line) => readingsAt(line.pieces, hoverStep).map((reading) => dot(line, reading))),
  );
}

function legendEntry(chart, line, isolated, word) {
  const isHovered = state.hoverStep != null;
  const [reading, ...earlier] = isHovered ? readingsAt(line.pieces, state.hoverStep) : [lastReading(line.pieces)];
  const isOfAnotherAttempt =
    reading && (reading.isDiscarded || earlier.length || (!isHovered && reading.attempt !== line.run.attempts));
  const note = dotted(
    // The last value of a series that has stopped must not pass for the current one.
    !isHovered && reading && reading.step < latestStep(line) && `at step ${whole(reading.step)}`,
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
      class: `${line.colour} ${isolated && !isAlone ? "muted" : ""}`,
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
