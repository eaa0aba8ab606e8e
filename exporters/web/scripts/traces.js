// From a key's curves to something that can be drawn and read. Attempts are never joined or averaged together.

const COLUMNS = 300; // about a chart's width in pixels
const SMOOTHING_SHARE = 1 / 70; // of the view, on each side
const PAUSE_FACTOR = 5; // a pause this many times longer than its neighbours is missing data, not a logging interval

/** The first place whose step is at least this. */
function placeOf(steps, step) {
  let [low, high] = [0, steps.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (steps[middle] < step) low = middle + 1;
    else high = middle;
  }
  return low;
}

/**
 * A piece is the places `start` to `end` of one attempt's curve. What a later attempt did again is a piece of its own,
 * unless that attempt is the one `chosen`, and so shown alone.
 */
export function piecesOf(curves, attempts, chosen) {
  const pieces = curves.flatMap((curve) => {
    const attempt = attempts.find(({ number }) => number === curve.attempt);
    if (!attempt || (chosen != null && curve.attempt !== chosen)) return [];
    // A live series may be a few steps ahead of what the rest of the page knows.
    const end = placeOf(curve.steps, attempt.last_step + 1);
    const cut = chosen == null && attempt.discarded_from != null ? placeOf(curve.steps, attempt.discarded_from) : end;
    return [
      { ...curve, start: 0, end: cut, isDiscarded: false },
      { ...curve, start: cut, end, isDiscarded: true },
    ];
  });
  return pieces.filter((piece) => piece.end > piece.start);
}

/**
 * What a piece has between two steps, in columns of equal width: each with the `low`, `high` and `mean` of its numbers.
 * `stretches` are the columns that a line may join. `gaps` are the steps that hold NaN, an infinity or nothing.
 * A piece whose values are means has their `lows` and `highs` too.
 */
export function outline({ steps, values, lows = values, highs = values, start, end }, low, high) {
  const [stretches, gaps, width] = [[], [], (high - low) / COLUMNS];
  // With one neighbour on each side, so that a zoomed line runs to the edges.
  const [first, stop] = [Math.max(placeOf(steps, low) - 1, start), Math.min(placeOf(steps, high + 1) + 1, end)];
  let [column, isBroken] = [null, true];
  for (let place = first; place < stop; place++) {
    const [step, value] = [steps[place], values[place]];
    const index = step === high ? COLUMNS - 1 : Math.floor((step - low) / width); // a lone last value would be a hook
    const isInView = step >= low && step <= high;
    if (typeof value !== "number") {
      const kind = value === null ? "missing" : "not-finite";
      const isMarked = gaps.slice(-2).some((gap) => gap.index === index && gap.kind === kind);
      if (isInView && !isMarked) gaps.push({ index, step, kind });
      isBroken = true;
      continue;
    }
    if (column?.index !== index || column.isInView !== isInView) {
      if (isBroken || (index > column.index + 1 && followsPause(steps, place))) stretches.push([]);
      column = { index, isInView, step: 0, mean: 0, count: 0, low: value, high: value };
      stretches.at(-1).push(column);
    }
    isBroken = false;
    column.count++;
    column.step += (step - column.step) / column.count;
    column.mean += value / column.count - column.mean / column.count;
    column.low = Math.min(column.low, lows[place]);
    column.high = Math.max(column.high, highs[place]);
  }
  return { stretches, gaps };
}

function followsPause(steps, place) {
  const before = (at) => steps[at] - steps[at - 1] || 0;
  const usual = Math.max(before(place - 2), before(place - 1), before(place + 1));
  return usual > 0 && before(place) > PAUSE_FACTOR * usual;
}

/** How many columns on each side a smoothed line takes in. It falls to none as single steps come into view. */
export function smoothingReach(columns, stepsInView) {
  const spacing = (columns.at(-1)?.step - columns[0]?.step) / (columns.length - 1);
  return spacing > 0 ? Math.floor((stepsInView * SMOOTHING_SHARE) / spacing) : 0;
}

/**
 * Fits a straight line to the heights around each column. A trailing mean would show every change late, and a centred
 * one bends a trend at its ends. A column counts for as many values as it holds, since the last may hold only one.
 */
export function smoothed(columns, heights, reach) {
  if (!reach) return heights;
  return columns.map(({ step }, place) => {
    let [count, sumX, sumY, sumXX, sumXY, lowest, highest] = [0, 0, 0, 0, 0, Infinity, -Infinity];
    for (let other = Math.max(place - reach, 0); other <= Math.min(place + reach, columns.length - 1); other++) {
      const [weight, x, y] = [columns[other].count, columns[other].step - step, heights[other]];
      count += weight;
      sumX += weight * x;
      sumY += weight * y;
      sumXX += weight * x * x;
      sumXY += weight * x * y;
      lowest = Math.min(lowest, y);
      highest = Math.max(highest, y);
    }
    const slope = (count * sumXY - sumX * sumY) / (count * sumXX - sumX * sumX) || 0;
    return Math.min(Math.max((sumY - slope * sumX) / count, lowest), highest);
  });
}

/** All that was logged at exactly this step, latest attempt first. Micro-batches give several values. */
export function readingsAt(pieces, step) {
  const readings = pieces.map(({ attempt, steps, values, lows, highs, start, end, isDiscarded }) => {
    const logged = values.slice(Math.max(placeOf(steps, step), start), Math.min(placeOf(steps, step + 1), end));
    const range = lows && [lows, highs].map((edge) => edge[placeOf(steps, step)]);
    return { attempt, step, isDiscarded, value: logged.at(-1), count: logged.length, range };
  });
  return readings.filter((reading) => reading.count).reverse();
}

export function lastReading(pieces) {
  const piece = pieces.findLast((one) => !one.isDiscarded) ?? pieces.at(-1);
  return piece && readingsAt([piece], piece.steps[piece.end - 1])[0];
}

/** The logged steps on both sides of a place on the axis, nearest first. */
export function stepsAround(pieces, position) {
  const around = pieces.flatMap(({ steps, start, end }) => {
    const place = Math.min(Math.max(placeOf(steps, position), start), end - 1);
    return [steps[Math.max(place - 1, start)], steps[place]];
  });
  return around.sort((a, b) => Math.abs(a - position) - Math.abs(b - position));
}

export function extent(values) {
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}
