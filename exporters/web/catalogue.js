// Which series go on which chart. `lines` maps a series to its label; a name that ends in a slash takes every
// series under it, labelled by the rest of its name. `rules` are those whose evidence the chart shows.

const CHARTS = [
  {
    title: "Reward",
    lines: { reward: "mean", batch_reward: "per batch" },
    rules: ["reward_collapse", "reward_zero", "reward_missing", "no_signal"],
  },
  { title: "Reward components", lines: { "reward/": "" }, rules: ["reward_zero", "reward_missing"] },
  {
    title: "Completion length",
    unit: "tokens",
    lines: { length: "mean" },
    rules: ["length_collapse", "eos_collapse", "truncation"],
  },
  {
    title: "Degeneration",
    shares: true,
    lines: {
      truncated: "truncated",
      one_token: "one token",
      bracket_then_eos: "bracket + EOS",
      repetition: "repetition",
      repeat_loop: "repeat loop",
      invalid_payloads: "invalid payloads",
      invalid_actions: "invalid actions",
    },
    rules: ["truncation", "repetition", "invalid_outputs"],
  },
  { title: "Routing", unit: "rank 0", shares: true, lines: { "routing/": "" }, rules: ["routing_collapse"] },
  {
    title: "Routing",
    unit: "all ranks",
    shares: true,
    lines: { "routing_all_ranks/": "" },
    rules: ["routing_collapse"],
  },
  { title: "Entropy", lines: { entropy: "entropy" }, rules: ["entropy_collapse", "entropy_explosion"] },
  { title: "KL", unit: "from the reference", spikes: true, lines: { kl: "KL" }, rules: ["kl_blowup"] },
  { title: "Gradient norm", spikes: true, lines: { grad_norm: "norm" }, rules: ["gradient_burst"] },
  { title: "Loss", spikes: true, lines: { loss: "loss" } },
  { title: "Loss by mode", lines: { opsd_loss: "OPSD", grpo_loss: "GRPO" } },
  { title: "Validation score", lines: { validation: "score" }, rules: ["validation_regression"] },
  { title: "Validation loss", lines: { validation_loss: "loss" }, rules: ["validation_regression"] },
  { title: "Tied groups", unit: "no advantage", shares: true, lines: { tied: "groups" }, rules: ["no_signal"] },
  { title: "Reward spread", lines: { reward_std: "standard deviation" } },
  { title: "Zero reward", unit: "of samples", shares: true, lines: { "reward_zero/": "" }, rules: ["reward_zero"] },
  {
    title: "Missing results",
    unit: "of rollouts",
    shares: true,
    lines: { reward_missing: "no reward", trace_missing: "no trace", validation_missing: "in validation" },
    rules: ["reward_missing"],
  },
  { title: "Longest completion", unit: "tokens", lines: { max_length: "longest" } },
  { title: "Ended with EOS", shares: true, lines: { eos: "trainer", probe_eos: "probe" } },
  { title: "Sampler gap", spikes: true, lines: { sampler_gap: "mean" }, rules: ["sampler_mismatch"] },
  { title: "Importance ratio", spikes: true, lines: { importance_ratio: "mean" }, rules: ["sampler_mismatch"] },
  { title: "Step time", unit: "seconds", lines: { step_seconds: "time" } },
];

// For the signals that a run reports as `not_logged`.
const SIGNAL_WORDS = {
  length: "completion length",
  truncated: "truncation",
  tied: "tied groups",
  grad_norm: "gradient norm",
  kl: "KL",
};

const chartsByRun = new WeakMap();

/** The charts that this run's log can fill. Kept, since every move of the pointer redraws them. */
function chartsOf(run) {
  if (!chartsByRun.has(run)) {
    const charts = CHARTS.map((chart, id) => ({ ...chart, id, lines: linesOf(chart, run.detail.series) }));
    chartsByRun.set(run, charts.filter((chart) => chart.lines.length));
  }
  return chartsByRun.get(run);
}

function linesOf(chart, series) {
  return Object.entries(chart.lines).flatMap(([wanted, label]) =>
    Object.keys(series)
      .filter((name) => (wanted.endsWith("/") ? name.startsWith(wanted) : name === wanted) && series[name].length)
      .map((name) => {
        const trace = traceOf(series[name]);
        const stretches = unbrokenStretches(trace.points);
        return { name, label: label || name.slice(wanted.length), ...trace, stretches };
      }),
  );
}
