// Signals that say nothing, and so get no line.

const OF_THE_RESULT = /^(reward($|[/{])|accuracy|validation($|\{))/; // a zero in one of these is a finding
const TOTALS = { "reward/": "reward", "reward{source=": "reward", "reward_std{component=": "reward_std" };
const FIGURES = ["count", "first", "last", "min", "max", "mean"];

const areZero = new WeakMap();

/** Whether this is the only part of its total, and has the same values. */
export function repeatsTheTotal({ run, signals }, key) {
  const isSame = (total) => {
    const [part, whole] = [run.signals[key], run.signals[total]];
    return part && whole && FIGURES.every((one) => Math.abs(part[one] - whole[one]) <= 1e-6 * Math.abs(whole[one]));
  };
  if (key === "accuracy") return isSame("reward");
  const prefix = Object.keys(TOTALS).find((one) => key.startsWith(one));
  return prefix && signals.filter((other) => other.startsWith(prefix)).length === 1 && isSame(TOTALS[prefix]);
}

/** The run's summary leaves out NaN and what is missing, so the line's own values have the last word once they are here. */
export function isAlwaysZero({ key, run, pieces }) {
  const summary = run.signals[key];
  if (OF_THE_RESULT.test(key) || summary?.min !== 0 || summary.max !== 0) return false;
  return pieces.every(({ values }) => {
    if (!areZero.has(values))
      areZero.set(
        values,
        values.every((value) => value === 0),
      );
    return areZero.get(values);
  });
}
