// The results of jobs, newest first.

import { address, linkTo } from "./address.js";
import { h } from "./dom.js";
import { ago } from "./feed.js";
import { changeButton, formView } from "./forms.js";
import { post } from "./live.js";
import { badge, fold, logText, section } from "./parts.js";
import { counted, dotted, duration, spaced } from "./wording.js";

const JOB_LEVELS = { ok: "ok", failed: "critical", could_not_check: "warning" };
const JOBS_LISTED = 10;
const FAILURES_LISTED = 3;

export function jobsView(jobs) {
  if (!jobs.length) return null;
  return section("jobs", "Jobs", null, listView(jobs, JOBS_LISTED, "older job"));
}

export function failedJobsView(jobs) {
  const failed = jobs.filter((one) => one.needs_attention);
  if (!failed.length) return null;
  return section("failed-jobs", counted(failed.length, "failed job"), null, listView(failed, FAILURES_LISTED, "other"));
}

function listView(jobs, most, noun) {
  const views = jobs.map((one) => jobView(one));
  const rest = views.slice(most);
  const older = rest.length > 0 && fold("older", counted(rest.length, noun), h("div.panel", null, rest));
  return [h("div.panel", null, views.slice(0, most)), older];
}

/** Within its incident, a job needs no button of its own. */
export function jobView(shown, { isInIncident = false } = {}) {
  const { job, is_cut: isCut } = shown;
  const facts = dotted(
    `${spaced(job.kind)} job`,
    `trigger: ${spaced(job.trigger)}`,
    counted(job.attempts, "attempt"),
    job.started_at && job.finished_at && `took ${duration(job.finished_at - job.started_at)}`,
    job.exit_status != null && `exit status ${job.exit_status}`,
    shown.is_acknowledged && "acknowledged",
    isCut && "only the end of its output was kept",
  );
  return h(
    "details.job",
    { key: job.id, open: shown.needs_attention || isInIncident },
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
    h("div.job-facts", null, h("p.soft", null, facts), shown.is_failing && !isInIncident && acknowledgingView(shown)),
    job.output && logText(job.output),
  );
}

function acknowledgingView({ job, incident, is_acknowledged: undo }) {
  const [name, verb] = [`job ${job.id}`, undo ? "Undo" : "Acknowledge"];
  const send = () =>
    incident
      ? post("ack", { run: job.run, incident: incident[0], revision: incident[1], undo })
      : post("ack-job", { job: job.id, undo });
  return [changeButton(name, verb, send), formView(name, () => ({ verbs: [verb], send }))];
}
