// The results of jobs, newest first.

const JOB_LEVELS = { ok: "ok", failed: "critical", could_not_check: "warning" };
const JOBS_LISTED = 10;

function jobsView(jobs) {
  if (!jobs.length) return null;
  const older = jobs.slice(JOBS_LISTED);
  const failures = older.filter((job) => job.status === "failed").length;
  const summary = counted(older.length, "older job") + (failures ? `, of which ${failures} failed` : "");
  return section(
    "jobs",
    "Jobs",
    null,
    h("div.panel", null, jobs.slice(0, JOBS_LISTED).map(jobView)),
    older.length > 0 && h("details.fold", null, h("summary", null, summary), h("div.panel", null, older.map(jobView))),
  );
}

function jobView(job) {
  const facts = [
    `${spaced(job.kind)} job`,
    `trigger: ${spaced(job.trigger)}`,
    counted(job.attempts, "attempt"),
    job.started_at && job.finished_at && `took ${duration(job.finished_at - job.started_at)}`,
    job.exit_status != null && `exit status ${job.exit_status}`,
  ];
  return h(
    "details.job",
    { key: job.id },
    h(
      "summary",
      null,
      badge(JOB_LEVELS[job.status] ?? "unknown", job.status === "ok" ? "done" : spaced(job.status)),
      h(
        "span.what",
        null,
        h("b", null, job.name),
        job.run != null && job.run !== state.openName && [" · ", h("a", { href: runLink(job.run) }, job.run)],
      ),
      h("span.summary", null, job.summary),
      h("span.soft", null, ago(job.finished_at ?? job.started_at ?? job.queued_at)),
    ),
    h("p.soft", null, facts.filter(Boolean).join(" · ")),
    job.output && h("pre", null, job.output),
  );
}
