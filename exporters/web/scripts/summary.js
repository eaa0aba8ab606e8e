// A sweep as one table that can be sorted. Its cells are those of `report --summary`.

import { address, amend, linkTo } from "./address.js";
import { h } from "./dom.js";
import { useSweep } from "./feed.js";
import { filtered, filtersView, pickBox, selectionBar, showAllButton } from "./filter.js";
import { badge, LEVEL_WORDS, tableView, toggle, waitingView } from "./parts.js";
import { state, update } from "./state.js";
import { counted, whole } from "./wording.js";

const ROWS_LISTED = 200;
const byName = new Intl.Collator(undefined, { numeric: true }).compare;

export function summaryView({ cards }) {
  const sweep = useSweep();
  const title = h("h1", { tabindex: -1 }, `Summary of ${counted(cards.length, "run")}`);
  return h(
    "main.summary",
    null,
    h("div.lead", null, title, filtersView(cards)),
    sweep.value ? sweepView(sweep.value, new Set(filtered(cards).map((card) => card.name))) : waitingView(sweep),
    selectionBar(),
  );
}

function sweepView({ headings, rows, note }, names) {
  const nameOf = (row) => row[headings.findIndex((heading) => heading.name === "name")].text;
  const isDescending = Boolean(address.sort?.startsWith("-"));
  const column = headings.findIndex((heading) => heading.name === address.sort?.replace("-", ""));
  const shown = rows.filter((row) => names.has(nameOf(row)));
  if (column >= 0) shown.sort((a, b) => inOrder(a[column].order, b[column].order, isDescending ? -1 : 1));
  if (!shown.length) return h("p.nothing.panel", null, "No run matches. ", showAllButton("Show all runs"));

  const headingView = ({ name, title, is_number: isNumber }, place) => {
    const descends = place === column ? !isDescending : isNumber;
    const order = place === column && (isDescending ? "descending" : "ascending");
    const sort = h("button", { type: "button", onclick: () => amend({ sort: descends ? `-${name}` : name }) }, title);
    return h("th", { scope: "col", class: isNumber && "number", "aria-sort": order }, sort);
  };
  const cellView = ({ text, order, more }, place) => {
    const { name, is_number: isNumber } = headings[place];
    if (name === "health") return h("td.health", null, badge(text, h("span.word", null, LEVEL_WORDS[text])));
    if (name === "name") return h("td.name", null, h("a", { href: linkTo({ run: text }), "data-run": text }, text));
    if (name === "verdict") return h("td.verdict", { title: text }, h("span", null, text));
    return h("td", { class: `${isNumber ? "number" : ""} ${order == null ? "absent" : ""}`, title: more }, text);
  };
  const rowView = (row) => h("tr", { key: nameOf(row) }, h("td.picks", null, pickBox(nameOf(row))), row.map(cellView));
  const listed = state.wholeGroups.includes("summary") ? shown : shown.slice(0, ROWS_LISTED);
  const listAll = () => update({ wholeGroups: [...state.wholeGroups, "summary"] });
  return [
    tableView([h("td"), headings.map(headingView)], listed.map(rowView)),
    listed.length < shown.length && h("p.more", null, toggle(false, listAll, `Show all ${whole(shown.length)}`)),
    h("p.footnote", null, note),
  ];
}

/** A run that lacks the figure comes last either way. */
function inOrder(a, b, direction) {
  if (a == null || b == null) return (a == null) - (b == null);
  return direction * (typeof a === "string" ? byName(a, b) : a - b);
}
