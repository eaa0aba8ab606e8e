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
    "length_words": "mean completion length in words, where the log gives the text and no token count",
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
    "preference_margin": "reward of the chosen answers less that of the rejected ones, in DPO and its kin",
    "chosen_reward": "implicit reward of the chosen answers",
    "rejected_reward": "implicit reward of the rejected answers",
    "preference_accuracy": "share of pairs in which the chosen answer has the higher reward",
    "value_loss": "loss of PPO's value model",
    "distillation_loss": "divergence from a teacher; a run that logs it may have a reward of 0 by design",
    "tool_calls": "mean tool calls in an answer or, where only they are logged, mean turns",
    "sampling_rounds": "batches that dynamic sampling generated to fill one step",
    "learning_rate": "learning rate",
    "host_memory": "host memory in use, in GB",
    "gpu_memory": "GPU memory in use, in GB",
    "step_seconds": "time that one step takes",
}

VALIDATION_SIGNALS = {
    "validation": "validation score; higher is better",
    "validation_loss": "validation loss",
    "validation_missing": "share of validation rollouts that came back without a reward or a trace",
}

# What an owner expects of an RL log. A report names those that are absent.
CORE_SIGNALS = ("reward", "length", "truncated", "tied", "loss", "grad_norm", "entropy", "kl")
