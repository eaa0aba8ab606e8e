// The selected runs on shared axes, with where each parts from the first, and the settings that differ.

import { address, amend, linkTo } from "./address.js";
import { chartsFor, titleOf } from "./catalogue.js";
import { chartView, colourOf, frameOf, lineOf, thinningNote } from "./chart.js";
import { h } from "./dom.js";
import { useComparison, useRun } from "./feed.js";
import { MOST_PICKED } from "./filter.js";
import { chosenCharts, finderView } from "./finder.js";
import { badge, fold, section, staleView, tableView, waitingView } from "./parts.js";
import { isAlwaysZero, repeatsTheTotal } from "./silence.js";
import { counted } from "./wording.js";
import { zoomControls } from "./zoom.js";

const SETTINGS_LISTED = 5;
// Most comparisons are of two runs, and blue is easier to tell from orange than from teal.
const FIRST_COLOURS = [0, 3, 2, 1];

export const colourOfPlace = (place) => colourOf(FIRST_COLOURS[place] ?? place);

export function compareView({ cards }) {
  const picked = address.pick.flatMap((name) => cards.find((card) => card.name === name) ?? []).slice(0, MOST_PICKED);
  if (picked.length < 2) {
    const advice = h("p", null, "Tick their boxes in ", h("a", { href: linkTo() }, "the list of runs"), ".");
    return h("main.empty", null, h("h1", { tabindex: -1 }, "Select two or more runs to compare"), advice);
  }
  const names = picked.map((card) => card.name);
  const comparison = useComparison(names);
  const pages = names.map((name) => useRun(name));
  const unready = pages.find((page) => !page.value);
  const differences = comparison.value ?? [];
  return h(
    "main.compare",
    null,
    h("div.lead", null, h("h1", { tabindex: -1 }, `${counted(picked.length - 1, "run")} against ${names[0]}`)),
    h(
      "ol.contenders.panel",
      null,
      picked.map((card, place) => contenderView(card, place, comparison)),
    ),
    staleView(comparison, ...pages),
    settingsView(differences),
    unready
      ? waitingView(unready)
      : chartsView(
          pages.map((page) => page.value),
          differences,
        ),
  );
}

function contenderView({ name, health }, place, comparison) {
  const makeFirst = () => amend({ pick: [name, ...address.pick.filter((other) => other !== name)] });
  const difference = comparison.value?.[place];
  const isNotSaved = comparison.value === null;
  return h(
    "li",
    { key: name, class: colourOfPlace(place) },
    h("a.name", { href: linkTo({ run: name }), "data-run": name }, name),
    badge(health),
    h(
      "div.finding",
      null,
      isNotSaved
        ? place === 0 && "This report is too large to hold every pair. `rollwatch compare` says where these part."
        : (difference?.finding ?? waitingView(comparison)),
      difference && h("span.soft", null, ` ${difference.settings_finding}`),
    ),
    place > 0 && h("button.link", { type: "button", onclick: makeFirst }, "Compare with this"),
  );
}

function settingsView([first, ...others]) {
  const known = others.filter((difference) => difference.settings);
  const changes = known.map(({ settings }) => new Map(settings.map((change) => [change.name, change])));
  const firstValues = new Map(known.flatMap(({ settings }) => settings.map((one) => [one.name, one.first_value])));
  if (!firstValues.size) return null;
  const cell = (value, isChanged) =>
    h("td", { class: isChanged && "changed" }, value == null ? "not set" : h("code", null, value));
  const rows = [...firstValues].map(([name, firstValue]) =>
    h(
      "tr",
      { key: name },
      h("th", { scope: "row" }, name),
      cell(firstValue),
      changes.map((changed) => (changed.has(name) ? cell(changed.get(name).value, true) : cell(firstValue))),
    ),
  );
  const headings = ["setting", first.name, ...known.map(({ name }) => name)].map((text) =>
    h("th", { scope: "col" }, text),
  );
  const rest = rows.slice(SETTINGS_LISTED);
  return section(
    "differing",
    "Settings that differ",
    null,
    tableView(headings, rows.slice(0, SETTINGS_LISTED)),
    rest.length > 0 && fold("older", counted(rest.length, "other"), tableView(headings, rest)),
  );
}

/** A chart holds one signal, with a line for each run that has it. What a restart discarded is left out. */
function chartsView(pages, differences) {
  const signals = [...new Set(pages.flatMap((page) => page.signals.filter((key) => !repeatsTheTotal(page, key))))];
  const single = (chart) =>
    chart.lines.map(({ key, label }) => ({ ...chart, id: key, key, title: titleOf(chart, label) }));
  const filled = ({ key, asLogged, ...chart }) => {
    const lines = pages.flatMap((page, place) => {
      if (!page.signals.includes(key) && !(asLogged && page.keys.includes(key))) return [];
      const line = lineOf(page, key, { label: page.run.name, colour: colourOfPlace(place), asLogged });
      return { ...line, pieces: line.pieces.filter((piece) => !piece.isDiscarded) };
    });
    return { ...chart, key, lines };
  };
  const chosen = chosenCharts(pages).map((chart) => filled({ ...chart, key: chart.lines[0].key }));
  const usual = chartsFor(signals).flatMap(single).map(filled);
  const charts = [...chosen, ...usual.filter((chart) => !chart.lines.every(isAlwaysZero))];
  const attempts = pages.flatMap((page) => page.attempts);
  const view = (chart) => chartView(chart, frameOf(attempts, partingMarks(differences, chart.key)));
  return section(
    "signals",
    "Signals",
    zoomControls(frameOf(attempts, [])),
    finderView(pages),
    h("div.charts", null, charts.map(view)),
    h("p.footnote", null, "A dashed rule is where a run parts from the first in that signal. ", thinningNote(charts)),
  );
}

function partingMarks(differences, key) {
  return differences.flatMap(({ name, partings }, place) => {
    const step = partings.find((parting) => parting.signal === key)?.step;
    const title = `${name} parts at step ${step}`;
    return step == null
      ? []
      : { kind: `parting ${colourOfPlace(place)}`, label: String(step), title, from: step, to: step };
  });
}
