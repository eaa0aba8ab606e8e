// The results of jobs, newest first.

import { address, linkTo } from "./address.js";
import { h } from "./dom.js";
import { ago } from "./feed.js";
import { badge, fold, logText, section } from "./parts.js";
import { counted, dotted, duration, spaced } from "./wording.js";

const JOB_LEVELS = { ok: "ok", failed: "critical", could_not_check: "warning" };
const JOBS_LISTED = 10;
const FAILURES_LISTED = 3;
const NEWS_SECONDS = 86400;

export function jobsView(jobs) {
  if (!jobs.length) return null;
  return section("jobs", "Jobs", null, listView(jobs, JOBS_LISTED, "older job"));
}

/** Those of the last day that failed, and have not been run again since. */
export function failedJobsView(jobs, now) {
  const isLatest = ({ name, run }, place) =>
    jobs.findIndex(({ job }) => job.name === name && job.run === run) === place;
  const failed = jobs.filter(
    ({ job }, place) => job.status === "failed" && now - job.finished_at < NEWS_SECONDS && isLatest(job, place),
  );
  if (!failed.length) return null;
  return section("failed-jobs", counted(failed.length, "failed job"), null, listView(failed, FAILURES_LISTED, "other"));
}

function listView(jobs, most, noun) {
  const [first, rest] = [jobs.slice(0, most), jobs.slice(most)].map((some) => h("div.panel", null, some.map(jobView)));
  return [first, jobs.length > most && fold("older", counted(jobs.length - most, noun), rest)];
}

function jobView({ job, is_cut: isCut }) {
  const facts = dotted(
    `${spaced(job.kind)} job`,
    `trigger: ${spaced(job.trigger)}`,
    counted(job.attempts, "attempt"),
    job.started_at && job.finished_at && `took ${duration(job.finished_at - job.started_at)}`,
    job.exit_status != null && `exit status ${job.exit_status}`,
    isCut && "only the end of its output was kept",
  );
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
        job.run != null && job.run !== address.run && [" · ", h("a", { href: linkTo({ run: job.run }) }, job.run)],
      ),
      h("span.summary", null, job.summary),
      h("span.soft", null, ago(job.finished_at ?? job.started_at ?? job.queued_at)),
    ),
    h("p.soft", null, facts),
    job.output && logText(job.output),
  );
}
