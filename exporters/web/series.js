// From the API's (step, value) pairs to something that can be drawn.

const GAP_FACTOR = 5; // a pause this many times longer than its neighbours is missing data, not a logging interval

/**
 * A restart rewinds the steps. `points` is the history that the latest attempt builds on, in step order;
 * `discarded` holds the stretches that were trained and then thrown away; `restarts` are the steps resumed at.
 */
function traceOf(pairs) {
  const trace = { points: [], discarded: [], restarts: [] };
  for (const [step, value] of meanPerStep(pairs)) {
    if (step < trace.points.at(-1)?.[0]) {
      trace.discarded.push(trace.points.splice(trace.points.findIndex(([earlier]) => earlier >= step)));
      trace.restarts.push(step);
    }
    trace.points.push([step, value]);
  }
  return trace;
}

/** Micro-batches log several values at one step. */
function meanPerStep(pairs) {
  const sums = [];
  for (const [step, value] of pairs) {
    if (sums.at(-1)?.step !== step) sums.push({ step, total: 0, count: 0 });
    sums.at(-1).total += value;
    sums.at(-1).count += 1;
  }
  return sums.map(({ step, total, count }) => [step, total / count]);
}

/** A line must not bridge steps at which the value was NaN or missing. */
function unbrokenStretches(points) {
  const gapBefore = (place) => (points[place] && points[place - 1] ? points[place][0] - points[place - 1][0] : 0);
  const stretches = [];
  points.forEach((point, place) => {
    const usual = Math.max(gapBefore(place - 2), gapBefore(place - 1), gapBefore(place + 1));
    if (place === 0 || (usual && gapBefore(place) > GAP_FACTOR * usual)) stretches.push([]);
    stretches.at(-1).push(point);
  });
  return stretches;
}

/** A centred mean: a trailing one would show every change later than it happened. */
function smoothed(points) {
  const reach = Math.min(Math.floor(points.length / 16), 6);
  return points.map(([step], place) => {
    const around = points.slice(Math.max(place - reach, 0), place + reach + 1);
    return [step, around.reduce((total, [, value]) => total + value, 0) / around.length];
  });
}

/** The point that speaks for a step, or null if the series has nothing near it. */
function pointAt(stretches, step) {
  let nearest = null;
  for (const points of stretches) {
    const [first, last] = [points[0][0], points.at(-1)[0]];
    const reach = points.length > 1 ? (last - first) / (points.length - 1) : 1;
    if (step < first - reach || step > last + reach) continue;
    for (const point of points) {
      if (!nearest || Math.abs(point[0] - step) < Math.abs(nearest[0] - step)) nearest = point;
    }
  }
  return nearest;
}

function extent(values) {
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}
