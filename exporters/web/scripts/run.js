// One run: what is wrong and what to do, then the evidence, then everything else. On a wide screen the other runs
// stay in sight beside it.

import { address, linkTo } from "./address.js";
import { answersView, samplesView } from "./answers.js";
import { h } from "./dom.js";
import { evaluationsView, settingsView } from "./evidence.js";
import { ago, isAsNewAsTheOverview, isLive, useRun } from "./feed.js";
import { filtered, searchBox, showAllButton } from "./filter.js";
import { incidentsView, notesView } from "./incidents.js";
import { failedJobsView, jobsView } from "./jobs.js";
import { muteControls, muteText } from "./mutes.js";
import { flagsView } from "./overview.js";
import { badge, checkpointView, finding, levelIcon, outdatedView, section, waitingView } from "./parts.js";
import { signalsView } from "./signals.js";
import { dotted, spaced, whole } from "./wording.js";

const RAIL_ENTRIES = 100;
const PHASES_SHOWN = 6;
const LEAST_SHARE = 0.005; // any less reads as 0%

export function runPageView(overview) {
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
  const card = page && isAsNewAsTheOverview(loading) ? page.card : listed;
  const muting = isLive && muteControls([card]);
  const jobs = overview.jobs.filter(({ job }) => job.run === card.name);
  // A verdict that the incidents have yet to catch up with is shown by itself.
  const incidentSaysIt =
    page?.card.health === card.health &&
    page.run.incidents.some((one) => page.details[one.number].is_standing && one.headline === page.card.verdict);
  return h(
    "main.run",
    { key: card.name },
    h(
      "div.title",
      null,
      h("h1", { tabindex: -1 }, card.name),
      badge(card.health),
      flagsView(card),
      isLive && h("div.actions", null, muting.buttons),
    ),
    h("p.facts", null, factsOf(card, page?.run)),
    page?.run.mutes?.length > 0 && h("p.mutes", null, page.run.mutes.map(muteText)),
    muting?.forms,
    !incidentSaysIt && h("p.verdict", null, card.verdict),
    page ? outdatedView(loading) : waitingView(loading),
    page && incidentsView(page, jobs),
    failedJobsView(jobs.filter((one) => !one.incident)),
    card.learning && h("p.learning", null, card.learning),
    page && [
      notesView(page.run),
      answersView(page.run.answers),
      signalsView(page),
      samplesView(page),
      evaluationsView(page.comparisons),
      jobsView(jobs.filter((one) => !one.incident && !one.needs_attention)),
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
    .filter(([, share]) => share >= LEAST_SHARE)
    .slice(0, PHASES_SHOWN)
    .map(([phase, share]) => `${phase} ${Math.round(100 * share)}%`)
    .join(", ");
}

function logView(run) {
  const { totals } = run;
  const tally = (counts) =>
    Object.entries(counts ?? {})
      .filter(([, count]) => count)
      .map(([name, count]) => `${whole(count)} ${name}`)
      .join(", ");
  const shortAnswers = { "one-token": totals.one_token, "bracket + EOS": totals.paren_then_eos };
  const facts = {
    Source: run.source && h("code.path", null, (run.sources ?? [run.source]).join(", ")),
    Format: run.formats.join(", "),
    Records: tally({ training: run.train_records, validation: run.validation_records }),
    "Time range": run.time_range?.join(" to "),
    "A step's time": run.phases && h("span.phases", null, sharesOf(run.phases)),
    "Resume from": run.resume_from && checkpointView(run.resume_from),
    "Routed on rank 0": tally(totals.routing),
    "Routed on all ranks": tally(totals.routing_all_ranks),
    Probes: totals.probes && `${whole(totals.probes)}, with ${tally(shortAnswers) || "no one-token"} answers`,
    Skipped: spaced(tally(run.skipped)),
  };
  const rows = Object.entries(facts).map(([term, fact]) => (fact ? finding(term, fact) : null));
  return section("log", "Log", null, h("dl.findings.panel", null, rows));
}
