// What lies over a plot: incidents and restarts, gaps, and the cursor. Each is placed in percent of the plot's area.

import { h } from "./dom.js";
import { state } from "./state.js";
import { extent, readingsAt } from "./traces.js";

const LABEL_PERCENT_PER_CHAR = 3; // on the narrowest chart

const at = (height, { low, high }) => (100 * (height - low)) / (high - low);
export const offset = (place) => `${place.toFixed(2)}%`;

function upright(kind, step, x) {
  const place = offset(at(step, x));
  return step >= x.low && step <= x.high && h(`line.${kind}`, { x1: place, x2: place, y2: "100%" });
}

function span(kind, from, to, x) {
  const [left, right] = [Math.max(at(from, x), 0), Math.min(at(to, x), 100)];
  return right > left && h(`rect.${kind}`, { x: offset(left), width: offset(right - left), height: "100%" });
}

/** A mark is `{kind, label, title, from, to}`. Where labels would overlap, the one listed first is shown. */
export function marksView(marks, x) {
  const taken = [];
  const markView = ({ kind, label, title, from, to }) => {
    const half = (label.length * LABEL_PERCENT_PER_CHAR) / 2;
    const centre = Math.min(Math.max(at(from, x), half - 3), 102 - half);
    const hasRoom = taken.every((other) => Math.abs(other.centre - centre) > other.half + half + 1);
    if (hasRoom) taken.push({ centre, half });
    return h(
      "g.mark",
      { key: title, class: kind },
      h("title", null, title),
      span("span", from, to, x),
      upright("onset", from, x),
      hasRoom && h("text", { x: offset(centre), y: -5 }, label),
    );
  };
  return h("g", null, marks.filter((mark) => mark.to >= x.low && mark.from <= x.high).map(markView));
}

/** Ticks along the top for NaN and infinity, and along the bottom for what was logged as missing. */
export function gapsView({ gaps, x }) {
  const ticks = (kind, stroke) => {
    const d = gaps.flatMap((gap) => (gap.kind === kind ? `M${at(gap.step, x).toFixed(2)} ${stroke}` : [])).join("");
    return d && h(`path.${kind}`, { d });
  };
  const box = { viewBox: "0 0 100 100", preserveAspectRatio: "none" };
  return h("svg.gaps", box, ticks("not-finite", "0v9"), ticks("missing", "100v-9"));
}

export function cursorView(lines, { x, y }) {
  const { hoverStep, dragFrom, dragTo } = state;
  if (hoverStep == null || hoverStep < x.low || hoverStep > x.high) return null;
  const dot = (line, { value }) =>
    typeof value === "number" &&
    h("circle", {
      class: line.colour,
      cx: offset(at(hoverStep, x)),
      cy: offset(100 - at(y.heightOf(value), y)),
      r: 3.5,
    });
  return h(
    "g.cursor",
    null,
    dragFrom != null && span("drag", ...extent([dragFrom, dragTo]), x),
    upright("hair", hoverStep, x),
    lines.map((line) => readingsAt(line.pieces, hoverStep).map((reading) => dot(line, reading))),
  );
}
