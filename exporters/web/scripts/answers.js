// What the model wrote: how its answers changed, which prompts teach it nothing, and the samples that were kept.

import { address, amend, chosenAttempt, GROUPS_A_PAGE } from "./address.js";
import { h } from "./dom.js";
import { useSamples } from "./feed.js";
import { badge, completion, fold, section, toggle, waitingView } from "./parts.js";
import { counted, dotted, figure, whole } from "./wording.js";

const ORDERS = { last: "Newest", first: "Oldest", best: "Best", worst: "Worst" };
const SEARCH_CHARS = 200;
const MOST_SKIPPED = 1000;

export function answersView(answers) {
  if (!answers) return null;
  const lists = [promptsView(answers, "never"), promptsView(answers, "always")].filter(Boolean);
  return (
    (answers.changes.length > 0 || lists.length > 0) &&
    section(
      "answers",
      "What changed in the answers",
      null,
      answers.changes.length > 0 && h("ol.panel", null, answers.changes.map(changeView)),
      lists,
    )
  );
}

function changeView(change) {
  const browse = () => {
    // What has vanished is found only before its onset.
    const find = change.after > change.before ? change.search : null;
    const steps = change.from_step == null ? null : `${change.from_step}-`;
    amend({ find, steps, order: "first", split: change.is_validation ? "validation" : null, skip: null });
    document.querySelector("section.samples")?.scrollIntoView();
  };
  return h(
    "li",
    { key: change.search ?? change.message },
    h("button.link", { type: "button", title: "Show these samples", onclick: browse }, change.message),
    fold(
      "examples",
      "An early and a late answer",
      h("div.texts", null, labelled("early", change.early_sample ?? ""), labelled("late", change.late_sample ?? "")),
    ),
  );
}

function promptsView(answers, outcome) {
  const [shown, count] = [answers[`${outcome}_rewarded`], answers[`${outcome}_rewarded_prompts`]];
  const promptView = ({ prompt, samples }) =>
    h("li", null, completion(prompt), h("span.soft", null, counted(samples, "sample")));
  const waste = `Prompts that are never or always rewarded took ${roughPercent(answers.wasted_ratio)} of the rollouts. `;
  const command = h("code", null, `rollwatch samples LOG --prompts ${outcome}`);
  const hint = h("p.soft", null, waste, command, " lists these.");
  const title = `${counted(count, "prompt")} ${outcome} rewarded`;
  return count > 0 && fold(outcome, title, h("ol.panel", null, shown.map(promptView)), hint);
}

export function samplesView(page) {
  if (!page.has_samples) return null;
  const { run } = page;
  const attempt = chosenAttempt(page.attempts)?.number;
  const query = { ...queryOf(run.answers), ...(attempt && { attempt }) };
  const loading = useSamples(run.name, query, run.answers?.kept ?? run.train_records);
  const found = loading.value;
  const groups = found?.groups.map((group) => groupView(group, page));
  return section(
    "samples",
    "Samples",
    h("span.soft", null, shareOf(run.answers, found)),
    sampleFiltersView(run.answers, query),
    (!found || loading.error) && waitingView(loading),
    groups?.length === 0 && h("p.absent", null, "No kept sample matches."),
    // A live run replaces its newest samples, which would snatch them from someone copying one.
    groups?.length > 0 && h("ol.panel", { holdsSelection: true }, groups),
    found && pagesView(found, query.skip),
  );
}

function queryOf(answers) {
  const [, first, dash, last] = address.steps?.match(/^\s*(\d{0,12})\s*(-?)\s*(\d{0,12})\s*$/) ?? [];
  const until = dash ? last : first;
  return {
    ...(first && { first: Number(first) }),
    ...(until && { last: Number(until) }),
    search: (address.find ?? "").slice(0, SEARCH_CHARS),
    validation: address.split === "validation" || Boolean(answers && answers.samples === answers.validation_samples),
    order: Object.hasOwn(ORDERS, address.order) ? address.order : "last",
    skip: Math.min(Math.max(Math.trunc(address.skip) || 0, 0), MOST_SKIPPED),
  };
}

function shareOf(answers, found) {
  return dotted(
    answers ? `${whole(answers.kept)} of ${whole(answers.samples)} kept` : "the few that the log prints",
    answers && roughPercent(answers.kept / answers.samples),
    found?.share < 1 && `this report holds ${roughPercent(found.share)} of those`,
  );
}

function sampleFiltersView(answers, query) {
  const box = (name, label, placeholder) =>
    h("input.search-box", {
      key: name,
      type: "text",
      placeholder,
      "aria-label": label,
      value: address[name] ?? "",
      onchange: (event) => amend({ [name]: event.target.value, skip: null }),
    });
  const hasBoth = answers?.validation_samples > 0 && answers.validation_samples < answers.samples;
  const chooseSplit = () => amend({ split: query.validation ? null : "validation", skip: null });
  return h(
    "div.sample-filters",
    null,
    box("find", "Search the samples", "Search"),
    box("steps", "Steps of the samples", "Steps, as in 10-20"),
    Object.entries(ORDERS).map(([order, word]) =>
      toggle(query.order === order, () => amend({ order, skip: null }), word),
    ),
    hasBoth && toggle(query.validation, chooseSplit, "Validation"),
  );
}

function groupView({ attempt, step, prompt, solution, source, answers }, { run, details }) {
  const during = run.incidents.find((incident) => {
    const { attempt: itsAttempt, onset_step: from, number } = incident;
    return itsAttempt === attempt && from != null && from <= step && step <= details[number].to_step;
  });
  return h(
    "li",
    null,
    h(
      "div.when",
      null,
      step != null && h("span", null, `step ${whole(step)}`),
      during && badge(during.severity, `#${during.number}`),
      run.attempts > 1 && h("span", null, `attempt ${attempt}`),
      source && h("span", null, source),
    ),
    (prompt ?? solution) != null && h("div.texts", null, labelled("prompt", prompt), labelled("solution", solution)),
    h(
      "div.texts",
      null,
      answers.map((answer) => labelled(scoresOf(answer), answer.text)),
    ),
  );
}

function labelled(label, text) {
  return text != null && h("div.sample", null, h("span.soft", null, label), completion(text));
}

function scoresOf({ reward, components, advantage }) {
  const parts = Object.entries(components);
  const repeatsTheTotal = parts.length === 1 && parts[0][1] === reward;
  const scores = [["reward", reward], ...(repeatsTheTotal ? [] : parts), ["advantage", advantage]];
  return dotted(...scores.map(([name, value]) => value != null && `${name} ${figure(value, 3)}`));
}

function pagesView({ groups, matching_groups: count }, skip) {
  const turn = (label, to) => toggle(false, () => amend({ skip: to ? String(to) : null }), label);
  return (
    count > groups.length &&
    h(
      "div.sample-filters",
      null,
      h("span.soft", null, `${whole(skip + 1)} to ${whole(skip + groups.length)} of ${counted(count, "group")}`),
      skip > 0 && turn("Previous", Math.max(skip - GROUPS_A_PAGE, 0)),
      skip + groups.length < count && skip < MOST_SKIPPED && turn("Next", skip + GROUPS_A_PAGE),
    )
  );
}

function roughPercent(share) {
  return share > 0 && share < 0.01 ? "under 1%" : `${Math.round(100 * share)}%`;
}
