// One run: its verdict, then the evidence. On a wide screen the other runs stay in sight beside it.

import { actionButtons, actionsView } from "./actions.js";
import { address, linkTo } from "./address.js";
import { answersView, samplesView } from "./answers.js";
import { h } from "./dom.js";
import { comparisonsView, settingsView } from "./evidence.js";
import { ago, isLive, useRun } from "./feed.js";
import { filtered, searchBox, showAllButton } from "./filter.js";
import { crashView, incidentsView } from "./incidents.js";
import { failedJobsView, jobsView } from "./jobs.js";
import { flagsView } from "./overview.js";
import { badge, checkpointView, finding, levelIcon, section, waitingView } from "./parts.js";
import { signalsView } from "./signals.js";
import { dotted, spaced, whole } from "./wording.js";

const RAIL_ENTRIES = 100;
const PHASES_SHOWN = 6;

export function runPage(overview) {
  const card = overview.cards.find(({ name }) => name === address.run);
  const main = card ? runView(card, overview) : missingRunView();
  return h("div.run-page", null, overview.cards.length > 1 && railView(overview.cards), main);
}

function railView(cards) {
  const entry = ({ name, health, verdict }) =>
    h(
      "a",
      {
        key: name,
        href: linkTo({ run: name }),
        title: `${name}: ${verdict}`,
        "aria-current": name === address.run && "page",
      },
      levelIcon(health),
      h("span", null, name),
    );
  const shown = filtered(cards);
  const open = shown.findIndex(({ name }) => name === address.run);
  const start = Math.max(Math.min(open - RAIL_ENTRIES / 2, shown.length - RAIL_ENTRIES), 0);
  const more = (count, where) => count > 0 && h("a.soft", { key: where, href: linkTo() }, `${whole(count)} more`);
  return h(
    "nav.rail",
    { "aria-label": "Runs" },
    searchBox(),
    more(start, "above"),
    shown.slice(start, start + RAIL_ENTRIES).map(entry),
    more(shown.length - start - RAIL_ENTRIES, "below"),
    cards.length > shown.length && showAllButton(`Show ${whole(cards.length - shown.length)} filtered out`),
  );
}

function missingRunView() {
  const back = h("a", { href: linkTo() }, "See all runs");
  return h("main.empty", null, h("h1", { tabindex: -1 }, `No run is named ${address.run}`), h("p", null, back));
}

function runView(listed, overview) {
  const loading = useRun(listed.name);
  const page = loading.value;
  const card = page && !loading.error ? page.card : listed;
  const jobs = overview.jobs.filter(({ job }) => job.run === card.name);
  const incidentSaysIt = page?.run.incidents.some(
    (one) => page.episodes[one.number].is_standing && one.headline === card.verdict,
  );
  return h(
    "main.run",
    { key: card.name },
    h(
      "div.title",
      null,
      h("h1", { tabindex: -1 }, card.name),
      badge(card.health),
      flagsView(card),
      isLive && page && actionButtons(page),
    ),
    h("p.facts", null, factsOf(card, page?.run)),
    !incidentSaysIt && h("p.verdict", null, card.verdict),
    card.learning && h("p.learning", null, card.learning),
    page?.run.phases && h("p.soft.phases", null, `Where a step's time goes: ${sharesOf(page.run.phases)}.`),
    (!page || loading.error) && waitingView(loading),
    page && [
      isLive && actionsView(page),
      incidentsView(page),
      failedJobsView(jobs, overview.now),
      crashView(page.run.crash),
      answersView(page.run.answers),
      signalsView(page),
      samplesView(page),
      comparisonsView(page.comparisons),
      jobsView(jobs),
      logView(page.run),
      settingsView(page.settings),
    ],
  );
}

function factsOf(card, run) {
  return dotted(
    card.state,
    run?.step != null && `step ${card.step}`,
    card.time_left,
    run?.attempts > 1 && `attempt ${run.attempts}`,
    card.last_event_at && `last output ${ago(card.last_event_at)}`,
  );
}

function sharesOf(phases) {
  return Object.entries(phases)
    .slice(0, PHASES_SHOWN)
    .map(([phase, share]) => `${phase} ${Math.round(100 * share)}%`)
    .join(", ");
}

function logView(run) {
  const { totals } = run;
  const tally = (counts) =>
    Object.entries(counts ?? {})
      .map(([name, count]) => `${whole(count)} ${name}`)
      .join(", ");
  const shortAnswers = { "one-token": totals.one_token, "bracket + EOS": totals.paren_then_eos };
  const facts = {
    Source: run.source && h("code.path", null, (run.sources ?? [run.source]).join(", ")),
    Format: run.formats.join(", "),
    Records: tally({ training: run.train_records, validation: run.validation_records }),
    "Time range": run.time_range?.join(" to "),
    "Resume from": run.resume_from && checkpointView(run.resume_from),
    "Routed on rank 0": tally(totals.routing),
    "Routed on all ranks": tally(totals.routing_all_ranks),
    Probes: totals.probes && `${whole(totals.probes)}, with ${tally(shortAnswers)} answers`,
    Skipped: spaced(tally(run.skipped)),
  };
  const rows = Object.entries(facts).map(([term, fact]) => (fact ? finding(term, fact) : null));
  return section("log", "Log", null, h("dl.findings.panel", null, rows));
}
