// A sweep as one table that can be sorted. Its cells are those of `report --summary`.

import { address, amend, linkTo } from "./address.js";
import { h } from "./dom.js";
import { useSweep } from "./feed.js";
import { filtered, filtersView, noMatchView, pickBox, selectionBar, shortened } from "./filter.js";
import { badge, HEALTH_ORDER, LEVEL_WORDS, outdatedView, tableView, waitingView } from "./parts.js";
import { counted } from "./wording.js";

const ROWS_LISTED = 200;
const WITH_A_PATH = ["best_validation", "resume_step"];
const byName = new Intl.Collator(undefined, { numeric: true }).compare;

export function summaryView({ cards }) {
  const sweep = useSweep();
  const title = h("h1", { tabindex: -1 }, `Summary of ${counted(cards.length, "run")}`);
  return h(
    "main.summary",
    null,
    h("div.lead", null, title, filtersView(cards)),
    outdatedView(sweep),
    sweep.value ? sweepView(sweep.value, filtered(cards)) : waitingView(sweep),
    selectionBar(cards),
  );
}

function sweepView({ headings, rows, note }, cards) {
  const nameOf = (row) => row[headings.findIndex((heading) => heading.name === "name")].text;
  const isDescending = Boolean(address.sort?.startsWith("-"));
  const column = headings.findIndex((heading) => heading.name === address.sort?.replace("-", ""));
  const byRun = new Map(cards.map((card) => [card.name, card]));
  const shown = rows
    .filter((row) => byRun.has(nameOf(row)))
    .map((row) => withVerdictOf(byRun.get(nameOf(row)), row, headings));
  if (column >= 0) shown.sort((a, b) => inOrder(a[column].order, b[column].order, isDescending ? -1 : 1));
  if (!shown.length) return noMatchView();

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
    const detail =
      more && (WITH_A_PATH.includes(name) ? h("code.path.detail", null, more) : h("span.detail", null, more));
    return h(
      "td",
      { class: `${isNumber ? "number" : ""} ${order == null ? "absent" : ""}` },
      h("span", null, text),
      detail,
    );
  };
  const rowView = (row) => h("tr", { key: nameOf(row) }, h("td.picks", null, pickBox(nameOf(row))), row.map(cellView));
  const [listed, showAll] = shortened("summary", shown, ROWS_LISTED);
  return [tableView([h("td"), headings.map(headingView)], listed.map(rowView)), showAll, h("p.footnote", null, note)];
}

/** The table is asked for less often than the cards, and must not go on calling a run well. */
function withVerdictOf({ health, verdict }, row, headings) {
  const fresh = {
    health: { text: health, order: HEALTH_ORDER.indexOf(health) },
    verdict: { text: verdict, order: verdict },
  };
  return row.map((cell, place) => fresh[headings[place].name] ?? cell);
}

/** A run that lacks the figure comes last either way. */
function inOrder(a, b, direction) {
  if (a == null || b == null) return (a == null) - (b == null);
  return direction * (typeof a === "string" ? byName(a, b) : a - b);
}
