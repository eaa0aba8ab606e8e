"""Made-up logs, with their whole history."""

from msgspec.structs import replace

from rollwatch.processors.history.run_history import RunFacts, RunHistory
from tests.support.logs import Watch, verl


def named(name, text):
    watch = Watch(text).end()
    return RunHistory(replace(watch.run, name=name, detail=None), RunFacts.of(watch.pipeline.state.run), watch.history)


def verl_steps(first, last, **fields):
    """A value may be a function of the step."""
    return "".join(
        verl(step, **{key: value(step) if callable(value) else value for key, value in fields.items()})
        for step in range(first, last + 1)
    )


def verl_settings(rate=1e-6, gpus=8, nodes=2):
    return (
        "Started a local Ray instance.\n"
        f"{{'actor_rollout_ref': {{'actor': {{'optim': {{'lr': {rate}}}}}}},\n"
        f" 'trainer': {{'n_gpus_per_node': {gpus},\n"
        f"             'nnodes': {nodes}}}}}\n"
    )
