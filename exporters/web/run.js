// One run: its verdict, then the evidence. On a wide screen the other runs stay in sight beside it.

function runPage() {
  const listed = state.runs.find((run) => run.name === state.openName);
  const run = listed && state.detailed?.name === listed.name ? state.detailed : listed;
  return h("div.run-page", null, state.runs.length > 1 && railView(), run ? runView(run) : missingRunView());
}

function railView() {
  const isOpen = (name) => name === state.openName && "page";
  const entry = ({ name, health, verdict }) =>
    h(
      "a",
      { key: name, href: runLink(name), title: `${name}: ${verdict}`, "aria-current": isOpen(name) },
      levelIcon(health),
      h("span", null, name),
    );
  const runs = shownRuns();
  const hidden = state.runs.length - runs.length;
  return h(
    "nav.rail",
    { "aria-label": "Runs" },
    searchBox(),
    runs.map(entry),
    hidden > 0 && toggle(false, clearFilters, `Show ${whole(hidden)} filtered out`),
  );
}

function missingRunView() {
  const back = h("a", { href: "#" }, "See all runs");
  return h("main.empty", null, h("h1", null, `No run is named ${state.openName}`), h("p", null, back));
}

function runView(run) {
  const marks = incidentMarks(run);
  const incidentSaysIt = run.incidents.some((one) => isStanding(run, one) && one.headline === run.verdict);
  return h(
    "main.run",
    { key: run.name },
    h("div.title", null, h("h1", null, run.name), badge(run.health), !incidentSaysIt && h("p", null, run.verdict)),
    factsView(run),
    incidentsView(run),
    run.detail
      ? [chartsView(run, marks), samplesView(run, marks), comparisonsView(run.detail.comparisons)]
      : h("p.absent", null, isLive && !state.fault ? "Loading charts…" : "The charts are not available."),
    jobsView(state.jobs.filter((job) => job.run === run.name)),
    logView(run),
  );
}

function factsView(run) {
  const facts = [
    stateWord(run),
    run.step != null && `step ${stepText(run)}`,
    timeLeft(run),
    run.attempts > 1 && `attempt ${run.attempts}`,
    isLive && run.last_event_at && `last output ${ago(run.last_event_at)}`,
  ];
  return h("p.facts", null, facts.filter(Boolean).join(" · "));
}

function chartsView(run, marks) {
  const charts = chartsOf(run);
  if (!charts.length) return null;
  const lines = charts.flatMap((chart) => chart.lines);
  const stretches = lines.flatMap((line) => [line.points, ...line.discarded]);
  const steps = [...stretches.flatMap((points) => [points[0][0], points.at(-1)[0]]), ...marks.map((mark) => mark.from)];
  const frame = {
    x: stepScale(...(state.zoom ?? extent([...steps, run.step ?? steps[0]]))),
    marks,
    latestStep: run.step,
    // Sparse series notice a restart late, so the fullest one says where it was.
    restarts: lines.reduce((a, b) => (b.points.length > a.points.length ? b : a)).restarts,
    alerts: run.alerts.filter((alert) => alert.severity !== "info" && isStanding(run, alert)),
  };
  const controls = h(
    "div.controls",
    null,
    state.zoom
      ? toggle(true, () => update({ zoom: null }), `Steps ${state.zoom.map(whole).join("–")} ×`)
      : h("span.soft.mouse-only", null, "drag to zoom"),
    toggle(state.smooth, () => update({ smooth: !state.smooth }), "Smooth"),
  );
  return section(
    "signals",
    "Signals",
    [h("span.soft.not-logged", null, notLogged(run)), controls],
    h("div.charts", null, charts.map((chart) => chartView(chart, frame))),
    h("p.footnote", null, chartNotes(run, lines).filter(Boolean).join(" ")),
  );
}

/** Without this, a quiet chart of degeneration would vouch for things that nobody measured. */
function notLogged(run) {
  const absent = run.not_logged.map((name) => SIGNAL_WORDS[name] ?? name);
  const { signals } = run;
  const generates = "length" in signals;
  if (generates && !signals.one_token) absent.push("one-token answers");
  if (generates && !signals.repetition && !signals.repeat_loop) absent.push("repetition");
  if (!run.detail.samples.length) absent.push("completions");
  return absent.length > 0 && `Not logged: ${absent.join(", ")}.`;
}

function chartNotes(run, lines) {
  return [
    lines.some((line) => line.discarded.length) && "Dotted rules are restarts; dashed curves are discarded steps.",
    lines.some(({ name }) => run.signals[name].count > run.detail.series[name].length) &&
      "Not every step is drawn, but every peak and dip is.",
    run.step_estimated && "The log prints no step numbers, so these are estimated.",
  ];
}

function logView(run) {
  const { totals } = run;
  const tally = (counts) => Object.entries(counts ?? {}).map(([name, count]) => `${whole(count)} ${name}`).join(", ");
  const shortAnswers = { "one-token": totals.one_token, "bracket + EOS": totals.paren_then_eos };
  const checkpoint = run.checkpoints.at(-1);
  const facts = {
    Source: run.source && h("code.path", null, (run.sources ?? [run.source]).join(", ")),
    Format: run.formats.join(", "),
    Records: tally({ training: run.train_records, validation: run.validation_records }),
    "Time range": run.time_range?.join(" to "),
    "Last checkpoint": checkpoint && checkpointView(checkpoint),
    "Routed on rank 0": tally(totals.routing),
    "Routed on all ranks": tally(totals.routing_all_ranks),
    Probes: totals.probes && `${whole(totals.probes)}, with ${tally(shortAnswers)} answers`,
    Skipped: spaced(tally(run.skipped)),
  };
  const rows = Object.entries(facts).map(([term, fact]) => (fact ? finding(term, fact) : null));
  return section("log", "Log", null, h("dl.findings.panel", null, rows));
}
