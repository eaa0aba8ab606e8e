// Runs that differ only in their seed: what each group came to, the winner if there is one, and a band for each.

import { linkTo } from "./address.js";
import { h } from "./dom.js";
import { tableView } from "./parts.js";
import { NO_VALUE } from "./wording.js";

export function groupsView({ groups, best_group: best, finding, notes }, colourOfPlace) {
  const figures = { "final reward": "final_reward", "best validation": "best_validation" };
  const columns = Object.entries(figures).filter(([, field]) => groups.some((group) => group[field]));
  const spreadText = (spread) =>
    spread ? `${spread.signal === "validation_loss" ? "loss " : ""}${spread.text}` : NO_VALUE;
  const runLink = (group, name) =>
    h("a", { href: linkTo({ run: name }), class: !group.counted.includes(name) && "left-out" }, name);
  const rowView = (group, place) =>
    h(
      "tr",
      { key: group.name, class: colourOfPlace(place) },
      h("th", { scope: "row" }, h("span.name", null, group.name), place === best && h("span.flag.new", null, "best")),
      columns.map(([, field]) => h("td.number", null, spreadText(group[field]))),
      h("td.number", null, `${group.counted.length} of ${group.runs.length}`),
      h(
        "td.members",
        null,
        group.runs.map((name) => [runLink(group, name), " "]),
      ),
    );
  const headings = ["group", ...columns.map(([title]) => title), "runs counted", "runs"];
  return h(
    "section.groups",
    { "aria-label": "Groups of seeds" },
    h("p.winner", null, finding),
    tableView(
      headings.map((text) => h("th", { scope: "col" }, text)),
      groups.map(rowView),
    ),
    h("p.footnote", null, notes.join(" ")),
  );
}

/** A chart's line for one band. `series` is the resource that brought it. */
export function bandLine(series, { steps, mean, low, high }, line) {
  const piece = { attempt: 1, steps, values: mean, lows: low, highs: high, start: 0, end: steps.length };
  return { ...line, series, pieces: [piece], run: { attempts: 1, step: steps.at(-1) } };
}
