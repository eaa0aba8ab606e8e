// The selected runs on shared axes, with which group of seeds is best, where each run parts from the first, and the
// settings that differ.

import { address, amend, linkTo, MOST_PICKED } from "./address.js";
import { chartsFor, titleOf } from "./catalogue.js";
import { chartView, colourOf, frameOf, lineOf, thinningNote } from "./chart.js";
import { h } from "./dom.js";
import { useComparison, useRun } from "./feed.js";
import { chosenCharts, finderView } from "./finder.js";
import { bandLine, groupsView } from "./groups.js";
import { badge, fold, outdatedView, section, tableView, toggle, waitingView } from "./parts.js";
import { isAlwaysZero, tellingSignals } from "./redundancy.js";
import { report } from "./saved.js";
import { counted } from "./wording.js";
import { zoomControls } from "./zoom.js";

const SETTINGS_LISTED = 5;
// Most comparisons are of two runs, and blue is easier to tell from orange than from teal.
const FIRST_COLOURS = [0, 3, 2, 1];

const colourOfPlace = (place) => colourOf(FIRST_COLOURS[place] ?? place);

export function compareView({ cards }) {
  const picked = address.pick.flatMap((name) => cards.find((card) => card.name === name) ?? []).slice(0, MOST_PICKED);
  if (picked.length < 2) {
    const advice = h("p", null, "Tick their boxes in ", h("a", { href: linkTo() }, "the list of runs"), ".");
    return h("main.empty", null, h("h1", { tabindex: -1 }, "Select two or more runs to compare"), advice);
  }
  const names = picked.map((card) => card.name);
  const comparison = useComparison(names);
  const pages = names.map((name) => useRun(name));
  const loaded = pages.map((page) => page.value);
  const unready = pages.find((page) => !page.value);
  const { runs, seeds, hasSeedsElsewhere } = comparison.value ?? {};
  const [differences, isByGroup] = [runs ?? [], seeds && !address.each];
  const title = isByGroup
    ? `${counted(seeds.sweep.groups.flatMap((group) => group.runs).length, "run")} in ${counted(seeds.sweep.groups.length, "group")}`
    : `${counted(picked.length - 1, "run")} against ${names[0]}`;
  const switches = h(
    "div.controls",
    null,
    toggle(!address.each, () => amend({ each: null }), "Groups"),
    toggle(Boolean(address.each), () => amend({ each: "1" }), "Each run"),
  );
  const everyRun = () =>
    h("a", { href: linkTo({ view: "compare", pick: report.names.slice(0, MOST_PICKED) }) }, "all its runs");
  const contender = (card, place) => contenderView(card, place, comparison);
  const drawing = isByGroup ? byGroup(comparison) : byRun(differences);
  return h(
    "main.compare",
    null,
    h("div.lead", null, h("h1", { tabindex: -1 }, title), seeds && switches),
    outdatedView(comparison, ...pages),
    isByGroup ? groupsView(seeds.sweep, colourOfPlace) : h("ol.contenders.panel", null, picked.map(contender)),
    hasSeedsElsewhere && h("p.footnote", null, "This report judges its groups of seeds over ", everyRun(), "."),
    differingSettingsView(isByGroup ? groupDifferences(seeds.sweep) : differences),
    unready ? waitingView(unready) : chartsView(loaded, drawing),
  );
}

/** How each group's settings differ from the first group's. */
function groupDifferences({ groups }) {
  const [first] = groups;
  const changes = ({ settings }) =>
    Object.entries(settings).flatMap(([name, value]) =>
      value === first.settings[name] ? [] : { name, value, first_value: first.settings[name] },
    );
  return groups.map((group) => ({ name: group.name, settings: changes(group) }));
}

function contenderView({ name, health }, place, comparison) {
  const makeFirst = () => amend({ pick: [name, ...address.pick.filter((other) => other !== name)] });
  const difference = comparison.value?.runs?.[place];
  const isNotSaved = comparison.value?.runs === null;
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

function differingSettingsView([first, ...others]) {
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

/** How to draw each run in a colour of its own. `runLine` gives the line of a run, if it has that series. */
function byRun(differences) {
  return {
    linesOf: (_, names, runLine) => names.flatMap((name, place) => runLine(name, colourOfPlace(place))),
    marksOf: (key) => partingMarks(differences, key),
    note: "A dashed line is where a run parts from the first in that signal. ",
  };
}

function byGroup(comparison) {
  const { sweep, bands } = comparison.value.seeds;
  const linesOf = ({ key, asLogged }, _, runLine) => {
    const counting = sweep.groups.flatMap(({ name, counted }, place) => {
      const [band, colour] = [!asLogged && bands[place][key], colourOfPlace(place)];
      if (band) return bandLine(comparison, band, { id: `${name}: ${key}`, key, label: name, colour });
      return counted.flatMap((run) => runLine(run, colour));
    });
    const leftOut = sweep.groups.flatMap((group) => Object.keys(group.left_out));
    return [...counting, ...leftOut.flatMap((run) => runLine(run, "discarded"))];
  };
  const note =
    "A group's line is the mean of its runs, and its band spans the lowest to the highest. A run that does not count is grey. ";
  return { linesOf, marksOf: () => [], note };
}

/** A chart holds one signal. What a restart discarded is left out. */
function chartsView(pages, { linesOf, marksOf, note }) {
  const byName = new Map(pages.map((page) => [page.run.name, page]));
  const signals = [...new Set(pages.flatMap(tellingSignals))];
  const single = (chart) =>
    chart.lines.map(({ key, label }) => ({ ...chart, id: key, key, title: titleOf(chart, label) }));
  const filled = (chart) => {
    const { key, asLogged } = chart;
    const runLine = (name, colour) => {
      const page = byName.get(name);
      if (!page?.signals.includes(key) && !(asLogged && page?.keys.includes(key))) return [];
      const line = lineOf(page, key, { label: name, colour, asLogged });
      return { ...line, pieces: line.pieces.filter((piece) => !piece.isDiscarded) };
    };
    return { ...chart, lines: linesOf(chart, [...byName.keys()], runLine) };
  };
  const chosen = chosenCharts(pages).map((chart) => filled({ ...chart, key: chart.lines[0].key }));
  const validationKeys = [...new Set(pages.flatMap((page) => page.validation_keys))];
  const usual = chartsFor(signals, validationKeys).flatMap(single).map(filled);
  const charts = [
    ...chosen.filter((chart) => chart.lines.length),
    ...usual.filter((chart) => !chart.lines.every((line) => isAlwaysZero(line, pages))),
  ];
  const attempts = pages.flatMap((page) => page.attempts);
  const view = (chart) => chartView(chart, frameOf(attempts, marksOf(chart.key)));
  return section(
    "signals",
    "Signals",
    zoomControls(frameOf(attempts, [])),
    finderView(pages),
    h("div.charts", null, charts.map(view)),
    h("p.footnote", null, note, thinningNote(charts)),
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
