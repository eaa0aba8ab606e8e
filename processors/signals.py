"""The table of signals: the names that a log's keys are translated into, and the only ones that rules know.

A new signal is one row here. That gives it its keys, its window and trend, its summary, its history and its chart.
"""

import re
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from rollwatch.processors.statistics.trend import Scale

COMPONENT_PREFIX = "reward/"
ZERO_RATE_PREFIX = "reward_zero/"

SCORE = Scale()
LOSS = Scale(higher_is_better=False, is_size=True)
SIZE = Scale(is_size=True, shows_learning=False)
COST = Scale(higher_is_better=False, is_size=True, shows_learning=False)
MEMORY = Scale(higher_is_better=False, shows_learning=False)


class Label(Struct, frozen=True):
    """One way in which a log may break a signal down. Each value of the label is a series, on the signal's scale."""

    name: str
    keys: re.Pattern[str] | None = None  # whichever of its groups matches is the label's value
    is_in_path: bool = False  # its series are spelled `signal/value`, and any other's `signal{label=value}`


class Signal(Struct, frozen=True):
    name: str
    meaning: str
    keys: tuple[str, ...] = ()  # of known trainers, by their short names; the first that is present wins
    scale: Scale | None = None  # which way is better, and whether noise is in proportion; the change test needs one
    labels: tuple[Label, ...] = ()
    stage: Literal["training", "validation", "inner"] = "training"  # only rollwatch itself gives an inner one
    is_core: bool = False  # an owner expects it of an RL log, so a report says when it is absent
    has_spark: bool = False
    is_detail: bool = False  # it lies beneath the total, and says nothing of whether a row is a step's record

    def labelled(self, label: Label, value: str) -> str:
        """Return the name of one of its series."""
        return f"{self.name}/{value}" if label.is_in_path else f"{self.name}{{{label.name}={value}}}"


_NO_COMPONENT = "chosen|rejected|margins|accuracies|mean|avg|std|min|max|sum|total"
_COMPONENT = Label(
    "component", re.compile(rf"rewards(?:/(.+)/mean|_(.+)_mean|/(?!(?:{_NO_COMPONENT})$)([^/]+))"), is_in_path=True
)
_SPREAD_OF_A_COMPONENT = Label("component", re.compile(r"rewards(?:/(.+)/|_(.+)_)std"))
_MODE = Label("mode", is_in_path=True)
_NO_PHASE = (
    r"(?!.*(?:min|max|mean|p\d\d|ratio|per_\w+)$"
    r"|(?:step|total|step_total|total_step|elapsed|wall|iter\w*|epoch|eta)(?:_time|$| \())"
)
_PHASE = Label(
    "phase",
    re.compile(
        rf"(?:timing_s|timing|timeperf|time)/{_NO_PHASE}(\w+)|(?:perf/)?{_NO_PHASE}(\w+?)(?:_time(?:_s)?| \(s\))"
    ),
)
BY_SOURCE = Label("source")  # a data source or an environment
BY_KEY = Label("key")  # the trainer's own, where several keys may each hold a part of the signal

