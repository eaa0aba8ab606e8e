// What a log shows besides numbers over time: evaluations side by side, and settings.

import { h } from "./dom.js";
import { finding, fold, section, tableView } from "./parts.js";
import { counted, figure, NO_VALUE, spaced } from "./wording.js";

export function evaluationsView(rows) {
  if (!rows.length) return null;
  const keys = [...new Set(["role", "label", ...rows.flatMap(Object.keys)])];
  const zeros = keys.filter((key) => rows.length > 1 && rows.every((row) => row[key] === 0));
  const columns = keys.filter(
    (key) => key !== "message" && !zeros.includes(key) && rows.some((row) => row[key] != null),
  );
  const alignment = (key) => (rows.some((row) => typeof row[key] === "number") ? "number" : null);
  const cell = (row, key) => {
    const [value, reference] = [row[key], rows.find((first) => first.role === row.role)[key]];
    if (typeof value !== "number") return typeof value === "string" ? value : JSON.stringify(value ?? undefined);
    const change = typeof reference === "number" ? Number((value - reference).toPrecision(6)) : 0;
    return [figure(value, 4), h("span.change", null, change !== 0 && `${change > 0 ? "+" : ""}${figure(change, 4)}`)];
  };
  const rowView = (row) =>
    h(
      "tr",
      null,
      columns.map((key) => h("td", { class: alignment(key) }, cell(row, key) ?? NO_VALUE)),
    );
  const heading = (key) => h("th", { class: alignment(key), scope: "col" }, spaced(key));
  return section(
    "comparisons",
    "Evaluations",
    h("span.soft", null, "changes are from each role's first row"),
    tableView(columns.map(heading), rows.map(rowView)),
    h("p.footnote", null, zeros.length > 0 && `Zero in every row: ${zeros.map(spaced).join(", ")}.`),
  );
}

export function settingsView(settings) {
  const rows = Object.entries(settings).map(([name, value]) => finding(name, h("code", null, value)));
  return (
    rows.length > 0 && fold("settings", counted(rows.length, "logged setting"), h("dl.findings.panel", null, rows))
  );
}
