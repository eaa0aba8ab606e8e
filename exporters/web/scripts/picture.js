// What a chart shows of its lines, as heights on a scale. uPlot gets these and not the values, since its ticks fail
// beyond 1e32 and a diverging loss goes further.

import { extent, outline, smoothed, smoothingReach } from "./traces.js";
import { percent, tickLabel } from "./wording.js";

const DOTTED_UP_TO = 30; // with so few points, a bare line would suggest more data than there is
const SPIKE_FACTOR = 50;
const FARTHEST = 1e4; // a neighbour outside the view may lie far off the scale
const ROUND_INTERVALS = Array.from({ length: 14 }, (_, power) =>
  [1, 2, 5].map((size) => +`${size}e${power - 12}`),
).flat();
const DECADES = [1, 2, 3, 4, 5, 10, 20, 50, 100, 200];

/** The scales `x` and `y`, a stroke for each piece of a line, and the `gaps`. This walks every value in view. */
export function pictureOf(lines, x, { shares, spikes, wantsLog, isSmooth }) {
  const outlined = lines.map((line) => line.pieces.map((piece) => ({ ...piece, ...outline(piece, x.low, x.high) })));
  const columns = outlined.flat().flatMap((piece) => piece.stretches.flat());
  const inView = columns.filter((column) => column.isInView);
  const values = (inView.length ? inView : columns).flatMap((column) => [column.low, column.high]);
  const [least, most] = values.length ? extent(values) : [0, 0];
  const isShare = Boolean(shares) && least >= 0 && most <= 1;
  const canLog = !isShare && least >= 0 && most > 0;
  const isLog = canLog && (wantsLog ?? Boolean(spikes && isSpiky(values)));
  const y = isShare ? shareScale(most) : isLog ? logScale(values) : linearScale(least, most);
  const strokes = lines.flatMap((line, place) => strokesOf(outlined[place], line.colour, x, y, isSmooth));
  return { x, y, canLog, isLog, isShare, strokes, gaps: outlined.flat().flatMap((piece) => piece.gaps) };
}

function strokesOf(pieces, colour, x, y, isSmooth) {
  const count = pieces.reduce((sum, piece) => sum + (piece.isDiscarded ? 0 : piece.stretches.flat().length), 0);
  const heightOf = (value) => Math.min(Math.max(y.heightOf(value), -FARTHEST), FARTHEST);
  const drawn = pieces.filter((piece) => piece.stretches.length);
  return drawn.map(({ stretches, isDiscarded }) => {
    const columns = stretches.flat();
    const reach = isSmooth ? smoothingReach(columns, x.high - x.low) : 0;
    const isSpread = columns.some((column) => column.high > column.low);
    // uPlot breaks a line at a null.
    const joined = (pointsOf, atBreak = () => null) =>
      stretches.flatMap((stretch, place) => (place ? [atBreak(stretch), ...pointsOf(stretch)] : pointsOf(stretch)));
    const heights = (side) => (stretch) => stretch.map((column) => heightOf(column[side]));
    const steps = (stretch) => stretch.map((column) => column.step);
    const isDot = joined((stretch) => stretch.map(() => count <= DOTTED_UP_TO || stretch.length === 1));
    return {
      colour: isDiscarded ? "discarded" : colour,
      steps: joined(steps, ([first]) => first.step),
      means: joined((stretch) => smoothed(stretch, heights("mean")(stretch), reach)),
      highs: (reach > 0 || isSpread) && joined(heights("high")),
      lows: isSpread && joined(heights("low")),
      dots: isDot.includes(true) ? isDot.flatMap((is, place) => (is ? place : [])) : null,
    };
  });
}

function linearScale(least, most) {
  const unit = +`1e${Math.max(Math.floor(Math.log10(Math.max(-least, most) || 1)), -300)}`;
  const [from, to] = [least > 0 && least < most / 3 ? 0 : least / unit, most / unit];
  const [low, high] = Math.max(-from, to) < 1e-9 ? [0, 1] : uPlot.rangeNum(from, to, 0.04, true);
  const label = (height) => tickLabel(height * unit);
  return { low, high, intervals: ROUND_INTERVALS, label, heightOf: (value) => value / unit };
}

/** From zero, and never so tight that one stray answer looks like a collapse. */
function shareScale(most) {
  const high = [0.1, 0.2, 0.5].find((limit) => most <= limit) ?? 1;
  return { low: 0, high, intervals: [high / 2], label: percent, heightOf: (share) => share };
}

/** Zeros, such as the KL of a first step, sit on the floor. */
function logScale(values) {
  const [least, most] = extent(values.filter((value) => value > 0)).map(Math.log10);
  const low = Math.floor(least);
  const [label, heightOf] = [(power) => tickLabel(+`1e${power}`), (value) => (value > 0 ? Math.log10(value) : low)];
  return { low, high: Math.max(Math.ceil(most), low + 1), intervals: DECADES, label, heightOf };
}

/** Whether a few spikes would flatten everything else on a linear axis. */
function isSpiky(values) {
  const positive = values.filter((value) => value > 0).sort((a, b) => a - b);
  return positive.at(-1) > SPIKE_FACTOR * positive[positive.length >> 1];
}