# fmt: off
_TABLE = (
    Signal("reward", "mean reward of the batch, before any KL penalty",
           ("reward", "critic/score/mean", "rollout/raw_reward", "training/reward", "objective/scores",
           "env/all/reward/total", "ppo_actor/task_reward/avg", "grpo_actor/task_reward/avg", "reward/avg_raw_reward",
           "Avg Total Reward", "scores", "objective/verifiable_reward", "actor/rewards"), scale=SCORE,
           labels=(_COMPONENT, BY_SOURCE), is_core=True, has_spark=True),
    Signal("reward_std", "standard deviation of the reward", ("reward_std",), labels=(_SPREAD_OF_A_COMPONENT,)),
    Signal("reward_max", "highest reward in the batch", ("critic/score/max",)),
    Signal("reward_missing", "share of rollouts that came back without a reward"),
    Signal("trace_missing", "share of rollouts that came back without a trace"),
    Signal("length", "mean completion length, in tokens",
           ("completions/mean_length", "completion_length", "response_length/mean", "rollout/response_lengths",
           "env/all/ac_tokens_per_turn", "generate/avg_num_tokens", "token/response_length/mean",
           "val/sequence_lengths", "glen"), scale=SIZE, is_core=True, has_spark=True),
    Signal("length_words", "mean completion length in words, where the log gives the text and no token count",
           scale=SIZE),
    Signal("max_length", "longest completion, in tokens",
           ("completions/max_length", "response_length/max", "rollout/response_len/max")),
    Signal("truncated", "share of completions cut off at the cap",
           ("completions/clipped_ratio", "response_length/clip_ratio", "rollout/truncated", "response_clip_ratio",
           "token/total_response_length/clip", "Hit limit"), is_core=True),
    Signal("tied", "share of groups whose rewards are all equal",
           ("frac_reward_zero_std", "frac_zero_std_groups"), labels=(BY_SOURCE,), is_core=True),
    Signal("eos", "share of completions that ended with EOS", ("completions/eos_rate",)),
    Signal("repetition", "share of completions that loop",
           ("completions/degenerate_rate_repeat", "rollout/repetition_frac")),
    Signal("loss", "training loss",
           ("loss", "actor/pg_loss", "loss/policy_avg"), scale=LOSS, is_core=True, has_spark=True),
    Signal("grad_norm", "gradient norm", ("grad_norm", "actor/grad_norm"), is_core=True),
    Signal("entropy", "mean token entropy",
           ("entropy", "entropy/mean", "actor/entropy", "actor/entropy_loss", "entropy_loss", "policy/entropy_avg",
           "approx_entropy"), is_core=True),
    Signal("kl", "KL divergence from the reference policy",
           ("kl", "actor/kl_loss", "critic/kl", "actor/reward_kl_penalty", "kl_loss", "objective/kl",
           "objective/kl1_avg", "kl3"), is_core=True),
    Signal("sampler_gap", "mean difference between the sampler's and the trainer's token probabilities",
           ("training/rollout_probs_diff_mean",)),
    Signal("importance_ratio", "mean importance ratio between the trainer and the sampler",
           ("sampling/importance_sampling_ratio/mean", "rollout_corr/rollout_is_mean",
           "rollout_correction/is_weight_mean", "tis", "sampling_importance_ratio",
           "policy/loss_metrics/is_ratio_mean", "ppo_actor/update/behave_imp_weight/avg",
           "ppo_actor/update/behave_imp_weight")),
    Signal("sampler_logp_gap", "mean difference between the sampler's and the trainer's log-probabilities",
           is_detail=True),
    Signal("sampler_kl", "KL divergence between the sampler and the trainer", is_detail=True),
    Signal("staleness", "mean age of the weights that sampled a rollout, in steps", scale=MEMORY, is_detail=True),
    Signal("failed", "share of rollouts that ended in an error, timed out, or were aborted, masked or too stale",
           labels=(BY_KEY, BY_SOURCE), is_detail=True),
    Signal("failed_count", "number of such rollouts, where the log gives no share", labels=(BY_KEY,), is_detail=True),
    Signal("tool_failures", "share of tool calls that failed", is_detail=True),
    Signal("tool_success", "share of tool calls that worked", is_detail=True),
    Signal("accuracy", "share of right answers, where that is logged beside the reward", scale=SCORE, is_detail=True),
    Signal("expert_load", "how far the busiest expert of an MoE is over its even load, as a multiple of that",
           scale=MEMORY, is_detail=True),
    Signal("balance_loss", "the load-balancing loss of an MoE's router", scale=COST, is_detail=True),
    Signal("preference_margin", "reward of the chosen answers less that of the rejected ones, in DPO and its kin",
           ("rewards/margins",), scale=SCORE),
    Signal("chosen_reward", "implicit reward of the chosen answers", ("rewards/chosen",), scale=SCORE),
    Signal("rejected_reward", "implicit reward of the rejected answers", ("rewards/rejected",)),
    Signal("preference_accuracy", "share of pairs in which the chosen answer has the higher reward",
           ("rewards/accuracies",)),
    Signal("value_loss", "loss of PPO's value model",
           ("critic/vf_loss", "loss/value_avg", "ppo/loss/value", "critic-value_loss"), scale=LOSS),
    Signal("distillation_loss", "divergence from a teacher; a run that logs it may have a reward of 0 by design",
           ("teacher_kl",)),
    Signal("tool_calls", "mean tool calls in an answer or, where only they are logged, mean turns",
           ("tools/call_frequency", "tool_call_counts/mean"), scale=SCORE),
    Signal("sampling_rounds", "batches that dynamic sampling generated to fill one step",
           ("num_gen_batches",), scale=COST),
    Signal("learning_rate", "learning rate", ("learning_rate", "actor/lr", "lr-pg_0")),
    Signal("host_memory", "host memory in use, in GB",
           ("perf/cpu_memory_used_gb", "actor/perf/cpu_memory_used_gb"), scale=MEMORY),
    Signal("gpu_memory", "GPU memory in use, in GB",
           ("perf/max_memory_allocated_gb", "actor/perf/max_memory_allocated_gb", "memory(GiB)"), scale=MEMORY),
    Signal("step_seconds", "time that one step takes",
           ("timing_s/step", "step_time", "perf/step_s", "perf/time_per_step", "time/total", "perf/step_time",
           "timing/step", "timing/step_total", "time/step_total", "time/step"), scale=COST),
    Signal("phase_seconds", "time that one phase of a step takes", labels=(_PHASE,), is_detail=True),
    Signal("validation", "validation score; higher is better", scale=SCORE, labels=(BY_SOURCE,),
           stage="validation"),
    Signal("validation_loss", "validation loss", scale=Scale(higher_is_better=False), stage="validation"),
    Signal("validation_missing", "share of validation rollouts that came back without a reward or a trace",
           stage="validation"),
    Signal("all_tied", "whether every reward of the batch is the same", stage="inner"),
    Signal("reward_zero", "share of samples that were paid nothing",
           labels=(Label("component", is_in_path=True), BY_SOURCE), stage="inner"),
    Signal("batch_reward", "mean reward of one call to a role log's reward function", stage="inner"),
    Signal("invalid_payloads", "share of payloads that could not be parsed", stage="inner"),
    Signal("invalid_actions", "share of actions that were not allowed", stage="inner"),
    Signal("looping_samples", "share of printed completions that loop", stage="inner"),
    Signal("one_token", "share of a probe's completions that are one token", stage="inner"),
    Signal("bracket_then_eos", "share of a probe's completions that are a bracket and EOS", stage="inner"),
    Signal("repeat_loop", "share of a probe's completions that loop", stage="inner"),
    Signal("probe_eos", "share of a probe's completions that ended with EOS", stage="inner"),
    Signal("routing", "share of rank 0's samples that a mode takes", labels=(_MODE,), stage="inner"),
    Signal("routing_all_ranks", "share of all samples that a mode takes", labels=(_MODE,), stage="inner"),
    Signal("mask_ratio", "share of samples that TriMode sends to distillation", stage="inner"),
    Signal("grpo_loss", "TriMode's GRPO loss", stage="inner"),
    Signal("opsd_loss", "TriMode's distillation loss", stage="inner"),
)
# fmt: on

