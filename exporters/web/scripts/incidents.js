// A run's incidents. Each says what is wrong and what to do, and then gives its evidence.

import { acknowledgingView, isBeingAcknowledged } from "./acknowledging.js";
import { amend } from "./address.js";
import { h } from "./dom.js";
import { ago, isLive } from "./feed.js";
import { jobView } from "./jobs.js";
import { actionView, checkpointView, completion, finding, fold, HEALTH_ORDER, levelIcon, logText } from "./parts.js";
import { counted, dotted, whole } from "./wording.js";

const PAST_INCIDENTS_LISTED = 3;
const STEPS_AROUND = 20;
const HALTS = ["stall", "crash"];

export function incidentsView(page, jobs) {
  const { run, details } = page;
  const standing = run.incidents.filter((incident) => details[incident.number].is_standing);
  standing.sort((a, b) => HEALTH_ORDER.indexOf(a.severity) - HEALTH_ORDER.indexOf(b.severity));
  const past = run.incidents.filter((incident) => !standing.includes(incident)).reverse();
  const older = past.slice(PAST_INCIDENTS_LISTED);
  const view = (incident) =>
    incidentView(
      page,
      incident,
      jobs.filter((one) => one.incident?.[0] === incident.number),
    );
  return h(
    "section.incidents",
    { "aria-label": "Incidents" },
    [...standing, ...past.slice(0, PAST_INCIDENTS_LISTED)].map(view),
    older.length > 0 && fold("older", counted(older.length, "older incident"), older.map(view)),
  );
}

/** The alerts that are no cause for alarm. */
export function notesView(run) {
  const notes = run.alerts.filter((alert) => alert.severity === "info");
  const title = `${counted(notes.length, "note")}: ${[...new Set(notes.map((note) => note.rule))].join(", ")}`;
  const rows = notes.map((note) => finding(note.rule, `${note.message} ${note.advice}`));
  return notes.length > 0 && fold("notes", title, h("dl.findings", null, rows));
}

function incidentView(page, incident, jobs) {
  const { run, details } = page;
  const detail = details[incident.number];
  const members = run.alerts.filter((alert) => alert.incident === incident.number);
  const lead = members.find((alert) => alert.message === incident.headline);
  const halt = detail.action === "restart" && members.find((alert) => HALTS.includes(alert.rule) && !alert.ending);
  // A stall that follows other trouble does not lead the incident, yet it is the reason to restart.
  const advice = halt && lead && halt !== lead ? `${halt.advice} ${lead.advice}` : lead?.advice;
  const facts = dotted(
    `#${incident.number}`,
    incident.rule,
    incident.step != null && `detected at step ${whole(incident.step)}`,
    run.attempts > 1 && `attempt ${incident.attempt}`,
    detail.trouble_at && isLive && ago(detail.trouble_at),
    detail.status,
    incident.acknowledged_at && (incident.is_false_alarm ? "marked a false alarm" : "acknowledged"),
  );
  const consequence = (alert) => {
    const hasRecoveredAlone = alert.ending === "recovered" && !incident.ending;
    return finding(alert.rule, alert.message, hasRecoveredAlone && h("span.soft", null, " Recovered."));
  };
  return h(
    "details.incident",
    {
      key: incident.number,
      class: `${incident.severity} ${detail.is_standing ? "standing" : "past"}`,
      open: detail.is_standing || isBeingAcknowledged(incident),
    },
    h(
      "summary",
      null,
      levelIcon(incident.severity),
      h("span.headline", null, incident.headline),
      h("span.soft", null, facts),
    ),
    h(
      "div.account",
      null,
      h(
        "dl.findings.advice",
        null,
        lead && finding("What to do", actionView(detail.action, incident.severity), withCode(advice)),
        incident.checkpoint && finding("Checkpoint before", checkpointView(incident.checkpoint)),
        incident.note && finding("Note", incident.note),
      ),
      isLive && acknowledgingView(run, incident, detail.is_standing),
      h(
        "dl.findings.evidence",
        null,
        members.filter((alert) => alert !== lead).map(consequence),
        incident.sample != null && finding("Sample", completion(incident.sample)),
        incident.onset_step != null && finding("Charts", onsetView(run, incident, detail)),
      ),
      crashView(incident.crash),
      jobs.length > 0 &&
        h(
          "div.panel",
          null,
          jobs.map((job) => jobView(job, { isInIncident: true })),
        ),
    ),
  );
}

function onsetView(run, { onset_step: firstSign, step: detected }, { from_step: onset, to_step: end }) {
  const from = Math.max(Math.min(firstSign, onset) - STEPS_AROUND, 0);
  const to = Math.min(Math.max(detected, onset) + STEPS_AROUND, Math.max(run.step, end));
  const onclick = () => {
    amend({ zoom: `${from}-${to}`, attempt: null });
    document.querySelector("section.signals")?.scrollIntoView();
  };
  return [
    h("button.link", { type: "button", onclick }, "Zoom to the onset"),
    firstSign < onset &&
      h("span.soft", null, ` The mark is at step ${whole(onset)}, and the first sign was at step ${whole(firstSign)}.`),
  ];
}

/** Advice puts commands in backticks. */
function withCode(advice) {
  return advice.split(/`([^`]+)`/).map((part, place) => (place % 2 ? h("code", null, part) : part));
}

function crashView(crash) {
  if (!crash) return null;
  const part = (title, text) => text && h("div", null, h("h3", null, title), logText(text));
  const title = dotted("Traceback", crash.where, crash.rank != null && `rank ${crash.rank}`);
  return h("div.crash", null, part(title, crash.traceback), part("The log's last lines", crash.last_lines.join("\n")));
}
