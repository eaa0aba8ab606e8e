// Numbers and times as a person would write them, in step with the daemon's own messages.

const NO_VALUE = "–";
const wholeNumbers = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });

function whole(value) {
  return wholeNumbers.format(value);
}

function figure(value) {
  if (value == null) return NO_VALUE;
  const size = Math.abs(value);
  if (size >= 1e6 || (size > 0 && size < 1e-3)) return value.toExponential(1).replace(".0", "").replace("+", "");
  return size >= 999.5 ? whole(value) : String(Number(value.toPrecision(3)));
}

/** A share that is not quite none or all is never rounded to either. */
function percent(share) {
  if (share == null) return NO_VALUE;
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share < 1 && share > 0.999) return ">99.9%";
  return `${Number((100 * share).toFixed(share < 0.1 || share > 0.99 ? 1 : 0))}%`;
}

function counted(count, noun) {
  return `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
}

function duration(seconds) {
  const [unit, size] = [["days", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${whole(Math.max(seconds, 0) / size)} ${unit}`;
}

function spaced(name) {
  return name.replaceAll("_", " ");
}
