// The documents that views read, from whichever source this page has, and how fresh they are.

import { faultText, liveSource } from "./live.js";
import { resource } from "./resources.js";
import { report, savedSource } from "./saved.js";
import { duration } from "./wording.js";

const POLL_MS = 2000;
const SLOW_POLL_MS = 10000;
const HIDDEN_POLL_MS = 15000;
const LONGEST_POLL_MS = 30000;
const LATE_MS = 3000;

export const isLive = report === null;
export const source = isLive ? liveSource : savedSource;

/** A daemon that is slow to answer is asked less often: watching logs is its first job. */
function polled(every) {
  const pause = (taken) => Math.max(document.hidden ? HIDDEN_POLL_MS : every, Math.min(4 * taken, LONGEST_POLL_MS));
  return isLive ? { pause } : {};
}

const overviewResource = () => resource("overview", source.overview, polled(POLL_MS));

export const useOverview = () => overviewResource().value;
export const useRun = (name) => resource(`run/${name}`, () => source.run(name), polled(POLL_MS));
export const useSweep = () => resource("sweep", source.sweep, polled(SLOW_POLL_MS));

/** Samples are asked for again only when more have been kept, and never while someone reads an older page. */
export function useSamples(name, query, version) {
  const id = `samples/${JSON.stringify([name, query])}`;
  return resource(id, () => source.samples(name, query), { ...polled(SLOW_POLL_MS), version: query.skip || version });
}

export function useComparison(names) {
  return resource(`compare/${JSON.stringify(names)}`, () => source.compare(names), polled(SLOW_POLL_MS));
}

/** The overview of a slow daemon is seldom asked for, so this finds out that it has died. */
function heartbeat() {
  const beat = () =>
    source.heartbeat().catch((error) => {
      // Whatever answers next may be another process, so the page stays grey until that has given an overview.
      Object.assign(overviewResource(), { error, isDue: true });
    });
  return resource("heartbeat", beat, { pause: () => (document.hidden ? HIDDEN_POLL_MS : POLL_MS) });
}

/** `fault` says why what is on the page cannot be trusted to be current. */
export function connection() {
  const overview = overviewResource();
  const { error, answeredAt } = overview;
  const asked = isLive && answeredAt ? [overview, heartbeat()] : [overview];
  const isLate =
    asked.length > 1 && asked.some((one) => one.waitingSince && performance.now() - one.waitingSince > LATE_MS);
  return {
    fault: error ? faultText(error) : isLate ? "The daemon is not answering." : null,
    isLockedOut: error?.status === 401,
    ageSeconds: answeredAt ? (performance.now() - answeredAt) / 1000 : null,
  };
}

/** Whether this answer is at least as new as the overview. */
export function isAsNewAsTheOverview({ error, answeredAt }) {
  return !error && answeredAt >= overviewResource().answeredAt;
}

/** By the daemon's clock, since the times that it gives are. */
export function now() {
  return useOverview().now + connection().ageSeconds;
}

export function ago(time) {
  const seconds = now() - time;
  return seconds < 5 ? "just now" : `${duration(seconds)} ago`;
}