SIGNALS = {signal.name: signal for signal in _TABLE}
RECORD_SIGNALS = {name: one.meaning for name, one in SIGNALS.items() if one.stage == "training"}
VALIDATION_SIGNALS = {name: one.meaning for name, one in SIGNALS.items() if one.stage == "validation"}

_SERIES_NAME = re.compile(r"(?P<signal>\w*)(?:/(?P<first>.*)|\{(?P<label>\w+)=(?P<value>.*)\})?", re.DOTALL)


class SeriesName(Struct, frozen=True):
    signal: Signal
    label: str | None = None
    value: str | None = None

    @property
    def family(self) -> str:
        """What a rule names to read it. Components and modes go with the signal itself."""
        is_with_the_signal = self.label in (None, "component", "mode")
        return self.signal.name if is_with_the_signal else f"{self.signal.name}{{{self.label}}}"


@lru_cache(maxsize=4096)
def parse_name(name: str) -> SeriesName:
    """Return the signal and the label of a series. A name that the table lacks, as in old state, is a plain signal."""
    found = _SERIES_NAME.fullmatch(name)
    if found is None or (signal := SIGNALS.get(found["signal"])) is None or not (signal.labels or signal.name == name):
        return SeriesName(Signal(name, ""))
    if found["first"] is not None and signal.labels[0].is_in_path:
        return SeriesName(signal, signal.labels[0].name, found["first"])
    return (
        SeriesName(signal, found["label"], found["value"]) if found["first"] is None else SeriesName(Signal(name, ""))
    )


@lru_cache(maxsize=4096)
def is_detail(name: str) -> bool:
    """Whether a series lies beneath the total."""
    parsed = parse_name(name)
    return parsed.signal.is_detail or name.endswith("}")
