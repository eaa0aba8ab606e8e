// "Are my runs all right?": the answer in a sentence, then every run, worst first.

function overviewView() {
  if (!state.runs.length) return h("main.overview", null, emptyView(), jobsView(state.jobs));
  const runs = shownRuns();
  const headings = ["Health", "Run", "Verdict", "Reward", "Length", "Step", "State"];
  return h(
    "main.overview",
    null,
    h("div.lead", null, h("h1", null, state.fault && "Last known: ", fleetVerdict()), filtersView()),
    h(
      "div.runs.panel",
      null,
      h("div.headings", { "aria-hidden": "true" }, headings.map((heading) => h("span", null, heading))),
      runs.map(runRow),
      !runs.length && h("p.nothing", null, "No run matches. ", toggle(false, clearFilters, "Show all runs")),
    ),
    jobsView(state.jobs),
  );
}

function fleetVerdict() {
  const total = state.runs.length;
  const troubled = state.runs.filter((run) => run.health === "critical" || run.health === "warning");
  const outOf = (count) => (total === 1 ? "The run" : `${whole(count)} of ${whole(total)} runs`);
  if (troubled.length) {
    const running = isLive ? troubled.filter((run) => run.state === "running").length : 0;
    const isMixed = running > 0 && running < troubled.length;
    const aside = isMixed && h("span.soft", null, ` ${whole(running)} of them unfinished`);
    return [`${outOf(troubled.length)} ${troubled.length === 1 ? "needs" : "need"} attention`, aside];
  }
  if (countWith("unknown")) return `${outOf(countWith("unknown"))} cannot be judged`;
  return total === 1 ? "The run looks fine" : `All ${whole(total)} runs look fine`;
}

function clearFilters() {
  update({ search: "", health: null, onlyRunning: false });
}

function filtersView() {
  const healthToggle = (health) => {
    const isOn = state.health === health;
    const choose = () => update({ health: isOn ? null : health });
    return (isOn || countWith(health) > 0) && toggle(isOn, choose, badge(health), h("b", null, countWith(health)));
  };
  return h(
    "div.filters",
    null,
    HEALTH_ORDER.map(healthToggle),
    isLive && toggle(state.onlyRunning, () => update({ onlyRunning: !state.onlyRunning }), "Running only"),
    searchBox(),
  );
}

function searchBox() {
  return h("input", {
    type: "search",
    placeholder: "Filter by name, rule or state",
    "aria-label": "Filter runs",
    value: state.search,
    oninput: (event) => update({ search: event.target.value }),
  });
}

function runRow(run) {
  const hasReward = "reward" in run.sparks;
  const isMissing = run.windows.rewards.missing_ratios.total === 1;
  const recency = isLive && run.last_event_at && ago(run.last_event_at);
  return h(
    "a.row",
    { key: run.name, class: run.health, href: runLink(run.name), draggable: "false" },
    badge(run.health),
    h("span.name", { title: run.source }, run.name),
    h("span.verdict", { title: run.verdict }, run.verdict),
    hasReward ? trend(run, "reward", isMissing) : trend(run, "loss"),
    trend(run, "length"),
    h("span.progress", null, stepText(run), progressBar(run)),
    h("span.state", null, h("span", null, timeLeft(run) ?? stateWord(run)), h("span.soft", null, recency)),
  );
}

function trend(run, signal, isMissing = false) {
  const values = run.sparks[signal];
  if (!values) return h("span.trend.absent", null, NO_VALUE);
  const { first, last, count } = run.signals[signal];
  // Sparks are means, in which an early collapse would swallow the level that the run began at.
  const shape = count > values.length ? [first, ...values] : values;
  return h(
    "span.trend",
    { class: signal, title: `${signal}: ${figure(first)} at first, ${figure(last)} last` },
    sparkline(shape),
    h("span", null, h("small", null, signal), isMissing ? "missing" : figure(last)),
  );
}

/** The range is at least half the values' size, so that mere noise does not look like a trend. */
function sparkline(values) {
  const [low, high] = extent(values);
  const range = Math.max(high - low, Math.abs(high) / 2, Math.abs(low) / 2) || 1;
  const level = (value) => 50 - (100 * (value - (low + high) / 2)) / range;
  const spot = (value, place) => `${((100 * place) / (values.length - 1 || 1)).toFixed(1)} ${level(value).toFixed(1)}`;
  return h(
    "svg.spark",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
    h("path", { d: `M${values.map(spot).join("L")}h0` }),
  );
}

function progressBar(run) {
  if (run.step == null || !run.total_steps) return null;
  const done = h("rect", { width: offset(100 * Math.min(run.step / run.total_steps, 1)), height: "100%" });
  return h("svg.bar", { "aria-hidden": "true" }, done);
}

function emptyView() {
  const hint = (command, text) => [h("dt", null, h("code", null, command)), h("dd", null, text)];
  if (!isLive) return h("div.empty", null, h("h1", null, "This report holds no runs"));
  return h(
    "div.empty",
    null,
    h("h1", null, "No runs yet"),
    h("p", null, "A run appears here as soon as its log does. If you expected one, check the daemon's sources."),
    h(
      "dl.panel",
      null,
      hint("rollwatch run logs/", "Watch a file, a folder or a quoted glob. It need not exist yet."),
      hint("python -u train.py 2>&1 | tee logs/my-run.log", "Keep a trainer's console output where it is watched."),
      hint("rollwatch demo", "See two made-up runs, one of which collapses."),
    ),
  );
}
