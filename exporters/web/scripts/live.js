// The source of the live page: the daemon.

import { forgetSecret, keptSecret } from "./secret.js";

const TIMEOUT_MS = 10000;
const SLOW_TIMEOUT_MS = 120000; // for what reads whole histories, or waits while a password is typed
const BATCH_VALUES = 200000;
const BATCH_KEYS = 20;

class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const liveSource = {
  overview: () => get("page/overview"),
  heartbeat: async () => refuseUnlessOk(await request("healthz", {}, TIMEOUT_MS)),
  run: (name) => get("page/run", [["name", name]], SLOW_TIMEOUT_MS).catch(nullIfGone),
  sweep: () => get("page/sweep", [], SLOW_TIMEOUT_MS),
  samples: (name, query) => get("page/samples", Object.entries({ name, ...query }), SLOW_TIMEOUT_MS),

  compare(names) {
    const query = names.map((name) => ["name", name]);
    return get("page/compare", query, SLOW_TIMEOUT_MS);
  },

  /** `range` has the `from`, `to` and `points` of /api/series, and `size` is about how many values it holds. */
  series(name, key, asLogged, range, size) {
    const query = Object.entries({ name, ...range, ...(asLogged && { logged: 1 }) });
    return new Promise((resolve, reject) => {
      queue.push({ query, key, size, resolve, reject, isThinned: "points" in range });
      if (queue.length === 1) queueMicrotask(drain);
    });
  },
};

const queue = [];

/** One request at a time, so that a long run's charts fill in from the top and never crowd out the overview. */
async function drain() {
  while (queue.length) {
    const [{ query, size }] = queue;
    const alike = queue.filter((wish) => String(wish.query) === String(query));
    const batch = alike.slice(0, Math.min(Math.ceil(BATCH_VALUES / (size + 1)), BATCH_KEYS));
    try {
      const { series } = await get("api/series", [...query, ...batch.map(({ key }) => ["key", key])], SLOW_TIMEOUT_MS);
      for (const { key, resolve, isThinned } of batch) resolve({ curves: series[key], isThinned });
    } catch (error) {
      for (const { reject } of batch) reject(error);
    }
    for (const wish of batch) queue.splice(queue.indexOf(wish), 1);
  }
}

/** Without a secret of its own, the page relies on the browser to add the password that it was given. */
export async function post(route, body) {
  const secret = keptSecret();
  const headers = { ...(secret && bearing(secret)), "Content-Type": "application/json", "X-Rollwatch-Page": "1" };
  const response = await request(`page/${route}`, { method: "POST", headers, body: JSON.stringify(body) }, TIMEOUT_MS);
  if (!response.ok) throw new Refusal((await response.text()).trim(), response.status);
  return response.json();
}

/** The header that gives a secret. A header holds bytes, and a token may hold any letter. */
function bearing(secret) {
  return { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(secret))}` };
}

let hasBeenAnswered = false;
let lockout = null; // asking again with nothing new would only bring the browser's password box back

async function get(path, query = [], timeout = TIMEOUT_MS) {
  const secret = keptSecret();
  if (lockout && !secret) throw lockout;
  const response = await request(
    query.length ? `${path}?${new URLSearchParams(query)}` : path,
    secret ? { headers: bearing(secret) } : {},
    hasBeenAnswered ? timeout : SLOW_TIMEOUT_MS,
  );
  const { status } = response;
  if (status === 401 && secret) {
    if (keptSecret() === secret) forgetSecret();
    return get(path, query, timeout); // the browser may know a password that is right
  }
  hasBeenAnswered = true;
  lockout = status === 401 ? new Refusal(await howToGetIn(response), status) : null;
  if (lockout) throw lockout;
  await refuseUnlessOk(response);
  return response.json();
}

async function refuseUnlessOk(response) {
  const { ok, status, headers } = response;
  const isRestoring = status === 503 && headers.get("Content-Type")?.startsWith("text/plain");
  if (isRestoring) throw new Refusal((await response.text()).trim(), status);
  if (!ok) throw new Refusal(`The daemon's address answers with HTTP ${status}.`, status);
}

/** The daemon's own words, since it knows its state folder. A proxy's refusal is a whole page. */
async function howToGetIn(response) {
  const isTheDaemons = response.headers.get("WWW-Authenticate")?.includes('realm="rollwatch');
  return isTheDaemons ? (await response.text()).trim() : "A password is needed: reload, and give it.";
}

function request(path, options, timeout) {
  // Not a bare relative URL: fetch refuses one if the page was opened as http://user:token@host/.
  const url = new URL(path, location.origin + location.pathname);
  return fetch(url, { ...options, signal: AbortSignal.timeout(timeout) });
}

function nullIfGone(error) {
  if (error.status === 404) return null;
  throw error;
}

export function faultText(error) {
  if (error instanceof Refusal) return error.message;
  if (error instanceof SyntaxError) return "Something other than the daemon answers at its address.";
  return error.name === "TimeoutError" ? "The daemon is not answering." : "Cannot reach the daemon.";
}
