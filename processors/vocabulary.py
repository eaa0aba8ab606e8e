"""The names that decoders translate into, and the only ones that rules know."""

COMPONENT_PREFIX = "reward/"

RECORD_SIGNALS = {
    "reward": "mean reward of the batch, before any KL penalty",
    "reward_std": "standard deviation of the reward",
    "reward_max": "highest reward in the batch",
    "tied": "share of groups whose rewards are all equal",
    "reward_missing": "share of rollouts that came back without a reward",
    "trace_missing": "share of rollouts that came back without a trace",
    "length": "mean completion length, in tokens",
    "max_length": "longest completion, in tokens",
    "truncated": "share of completions cut off at the cap",
    "eos": "share of completions that ended with EOS",
    "repetition": "share of completions that loop",
    "loss": "training loss",
    "grad_norm": "gradient norm",
    "entropy": "mean token entropy",
    "kl": "KL divergence from the reference policy",
    "sampler_gap": "mean difference between the sampler's and the trainer's token probabilities",
    "importance_ratio": "mean importance ratio between the trainer and the sampler",
    "step_seconds": "time that one step takes",
}

VALIDATION_SIGNALS = {
    "validation": "validation score; higher is better",
    "validation_loss": "validation loss",
    "validation_missing": "share of validation rollouts that came back without a reward or a trace",
}

# What an owner expects of an RL log. A report names those that are absent.
CORE_SIGNALS = ("reward", "length", "truncated", "tied", "loss", "grad_norm", "entropy", "kl")
