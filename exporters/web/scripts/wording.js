// Numbers and times as a person would write them. Whatever the terminal also says is worded in Python, not here.

export const NO_VALUE = "–";
const READ_OUT_DIGITS = 7; // all that a 32-bit float holds
const wholeNumbers = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });

export function whole(value) {
  return wholeNumbers.format(value);
}

export function figure(value, digits = READ_OUT_DIGITS) {
  if (Number.isSafeInteger(value) && Math.abs(value) < 1e9) return String(value);
  const [rounded, size] = [Number(value.toPrecision(digits)), Math.abs(value)];
  return size >= 1e9 || size < 1e-4 ? rounded.toExponential().replace("+", "") : String(rounded);
}

export function tickLabel(value) {
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-3)) return Number(value.toPrecision(12)).toExponential().replace("+", "");
  const [unit, suffix] = size >= 1e6 ? [1e6, "M"] : size >= 1e4 ? [1e3, "k"] : [1, ""];
  return `${Number((value / unit).toPrecision(12))}${suffix}`;
}

export function percent(share) {
  return `${figure(100 * share, READ_OUT_DIGITS - 1)}%`;
}

export function counted(count, noun) {
  return `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function duration(seconds) {
  const units = { days: 86400, h: 3600, min: 60 };
  const [unit, size] = Object.entries(units).find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${whole(Math.max(seconds, 0) / size)} ${unit}`;
}

export function moment(seconds) {
  const parts = { year: "numeric", month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };
  return new Date(1000 * seconds).toLocaleString(undefined, { ...parts, timeZoneName: "short" });
}

export function spaced(name) {
  return name.replaceAll("_", " ");
}

export function dotted(...parts) {
  return parts.filter(Boolean).join(" · ");
}
