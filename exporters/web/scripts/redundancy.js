// Signals that say nothing, and so get no line.

const areZero = new WeakMap();

export const tellingSignals = (page) => page.signals.filter((key) => !page.repeats.includes(key));

/** A run's `zeros` leave out NaN and what is missing, so the line's own values have the last word once they are here. */
export function isAlwaysZero({ key, pieces }, pages) {
  const logging = pages.filter((page) => page.signals.includes(key));
  if (!logging.length || !logging.every((page) => page.zeros.includes(key))) return false;
  return pieces.every(({ values }) => {
    if (!areZero.has(values)) areZero.set(values, !values.some((value) => value !== 0));
    return areZero.get(values);
  });
}
