// A run's incidents: what was seen, what to check, and where to resume from.

const ENDING_WORDS = {
  recovered: "recovered",
  escalated: "escalated",
  run_ended: "open when the run ended",
  run_abandoned: "open when the log went quiet",
  run_restarted: "closed by a restart",
  rule_disabled: "rule switched off",
};
const PAST_INCIDENTS_LISTED = 3;

function incidentsView(run) {
  const standing = run.incidents.filter((incident) => isStanding(run, incident));
  standing.sort((a, b) => HEALTH_ORDER.indexOf(a.severity) - HEALTH_ORDER.indexOf(b.severity));
  const past = run.incidents.filter((incident) => !isStanding(run, incident)).reverse();
  const older = past.slice(PAST_INCIDENTS_LISTED);
  const notes = run.alerts.filter((alert) => alert.severity === "info");
  const fold = (name, summary, content) => h(`details.fold.${name}`, null, h("summary", null, summary), content);
  return h(
    "section.incidents",
    { "aria-label": "Incidents" },
    [...standing, ...past.slice(0, PAST_INCIDENTS_LISTED)].map((incident) => incidentView(run, incident)),
    older.length > 0 &&
      fold("older", counted(older.length, "older incident"), older.map((incident) => incidentView(run, incident))),
    notes.length > 0 &&
      fold(
        "notes",
        `${counted(notes.length, "note")}: ${[...new Set(notes.map((note) => note.rule))].join(", ")}`,
        h("dl.findings", null, notes.map((note) => finding(note.rule, `${note.message} ${note.advice}`))),
      ),
  );
}

function incidentView(run, incident) {
  const members = run.alerts.filter((alert) => alert.incident === incident.number);
  const lead = members.find((alert) => alert.message === incident.headline);
  const { checkpoint, ending } = incident;
  const facts = [
    `#${incident.number}`,
    incident.rule,
    incident.step != null && `detected at step ${whole(incident.step)}`,
    run.attempts > 1 && `attempt ${incident.attempt}`,
    isLive && incident.opened_at && ago(incident.opened_at),
    ending ? (ENDING_WORDS[ending] ?? spaced(ending)) : "firing",
  ];
  const standing = isStanding(run, incident);
  const consequence = (alert) =>
    finding(alert.rule, alert.message, alert.ending === "recovered" && !ending && h("span.soft", null, " Recovered."));
  return h(
    "details.incident",
    { key: incident.number, class: `${incident.severity} ${standing ? "standing" : "past"}`, open: standing },
    h(
      "summary",
      null,
      levelIcon(incident.severity),
      h("span.headline", null, incident.headline),
      h("span.soft", null, facts.filter(Boolean).join(" · ")),
    ),
    h(
      "div.account",
      null,
      h("dl.findings", null, members.filter((alert) => alert !== lead).map(consequence)),
      h(
        "dl.findings",
        null,
        lead && finding("What to do", withCode(lead.advice)),
        checkpoint && finding("Checkpoint before", checkpointView(checkpoint)),
        incident.sample != null && finding("Sample", completion(incident.sample)),
      ),
    ),
  );
}

/** Advice puts commands in backticks. */
function withCode(advice) {
  return advice.split(/`([^`]+)`/).map((part, place) => (place % 2 ? h("code", null, part) : part));
}
