// The picture of one chart. Everything is placed in percent, so it fits any width without being measured.

import { h } from "./dom.js";
import { allowsLog, isSpiky, linearScale, logScale, shareScale } from "./scales.js";
import { extent, outline, smoothed, smoothingReach } from "./traces.js";

const DOTTED_UP_TO = 30; // with so few points, a bare line would suggest more data than there is
const LABEL_PERCENT_PER_CHAR = 3; // on the narrowest chart

export const offset = (place) => `${place.toFixed(2)}%`;

/** The value scale `y`, and the `curves` and `gaps` as drawn. This walks every value in view. */
export function drawLines(lines, x, { shares, spikes, wantsLog, isSmooth }) {
  const outlined = lines.map((line) => line.pieces.map((piece) => ({ ...piece, ...outline(piece, x.low, x.high) })));
  const columns = outlined.flat().flatMap((piece) => piece.stretches.flat());
  const inView = columns.filter((column) => column.isInView);
  const values = (inView.length ? inView : columns).flatMap((column) => [column.low, column.high]);
  const [least, most] = extent(values);
  const isShare = Boolean(shares) && least >= 0 && most <= 1;
  const canLog = !isShare && allowsLog(values);
  const isLog = canLog && (wantsLog ?? Boolean(spikes && isSpiky(values)));
  const y = (isShare ? shareScale : isLog ? logScale : linearScale)(values);
  const lineView = (line, place) =>
    h("g", { key: line.id, class: line.colour }, piecesView(outlined[place], x, y, isSmooth));
  const gaps = outlined.flat().flatMap((piece) => piece.gaps);
  // The first line matters most, so it is drawn last.
  const curves = h(
    "svg.curves",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
    lines.map(lineView).reverse(),
  );
  return { y, canLog, isLog, isShare, curves, gaps: gapsView(gaps, x), gapKinds: new Set(gaps.map((gap) => gap.kind)) };
}

function piecesView(pieces, x, y, isSmooth) {
  const count = pieces.reduce((sum, piece) => sum + (piece.isDiscarded ? 0 : piece.stretches.flat().length), 0);
  // A neighbour outside the view may lie far off the scale.
  const level = (value) => 100 - Math.min(Math.max(y.at(value), -1e4), 1e4);
  const spot = (column, height) => `${x.at(column.step).toFixed(2)} ${height.toFixed(2)}`;
  const edge = (columns, side) => columns.map((column) => spot(column, level(column[side])));
  const band = (columns) => `M${[...edge(columns, "high"), ...edge(columns, "low").reverse()].join("L")}z`;
  const line = (columns, reach) => {
    const levels = smoothed(
      columns.map((column) => level(column.mean)),
      reach,
    );
    // The closing h0 gives a lone point a round cap to be seen by.
    return `M${columns.map((column, place) => spot(column, levels[place])).join("L")}h0`;
  };
  return pieces.map(({ stretches, isDiscarded, attempt }) => {
    const columns = stretches.flat();
    const reach = isSmooth ? smoothingReach(columns, x.high - x.low) : 0;
    const hasBand = reach > 0 || columns.some((column) => column.high > column.low);
    const dotted = count <= DOTTED_UP_TO ? columns : stretches.filter((one) => one.length === 1).flat();
    return h(
      isDiscarded ? "g.discarded" : "g.kept",
      { key: attempt },
      hasBand && h("path.band", { d: stretches.map(band).join("") }),
      h("path.line", { d: stretches.map((stretch) => line(stretch, reach)).join("") }),
      dotted.length > 0 && h("path.dots", { d: dotted.map((column) => line([column], 0)).join("") }),
    );
  });
}

/** Ticks along the top for NaN and infinity, and along the bottom for what was logged as missing. */
function gapsView(gaps, x) {
  const ticks = (kind, stroke) => {
    const d = gaps.flatMap((gap) => (gap.kind === kind ? `M${x.at(gap.step).toFixed(2)} ${stroke}` : [])).join("");
    return d && h(`path.${kind}`, { d });
  };
  const box = { viewBox: "0 0 100 100", preserveAspectRatio: "none" };
  return h("svg.gaps", box, ticks("not-finite", "0v9"), ticks("missing", "100v-9"));
}

export function axesView(x, y) {
  const level = (tick) => offset(100 - y.at(tick));
  return h(
    "g.axes",
    null,
    y.ticks.map((tick) => [
      h("line", { x2: "100%", y1: level(tick), y2: level(tick) }),
      h("text.value", { x: -7, y: level(tick), dy: "0.33em" }, y.label(tick)),
    ]),
    x.ticks.map((tick) => h("text.step", { x: offset(x.at(tick)), y: "100%", dy: 16 }, x.label(tick))),
  );
}

export function rule(kind, step, x) {
  const at = offset(x.at(step));
  return step >= x.low && step <= x.high && h(`line.${kind}`, { x1: at, x2: at, y2: "100%" });
}

export function span(kind, from, to, x) {
  const [left, right] = [Math.max(x.at(from), 0), Math.min(x.at(to), 100)];
  return right > left && h(`rect.${kind}`, { x: offset(left), width: offset(right - left), height: "100%" });
}

/** A mark is `{kind, label, title, from, to}`. Where labels would overlap, the one listed first is shown. */
export function marksView(marks, x) {
  const taken = [];
  const markView = ({ kind, label, title, from, to }) => {
    const half = (label.length * LABEL_PERCENT_PER_CHAR) / 2;
    const centre = Math.min(Math.max(x.at(from), half - 3), 102 - half);
    const hasRoom = taken.every((other) => Math.abs(other.centre - centre) > other.half + half + 1);
    if (hasRoom) taken.push({ centre, half });
    return h(
      "g.mark",
      { key: title, class: kind },
      h("title", null, title),
      span("span", from, to, x),
      rule("onset", from, x),
      hasRoom && h("text", { x: offset(centre), y: -5 }, label),
    );
  };
  return h("g", null, marks.filter((mark) => mark.to >= x.low && mark.from <= x.high).map(markView));
}
