// A view asks for what it needs each time that it is drawn, and gets the last answer while a newer one is on its way.

import { update } from "./state.js";

const resources = new Map();
let asked = new Set();

/**
 * Gives `{value, error, answeredAt, waitingSince}`. `load` gets the last value. It is called again `pause(ms taken)`
 * after each answer, unless a `version` is given and has not changed. With no `pause` it is called once.
 */
export function resource(id, load, { pause, version } = {}) {
  if (!resources.has(id)) resources.set(id, { isDue: true });
  const entry = resources.get(id);
  const isCurrent = version !== undefined && version === entry.version;
  if (!entry.waitingSince && !isCurrent && entry.isDue) refresh(entry, load, pause, version);
  asked.add(id);
  return entry;
}

async function refresh(entry, load, pause, version) {
  entry.waitingSince = performance.now();
  try {
    Object.assign(entry, { value: await load(entry.value), error: null, answeredAt: performance.now(), version });
  } catch (error) {
    entry.error = error;
  }
  const taken = entry.error ? 0 : performance.now() - entry.waitingSince;
  clearTimeout(entry.timer);
  const timer = pause && setTimeout(() => makeDue(entry), pause(taken));
  Object.assign(entry, { waitingSince: null, isDue: false, timer });
  update();
}

function makeDue(entry) {
  entry.isDue = true;
  update();
}

/** After a change, or when a hidden tab is shown again. */
export function refreshAll() {
  for (const entry of resources.values()) if (entry.timer) entry.isDue = true;
  update();
}

export function forgetUnasked() {
  for (const id of resources.keys()) if (!asked.has(id)) resources.delete(id);
  asked = new Set();
}
