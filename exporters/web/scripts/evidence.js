// What a log shows besides numbers over time: completions, evaluations side by side, and settings.

import { h } from "./dom.js";
import { badge, completion, finding, fold, section, tableView } from "./parts.js";
import { chosenAttempt } from "./signals.js";
import { counted, figure, NO_VALUE, spaced, whole } from "./wording.js";

export function samplesView(page) {
  const { run, episodes } = page;
  const chosen = chosenAttempt(page);
  const printed = page.completions.filter(({ attempt }) => !chosen || attempt === chosen.number);
  const sampleView = ([text, tokens]) =>
    h("div.sample", null, completion(text), tokens != null && h("span.soft", null, counted(tokens, "token")));
  const stepView = ({ attempt, step, samples }) => {
    const during = run.incidents.find((incident) => {
      const { from_step: from, to_step: to } = episodes[incident.number];
      return incident.attempt === attempt && incident.onset_step != null && from <= step && step <= to;
    });
    return h(
      "li",
      { key: `${attempt} ${step}` },
      h(
        "div.when",
        null,
        `step ${whole(step)}`,
        during && badge(during.severity, `#${during.number}`),
        run.attempts > 1 && h("span", null, `attempt ${attempt}`),
      ),
      h("div.texts", null, samples.map(sampleView)),
    );
  };
  // A live run replaces its newest sample at every step, which would snatch it from someone copying it.
  const list = h("ol.panel", { holdsSelection: true }, printed.reverse().map(stepView));
  return printed.length > 0 && section("samples", "Completions", h("span.soft", null, "newest first"), list);
}

export function comparisonsView(rows) {
  if (!rows.length) return null;
  const keys = [...new Set(["role", "label", ...rows.flatMap(Object.keys)])];
  const columns = keys.filter((key) => key !== "message" && rows.some((row) => row[key] != null));
  const alignment = (key) => (rows.some((row) => typeof row[key] === "number") ? "number" : null);
  const cell = (row, key) => {
    const [value, baseline] = [row[key], rows.find((first) => first.role === row.role)[key]];
    if (typeof value !== "number") return typeof value === "string" ? value : JSON.stringify(value ?? undefined);
    const change = typeof baseline === "number" ? Number((value - baseline).toPrecision(6)) : 0;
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
  );
}

export function settingsView(settings) {
  const rows = Object.entries(settings).map(([name, value]) => finding(name, h("code", null, value)));
  return (
    rows.length > 0 && fold("settings", counted(rows.length, "logged setting"), h("dl.findings.panel", null, rows))
  );
}
