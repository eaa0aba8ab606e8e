// Axes. A scale has `ticks`, a `label` for each, and `at`, which places a value from 0 to 100.

import { extent } from "./traces.js";
import { percent } from "./wording.js";

function roundInterval(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * [1, 2, 5, 10].find((multiple) => multiple * power >= rough * 0.999);
}

function multiplesBetween(low, high, interval) {
  const first = Math.ceil(low / interval - 1e-9);
  const count = Math.floor(high / interval + 1e-9) - first + 1;
  return Array.from({ length: count }, (_, place) => Number(((first + place) * interval).toPrecision(12)));
}

function tickLabel(value) {
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-3)) return Number(value.toPrecision(10)).toExponential().replace("+", "");
  const [unit, suffix] = size >= 1e6 ? [1e6, "M"] : size >= 1e4 ? [1e3, "k"] : [1, ""];
  return `${Number((value / unit).toPrecision(10))}${suffix}`;
}

export function stepScale(first, last) {
  const [low, high] = first < last ? [first, last] : [Math.max(first - 1, 0), last + 1];
  const interval = Math.max(roundInterval((high - low) / (high < 1000 ? 6 : high < 1e4 ? 5 : 4)), 1);
  return {
    low,
    high,
    ticks: multiplesBetween(low, high, interval),
    label: interval < 5000 ? String : (step) => (step ? `${step / 1000}k` : "0"),
    at: (step) => (100 * (step - low)) / (high - low),
    stepAt: (share) => low + Math.min(Math.max(share, 0), 1) * (high - low),
  };
}

export function linearScale(values) {
  let [low, high] = values.length ? extent(values).map(drawable) : [0, 0];
  if (high - low <= Math.abs(high) * 1e-8) {
    const margin = Math.abs(high) / 2;
    [low, high] = margin > 1e-300 ? [low - margin, high + margin] : [0, 1];
  }
  if (low > 0 && low < high / 3) low = 0;
  const margin = (high - low) * 0.04;
  const [bottom, top] = [low === 0 ? 0 : low - margin, high + margin];
  return {
    ticks: multiplesBetween(bottom, top, roundInterval((top - bottom) / 5)),
    label: tickLabel,
    at: (value) => 100 * ((drawable(value) - bottom) / (top - bottom)),
  };
}

/** The range between the largest floats is itself too large for one. */
function drawable(value) {
  return Math.min(Math.max(value, -1e300), 1e300);
}

/** From zero, and never so tight that one stray answer looks like a collapse. */
export function shareScale(values) {
  const highest = extent(values)[1];
  const top = [0.1, 0.2, 0.5].find((limit) => highest <= limit) ?? 1;
  return { ticks: [0, top / 2, top], label: percent, at: (share) => (100 * share) / top };
}

/** Zeros, such as the KL of a first step, sit on the floor. */
export function logScale(values) {
  const [least, most] = extent(values.filter((value) => value > 0).map(drawable)).map(Math.log10);
  const low = Math.floor(least);
  const high = Math.max(Math.ceil(most), low + 1);
  return {
    ticks: multiplesBetween(low, high, Math.ceil((high - low) / 4)).map((power) => 10 ** power),
    label: tickLabel,
    at: (value) => (value > 0 ? (100 * (Math.log10(drawable(value)) - low)) / (high - low) : 0),
  };
}

export function allowsLog(values) {
  const [low, high] = extent(values);
  return low >= 0 && high > 0;
}

/** Whether a few spikes would flatten everything else on a linear axis. */
export function isSpiky(values) {
  const positive = values.filter((value) => value > 0).sort((a, b) => a - b);
  return positive.at(-1) > 50 * positive[positive.length >> 1];
}
