// Where incidents fall on the step axis.

/** As the daemon's verdict has it: the end of a failed run does not put it right. */
function isStanding(run, finding) {
  return finding.attempt === run.attempts && [null, "run_ended", "run_abandoned"].includes(finding.ending);
}

/** `to` is Infinity while the incident stands, and equals `from` where its length is unknown or means nothing. */
function incidentMarks(run) {
  return run.incidents
    .filter((incident) => incident.rule !== "job_failed" && (incident.onset_step ?? incident.step) != null)
    .map((incident) => {
      const from = incident.onset_step ?? incident.step;
      const standing = isStanding(run, incident);
      const to = incident.onset_step == null ? from : standing ? Infinity : (recoveryStep(run, incident) ?? from);
      return { incident, from, to, standing };
    });
}

/** Alerts end at a record, not at a step. Within one attempt, steps are evenly spaced over records. */
function recoveryStep(run, incident) {
  const recordsSince = run.train_records - incident.record;
  if (incident.attempt !== run.attempts || incident.step == null || recordsSince <= 0) return null;
  const members = run.alerts.filter((alert) => alert.incident === incident.number);
  const ended = Math.max(incident.record, ...members.map((alert) => alert.ended_record));
  return incident.step + ((ended - incident.record) * (run.step - incident.step)) / recordsSince;
}
