// A run's incidents: what was seen, what to check, and where to resume from.

import { amend } from "./address.js";
import { h } from "./dom.js";
import { ago, isLive } from "./feed.js";
import { checkpointView, completion, finding, fold, HEALTH_ORDER, levelIcon, logText, section } from "./parts.js";
import { counted, dotted, whole } from "./wording.js";

const PAST_INCIDENTS_LISTED = 3;
const STEPS_AROUND = 20;

export function incidentsView(page) {
  const { run, episodes } = page;
  const standing = run.incidents.filter((incident) => episodes[incident.number].is_standing);
  standing.sort((a, b) => HEALTH_ORDER.indexOf(a.severity) - HEALTH_ORDER.indexOf(b.severity));
  const past = run.incidents.filter((incident) => !standing.includes(incident)).reverse();
  const older = past.slice(PAST_INCIDENTS_LISTED);
  const notes = run.alerts.filter((alert) => alert.severity === "info");
  const view = (incident) => incidentView(page, incident);
  return h(
    "section.incidents",
    { "aria-label": "Incidents" },
    [...standing, ...past.slice(0, PAST_INCIDENTS_LISTED)].map(view),
    older.length > 0 && fold("older", counted(older.length, "older incident"), older.map(view)),
    notes.length > 0 &&
      fold(
        "notes",
        `${counted(notes.length, "note")}: ${[...new Set(notes.map((note) => note.rule))].join(", ")}`,
        h(
          "dl.findings",
          null,
          notes.map((note) => finding(note.rule, `${note.message} ${note.advice}`)),
        ),
      ),
  );
}

function incidentView({ run, episodes }, incident) {
  const episode = episodes[incident.number];
  const members = run.alerts.filter((alert) => alert.incident === incident.number);
  const lead = members.find((alert) => alert.message === incident.headline);
  const facts = dotted(
    `#${incident.number}`,
    incident.rule,
    incident.step != null && `detected at step ${whole(incident.step)}`,
    run.attempts > 1 && `attempt ${incident.attempt}`,
    isLive && incident.opened_at && ago(incident.opened_at),
    episode.status,
    incident.acknowledged_at && (incident.is_false_alarm ? "marked a false alarm" : "acknowledged"),
  );
  const consequence = (alert) => {
    const hasRecoveredAlone = alert.ending === "recovered" && !incident.ending;
    return finding(alert.rule, alert.message, hasRecoveredAlone && h("span.soft", null, " Recovered."));
  };
  const zoom = `${Math.max(episode.from_step - STEPS_AROUND, 0)}-${Math.min(incident.step + STEPS_AROUND, Math.max(run.step, episode.to_step))}`;
  const zoomButton = h("button.link", { type: "button", onclick: () => amend({ zoom }) }, "Zoom to the onset");
  return h(
    "details.incident",
    {
      key: incident.number,
      class: `${incident.severity} ${episode.is_standing ? "standing" : "past"}`,
      open: episode.is_standing,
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
      h("dl.findings", null, members.filter((alert) => alert !== lead).map(consequence)),
      h(
        "dl.findings",
        null,
        lead && finding("What to do", withCode(lead.advice)),
        incident.checkpoint && finding("Checkpoint before", checkpointView(incident.checkpoint)),
        incident.sample != null && finding("Sample", completion(incident.sample)),
        incident.note && finding("Note", incident.note),
        incident.onset_step != null && finding("Charts", zoomButton),
      ),
    ),
  );
}

/** Advice puts commands in backticks. */
function withCode(advice) {
  return advice.split(/`([^`]+)`/).map((part, place) => (place % 2 ? h("code", null, part) : part));
}

export function crashView(crash) {
  if (!crash) return null;
  const part = (title, text) => text && h("div", null, h("h3", null, title), logText(text));
  return section(
    "crash",
    "Crash",
    h("span.soft", null, dotted(crash.where, crash.rank != null && `rank ${crash.rank}`)),
    h("div.panel", null, part("Traceback", crash.traceback), part("The log's last lines", crash.last_lines.join("\n"))),
  );
}
