"""Puts the wandb client's errors into words. It imports wandb, so only a child process may load it."""

import wandb


def explain(error: Exception) -> str:
    if isinstance(error, wandb.errors.AuthenticationError):  # raised for an outage too
        return f"W&B refused the API key or could not be reached ({error})"
    if isinstance(error, wandb.errors.UsageError):
        return f"the wandb client is not set up; is WANDB_API_KEY set? {error}"
    return f"the request to W&B failed ({error})"
