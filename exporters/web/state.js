// All that the page knows. Views are functions of it, and every change goes through `update`.

const HEALTH_ORDER = ["critical", "warning", "unknown", "ok"];
const report = document.getElementById("report");
const isLive = report === null;

const state = {
  runs: isLive ? null : JSON.parse(report.textContent), // worst first; null until the daemon first answers
  detailed: null, // the open run, with its series
  jobs: [],
  fault: null, // why the last poll failed
  notReady: null, // the daemon's own word on why it is not ready
  answeredAt: null,
  clockOffsetSeconds: 0,

  openName: null,
  search: "",
  health: null,
  onlyRunning: false,
  smooth: false,
  ...freshChartState(),
};

/** What belongs to one run's charts, and is dropped when another run opens. */
function freshChartState() {
  return { hoverStep: null, dragFrom: null, zoom: null, isolated: {}, logScale: {} };
}

let pendingFrame = null;

function update(changes) {
  Object.assign(state, changes);
  cancelAnimationFrame(pendingFrame);
  // A hidden tab gets no frames, yet its title and icon must keep up.
  if (document.hidden) draw();
  else pendingFrame = requestAnimationFrame(draw);
}

/** By the daemon's clock, since the times that it gives are. */
function ago(time) {
  const seconds = Date.now() / 1000 + state.clockOffsetSeconds - time;
  return seconds < 5 ? "just now" : `${duration(seconds)} ago`;
}

function shownRuns() {
  const words = state.search.toLowerCase().split(/\s+/);
  return state.runs.filter((run) => {
    if ((state.health && run.health !== state.health) || (state.onlyRunning && run.state !== "running")) return false;
    const rules = run.incidents.flatMap((incident) => incident.rules);
    const text = [run.name, stateWord(run), run.verdict, ...rules, ...run.formats].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
}

function countWith(health) {
  return state.runs.filter((run) => run.health === health).length;
}

/** A report cannot know that a run is still going, only that its log has no end. */
function stateWord(run) {
  if (run.state !== "running") return run.state;
  if (!isLive) return "unfinished";
  return run.alerts.some((alert) => alert.rule === "stall" && alert.status === "firing") ? "stalled" : "running";
}
