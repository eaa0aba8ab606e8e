// One key of one run, kept whole and exact in the page, and brought up to date by its tail alone.

import { chosenAttempt, zoomed } from "./address.js";
import { isLive, source } from "./feed.js";
import { resource } from "./resources.js";

const EXACT_RECORDS = 200000; // a view of more than this is drawn from the extremes
const THINNED_POINTS = 20000;
const TAIL_STEPS = 500; // a second log may still add to these
const PAUSE_MS = 1000;
const THINNED_PAUSE_MS = 30000;

/** A resource of `{curves, isThinned}`. `page` is a run's document. */
export function useSeries(page, key, asLogged) {
  const { run } = page;
  if (!isLive) return resource(JSON.stringify([run.name, key, asLogged]), () => source.series(run.name, key, asLogged));
  const range = rangeOf(page);
  const lineage = JSON.stringify([run.attempts, run.sources]);
  const load = async (last) => {
    const canExtend = last?.lineage === lineage && last.step <= run.step && !Object.keys(range).length;
    const from = canExtend ? last.step - TAIL_STEPS : 0;
    const fresh = await (from > 0
      ? source.series(run.name, key, asLogged, { from }, TAIL_STEPS)
      : source.series(run.name, key, asLogged, range, run.train_records));
    const curves = from > 0 ? extended(last.curves, fresh.curves, run.attempts, from) : fresh.curves;
    return { ...fresh, curves, lineage, step: run.step };
  };
  return resource(JSON.stringify([run.name, key, asLogged, range]), load, {
    version: JSON.stringify([lineage, run.train_records, run.validation_records, run.last_event_at]),
    pause: () => (run.train_records > EXACT_RECORDS ? THINNED_PAUSE_MS : PAUSE_MS),
  });
}

function rangeOf({ run, attempts }) {
  const zoom = zoomed();
  if (run.train_records <= EXACT_RECORDS) return {};
  const chosen = chosenAttempt(attempts);
  const isInZoom = (attempt) => zoom[0] < attempt.last_step && zoom[1] > attempt.first_step;
  if (!zoom || !(chosen ? [chosen] : attempts).some(isInZoom)) return { points: THINNED_POINTS };
  const [from, to] = zoom;
  const steps = attempts.reduce((sum, attempt) => sum + attempt.last_step - attempt.first_step + 1, 0);
  return (run.train_records * (to - from)) / steps <= EXACT_RECORDS
    ? { from, to }
    : { from, to, points: THINNED_POINTS };
}

function extended(curves, tails, attempt, from) {
  const [head, tail] = [curves, tails].map((all) => all.find((curve) => curve.attempt === attempt));
  if (!tail) return curves;
  const kept = (head?.steps.findLastIndex((step) => step < from) ?? -1) + 1;
  const joined = (field) => (head?.[field].slice(0, kept) ?? []).concat(tail[field]);
  return [...curves.filter((curve) => curve !== head), { attempt, steps: joined("steps"), values: joined("values") }];
}
