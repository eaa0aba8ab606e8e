// "Are my runs all right?": the answer in a sentence, then what needs attention, what is running and what has ended.

import { address, linkTo } from "./address.js";
import { h } from "./dom.js";
import { ago, connection, isLive } from "./feed.js";
import { countWith, filtered, filtersView, noMatchView, pickBox, selectionBar, shortened } from "./filter.js";
import { failedJobsView, jobsView } from "./jobs.js";
import { offset } from "./marks.js";
import { globButton, globFormView, mutesView } from "./mutes.js";
import { actionView, badge, finding, fold } from "./parts.js";
import { extent } from "./traces.js";
import { counted, NO_VALUE, whole } from "./wording.js";

const ROWS_LISTED = 100; // in each group, until the rest is asked for
const PROBLEMS_LISTED = 3;
const GROUP_TITLES = { attention: "Needs attention", running: "Running", ended: isLive ? "Ended" : "The rest" };
const HEADINGS = ["Health", "Run", "Verdict", "Reward", "Length", "Step", "State"];

export function overviewView({ cards, jobs, watching, not_ready: notReady }) {
  const { problems } = watching;
  const rest = [
    mutesView(watching.mutes),
    jobsView(jobs.filter((one) => !one.needs_attention)),
    passedOverView(watching),
  ];
  if (!cards.length) return h("main.overview", null, problemsView(problems), failedJobsView(jobs), emptyView(), rest);
  const shown = filtered(cards);
  return h(
    "main.overview",
    null,
    h(
      "div.lead",
      null,
      h(
        "h1",
        { tabindex: -1 },
        connection().fault && "Last known: ",
        fleetVerdict(cards, jobs, problems.length > 0 || notReady),
      ),
      filtersView(cards, isLive && globButton(address.q ?? "")),
    ),
    isLive && globFormView(cards),
    problemsView(problems),
    failedJobsView(jobs),
    h(
      "div.runs",
      null,
      Object.keys(GROUP_TITLES).map((group) => groupView(group, shown)),
    ),
    !shown.length && noMatchView(),
    rest,
    selectionBar(cards),
  );
}

function fleetVerdict(cards, jobs, isPartial) {
  const total = cards.length;
  const outOf = (count) => (total === 1 ? "The run" : `${whole(count)} of ${whole(total)} runs`);
  const troubled = cards.filter((card) => card.group === "attention").length;
  const behind = cards.filter((card) => card.flags.includes("behind")).length;
  const unjudged = countWith(cards, "unknown");
  if (troubled) return `${outOf(troubled)} ${troubled === 1 ? "needs" : "need"} attention`;
  if (behind) return `${outOf(behind)} ${behind === 1 ? "is" : "are"} still being read`;
  if (jobs.some((one) => one.needs_attention)) return "A job has failed";
  if (unjudged) return `${outOf(unjudged)} cannot be judged`;
  if (countWith(cards, "ok") < total) return "Nothing new needs attention";
  const fine = total === 1 ? "The run looks fine" : `All ${whole(total)} runs look fine`;
  return isPartial ? `${fine}, but not everything is being watched` : fine;
}

function problemsView(problems) {
  const line = (problem) => h("p", null, badge("warning", "Not watched"), problem);
  const rest = problems.slice(PROBLEMS_LISTED);
  return (
    problems.length > 0 &&
    h(
      "div.problems.panel",
      null,
      problems.slice(0, PROBLEMS_LISTED).map(line),
      rest.length > 0 && fold("older", counted(rest.length, "other"), rest.map(line)),
    )
  );
}

function passedOverView({ passed_over: reasons, passed_over_count: count }) {
  const rows = Object.entries(reasons).map(([path, why]) => finding(h("code.path", null, path), why));
  const more = count > rows.length && h("p.footnote", null, `These are the first ${whole(rows.length)}.`);
  return (
    count > 0 && fold("passed-over", `${counted(count, "file")} passed over`, h("dl.findings.panel", null, rows), more)
  );
}

/** The rows of all groups are siblings, so that one that changes group keeps its focus and selection. */
function groupView(group, shown) {
  const cards = shown.filter((card) => card.group === group);
  if (!cards.length) return null;
  const [listed, showAll] = shortened(group, cards, ROWS_LISTED);
  const title = !isLive && group === "ended" && cards.length === shown.length ? "Runs" : GROUP_TITLES[group];
  const line = (card) => h("div.line", { key: card.name, class: group }, pickBox(card.name), runRow(card));
  return [
    h("div.section-head", { key: group }, h("h2", null, title), h("span.soft", null, whole(cards.length))),
    h(
      "div.headings",
      { key: group, "aria-hidden": "true" },
      HEADINGS.map((heading) => h("span", null, heading)),
    ),
    listed.map(line),
    showAll,
  ];
}

function runRow(card) {
  const time = card.group === "attention" ? (card.trouble_at ?? card.last_event_at) : card.last_event_at;
  return h(
    "a.row",
    { class: card.health, href: linkTo({ run: card.name }), draggable: "false", "data-run": card.name },
    badge(card.health),
    h("span.who", null, h("span.name", null, card.name), flagsView(card)),
    h(
      "span.says",
      { title: [card.verdict, card.learning].join(" ") },
      card.group === "attention" && card.action !== "look" && actionView(card.action, card.health),
      h("span.verdict", null, card.verdict),
      " ",
      h("span.soft", null, card.learning),
    ),
    trendView(card.score),
    trendView(card.length),
    h("span.progress", null, card.step, progressBar(card)),
    h("span.state", null, h("span", null, card.time_left ?? card.state), h("span.soft", null, time && ago(time))),
  );
}

export function flagsView(card) {
  return [card.is_new && h("span.flag.new", null, "new"), card.flags.map((flag) => h("span.flag", null, flag))];
}

function trendView(trend) {
  if (!trend) return h("span.trend.absent", null, NO_VALUE);
  const { signal, shape, latest } = trend;
  return h("span.trend", { class: signal }, sparkline(shape), h("span", null, h("small", null, signal), latest));
}

/** The range is at least half the values' size, so that mere noise does not look like a trend. */
function sparkline(values) {
  const [low, high] = extent(values);
  const range = Math.max(high - low, Math.abs(high) / 2, Math.abs(low) / 2) || 1;
  const level = (value) => 50 - (100 * (value - (low + high) / 2)) / range || 0;
  const spot = (value, place) => `${((100 * place) / (values.length - 1 || 1)).toFixed(1)} ${level(value).toFixed(1)}`;
  return h(
    "svg.spark",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
    h("path", { d: `M${values.map(spot).join("L")}h0` }),
  );
}

function progressBar({ done_ratio: ratio }) {
  return (
    ratio != null && h("svg.bar", { "aria-hidden": "true" }, h("rect", { width: offset(100 * ratio), height: "100%" }))
  );
}

function emptyView() {
  const hint = (command, text) => [h("dt", null, h("code", null, command)), h("dd", null, text)];
  return h(
    "div.empty",
    null,
    h("h1", null, "No runs yet"),
    h("p", null, "A run appears here as soon as its log does. If you expected one, check the daemon's sources."),
    h(
      "dl.panel",
      null,
      hint("rollwatch run logs/", "Watch a file, a folder or a quoted glob. It need not exist yet."),
      hint("python -u train.py 2>&1 | tee logs/my-run.log", "Keep a trainer's console output where it is watched."),
      hint("rollwatch demo", "See three made-up runs, two of which go wrong."),
    ),
  );
}
