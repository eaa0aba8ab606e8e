// What a log shows besides numbers over time: completions, and evaluations side by side.

function samplesView(run, marks) {
  const byStep = [];
  for (const sample of run.detail.samples) {
    if (byStep.at(-1)?.step !== sample.step) byStep.push({ step: sample.step, samples: [] });
    byStep.at(-1).samples.push(sample);
  }
  const sampleView = ({ text, tokens }) =>
    h("div.sample", null, completion(text), tokens != null && h("span.soft", null, counted(tokens, "token")));
  const stepView = ({ step, samples }) => {
    const during = marks.find((mark) => mark.from <= step && step <= mark.to && mark.from < mark.to)?.incident;
    return h(
      "li",
      { key: step },
      h("div.when", null, `step ${whole(step)}`, during && badge(during.severity, `#${during.number}`)),
      h("div.texts", null, samples.map(sampleView)),
    );
  };
  // A live run replaces its newest sample at every step, which would snatch it from someone copying it.
  const list = h("ol.panel", { holdsSelection: true }, byStep.reverse().map(stepView));
  return byStep.length > 0 && section("samples", "Completions", h("span.soft", null, "newest first"), list);
}

function comparisonsView(rows) {
  if (!rows.length) return null;
  const keys = [...new Set(["role", "label", ...rows.flatMap(Object.keys)])];
  const columns = keys.filter((key) => key !== "message" && rows.some((row) => row[key] != null));
  const alignment = (key) => (rows.some((row) => typeof row[key] === "number") ? "number" : null);
  const cell = (row, key) => {
    const [value, baseline] = [row[key], rows.find((first) => first.role === row.role)[key]];
    if (typeof value !== "number") return typeof value === "string" ? value : JSON.stringify(value ?? undefined);
    const change = typeof baseline === "number" ? Number((value - baseline).toPrecision(6)) : 0;
    return [figure(value), h("span.change", null, change !== 0 && `${change > 0 ? "+" : ""}${figure(change)}`)];
  };
  const rowView = (row) =>
    h("tr", null, columns.map((key) => h("td", { class: alignment(key) }, cell(row, key) ?? NO_VALUE)));
  const heading = (key) => h("th", { class: alignment(key), scope: "col" }, spaced(key));
  return section(
    "comparisons",
    "Evaluations",
    h("span.soft", null, "changes are from each role's first row"),
    h(
      "div.panel",
      null,
      h("table", null, h("thead", null, h("tr", null, columns.map(heading))), h("tbody", null, rows.map(rowView))),
    ),
  );
}
