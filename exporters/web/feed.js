// Polls the daemon. A failed poll keeps the last data and records why, and the page then shows it as stale.

const POLL_MS = 2000;
const HIDDEN_POLL_MS = 15000;
const LONGEST_POLL_MS = 30000;
const TIMEOUT_MS = 10000;

let pollTimer = null;
let latestPoll = 0;

class Refusal extends Error {}

async function poll() {
  clearTimeout(pollTimer);
  const [number, startedAt] = [++latestPoll, performance.now()];
  const changes = await fetchAll().catch((error) => ({ fault: faultText(error) }));
  if (number !== latestPoll) return; // opening a run has started a newer poll
  // A daemon that is slow to answer is asked less often: watching logs is its first job.
  const paced = changes.fault ? 0 : Math.min(4 * (performance.now() - startedAt), LONGEST_POLL_MS);
  pollTimer = setTimeout(poll, Math.max(document.hidden ? HIDDEN_POLL_MS : POLL_MS, paced));
  update(changes);
}

async function fetchAll() {
  const name = state.openName;
  const [readiness, { runs }, { jobs }, opened] = await Promise.all([
    request("readyz"),
    requestJson("api/runs"),
    requestJson("api/jobs"),
    name == null ? null : requestJson(`api/runs?${new URLSearchParams({ name, detail: 1 })}`),
  ]);
  const readinessText = (await readiness.text()).trim();
  const daemonTime = Date.parse(readiness.headers.get("Date"));
  return {
    runs,
    jobs,
    detailed: opened?.runs[0] ?? null,
    notReady: readiness.status === 503 ? readinessText : null,
    fault: null,
    answeredAt: Date.now(),
    clockOffsetSeconds: (daemonTime - Date.now()) / 1000 || 0,
  };
}

function request(path) {
  // Not a bare relative URL: fetch refuses one if the page was opened as http://user:token@host/.
  return fetch(new URL(path, location.origin + location.pathname), { signal: AbortSignal.timeout(TIMEOUT_MS) });
}

async function requestJson(path) {
  const response = await request(path);
  if (response.status === 401) throw new Refusal("The daemon wants a token: reload, and give it as the password.");
  if (!response.ok) throw new Refusal(`The daemon's address answers with HTTP ${response.status}.`);
  return response.json();
}

function faultText(error) {
  if (error instanceof Refusal) return error.message;
  if (error instanceof SyntaxError) return "Something other than the daemon answers at its address.";
  return error.name === "TimeoutError" ? "The daemon is not answering." : "Cannot reach the daemon.";
}
