// Which series go on which chart. `lines` maps a series to its label; a name that ends in / or = takes every
// series under it, labelled by the rest of its name. `rules` are those whose evidence the chart shows.
// `shares` asks for a scale in percent, and `spikes` for a log scale if a few values dwarf the rest.

import { spaced } from "./wording.js";

const CHARTS = [
  {
    title: "Reward",
    lines: { reward: "mean", batch_reward: "per batch" },
    rules: ["reward_collapse", "reward_zero", "reward_missing", "no_signal", "resume_regression"],
  },
  {
    title: "Reward components",
    titleOfOne: "Reward",
    lines: { "reward/": "" },
    rules: ["reward_zero", "reward_missing", "proxy_gamed", "grader_stuck"],
  },
  {
    title: "Reward by source",
    lines: { "reward{source=": "" },
    rules: ["reward_zero", "reward_collapse", "no_signal"],
  },
  { title: "Accuracy", lines: { accuracy: "mean" }, rules: ["proxy_gamed"] },
  { title: "Preference margin", lines: { preference_margin: "margin" } },
  {
    title: "Implicit rewards",
    lines: { chosen_reward: "chosen", rejected_reward: "rejected" },
    rules: ["likelihood_collapse"],
  },
  { title: "Preference accuracy", shares: true, lines: { preference_accuracy: "pairs" } },
  {
    title: "Completion length",
    unit: "tokens",
    lines: { length: "mean" },
    rules: ["length_collapse", "eos_collapse", "truncation"],
  },
  {
    title: "Completion length",
    unit: "words",
    lines: { length_words: "mean" },
    rules: ["length_collapse", "eos_collapse"],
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
  { title: "KL", unit: "from the reference", spikes: true, lines: { kl: "KL" }, rules: ["kl_blowup", "kl_negative"] },
  { title: "Gradient norm", spikes: true, lines: { grad_norm: "norm" }, rules: ["gradient_burst"] },
  { title: "Loss", spikes: true, lines: { loss: "loss" }, rules: ["loss_divergence", "loss_zero"] },
  { title: "Value loss", spikes: true, lines: { value_loss: "loss" }, rules: ["value_divergence"] },
  { title: "Distillation loss", spikes: true, lines: { distillation_loss: "loss" } },
  { title: "Loss by mode", lines: { opsd_loss: "OPSD", grpo_loss: "GRPO" } },
  { title: "Validation score", lines: { validation: "score" }, rules: ["validation_regression"] },
  { title: "Validation by source", lines: { "validation{source=": "" }, rules: ["validation_regression"] },
  { title: "Validation loss", lines: { validation_loss: "loss" }, rules: ["validation_regression", "overfitting"] },
  { title: "Tied groups", unit: "no advantage", shares: true, lines: { tied: "groups" }, rules: ["no_signal"] },
  { title: "Tied groups by source", shares: true, lines: { "tied{source=": "" } },
  { title: "Reward spread", lines: { reward_std: "standard deviation" } },
  { title: "Spread of each component", lines: { "reward_std{component=": "" }, rules: ["grader_stuck"] },
  { title: "Zero reward by source", unit: "of samples", shares: true, lines: { "reward_zero{source=": "" } },
  { title: "Lost rollouts", shares: true, lines: { "failed{key=": "" }, rules: ["rollouts_failing"] },
  { title: "Lost rollouts by source", shares: true, lines: { "failed{source=": "" }, rules: ["rollouts_failing"] },
  { title: "Lost rollouts", unit: "count", lines: { "failed_count{key=": "" }, rules: ["rollouts_failing"] },
  { title: "Failed tool calls", shares: true, lines: { tool_failures: "calls" }, rules: ["tool_failures"] },
  { title: "Staleness", unit: "steps", lines: { staleness: "mean" }, rules: ["stale_rollouts"] },
  { title: "Busiest expert", unit: "excess load", lines: { expert_load: "load" }, rules: ["expert_imbalance"] },
  { title: "Load-balancing loss", lines: { balance_loss: "loss" }, rules: ["expert_imbalance"] },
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
  {
    title: "Sampler gap",
    spikes: true,
    lines: { sampler_gap: "probability", sampler_logp_gap: "log-probability", sampler_kl: "KL" },
    rules: ["sampler_mismatch"],
  },
  { title: "Importance ratio", spikes: true, lines: { importance_ratio: "mean" }, rules: ["sampler_mismatch"] },
  { title: "Mask ratio", shares: true, lines: { mask_ratio: "masked" } },
  { title: "Tool calls", lines: { tool_calls: "mean" }, rules: ["tool_use_collapse"] },
  { title: "Sampling rounds", lines: { sampling_rounds: "batches" }, rules: ["sampling_starvation"] },
  { title: "Learning rate", lines: { learning_rate: "rate" }, rules: ["learning_rate_zero"] },
  {
    title: "Memory",
    unit: "GB",
    lines: { host_memory: "host", gpu_memory: "GPU" },
    rules: ["host_memory_growth", "gpu_memory_growth"],
  },
  { title: "Step time", unit: "seconds", lines: { step_seconds: "time" }, rules: ["slowdown"] },
  { title: "Time by phase", unit: "seconds", lines: { "phase_seconds{phase=": "" }, rules: ["slowdown"] },
];

// Derived for the rules. The key finder still offers them.
const NOT_CHARTED = ["all_tied", "looping_samples", "reward_max", "tool_success"];

// For the signals that a run reports as `not_logged`.
export const SIGNAL_WORDS = {
  length: "completion length",
  truncated: "truncation",
  tied: "tied groups",
  grad_norm: "gradient norm",
  kl: "KL",
};

/** The charts that these signals can fill. One that no chart here knows gets a chart of its own. */
export function chartsFor(signals, validationKeys) {
  const known = CHARTS.map((chart) => ({
    ...chart,
    id: Object.keys(chart.lines)[0],
    lines: linesOf(chart, signals),
    isOfSeveral: isOfSeveral(chart),
  }));
  const validationPlace = known.findIndex(({ id }) => id === "validation");
  known.splice(validationPlace, 0, unjudgedValidation(validationKeys));
  const charted = new Set(known.flatMap((chart) => chart.lines.map((line) => line.key)));
  const others = signals.filter((key) => !charted.has(key) && !NOT_CHARTED.includes(key));
  return [...known.filter((chart) => chart.lines.length), ...others.map((key) => chartOfKey(key, spaced(key)))];
}

/** For a run whose validations give no signal. */
function unjudgedValidation(keys) {
  const lines = keys.map((key) => ({ key, label: key }));
  return { id: "validation keys", title: "Validation", unit: "not judged", asLogged: true, isOfSeveral: true, lines };
}

export function chartOfKey(key, title = key) {
  return { id: `key ${key}`, title, spikes: true, lines: [{ key, label: "value" }] };
}

/** What a line is called away from its chart. */
export function titleOf(chart, label) {
  return chart.isOfSeveral && label !== "mean" ? `${chart.titleOfOne ?? chart.title}: ${label}` : chart.title;
}

function isOfSeveral({ lines }) {
  return Object.keys(lines).length > 1 || isPrefix(Object.keys(lines)[0]);
}

function isPrefix(name) {
  return /[/=]$/.test(name);
}

function linesOf(chart, signals) {
  return Object.entries(chart.lines).flatMap(([wanted, label]) =>
    signals
      .filter((key) => (isPrefix(wanted) ? key.startsWith(wanted) : key === wanted))
      .map((key) => ({ key, label: label || key.slice(wanted.length, wanted.endsWith("=") ? -1 : undefined) })),
  );
}
