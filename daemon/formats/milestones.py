"""The plain sentences with which trainers announce a start, a plan, a checkpoint or the end."""

import re

from rollwatch.daemon.formats.transcript import Transcript
from rollwatch.processors import limits
from rollwatch.processors.events import Checkpoint

_MILESTONE = re.compile(
    r"""\ *(?:
      (?P<start>\*{5}\ Running\ training\ \*{5}|==\(\(====\)\)==\ +Unsloth\ -\ 2x\ faster)
    | Total\ training\ steps:\ (?P<verl_total>\d{1,12})
    | (?:Total\ optimization\ steps\ =|Number\ of\ steps/epoch.*total\ number\ of\ steps|\\\\.*\|\ Total\ steps\ =)
      \ (?P<total>\d[\d,]{0,14})
    | Num\ Epochs\ =\ (?P<epochs>\d{1,6})
    | Num\ update\ steps\ per\ epoch\ =\ (?P<epoch_steps>\d[\d,]{0,14})
    | (?P<capped>max_steps\ is\ given)
    | (?:Saving\ (?:model\ )?checkpoint\ to:?|local_global_step_folder:)\ (?P<path>.*?(?P<path_step>\d{1,12})?/?)\s*$
    | successfully\ saved\ checkpoint\ from\ iteration\ +(?P<iteration>\d{1,12})\ to\ (?P<folder>\S+)
    | (?P<shards>Writing\ model\ shards:\ 100%)
    | (?P<end>\(?["']?Final\ validation\ metrics:)
    )""",
    re.VERBOSE,
)
_CHECKPOINT_FOLDER = re.compile(r"(?:checkpoint-|global_step_?)\d+/?$")


def decode(line: str, transcript: Transcript) -> bool:
    """Whether the line was a milestone."""
    match = _MILESTONE.match(line, 0, limits.TEXT_CHARS)
    if match is None:
        return False
    steps = transcript.steps
    if match["start"] or match["verl_total"]:
        transcript.start()
    if total := match["verl_total"] or match["total"]:
        transcript.plan(planned := int(total.replace(",", "")))
        if steps.epochs and not steps.is_capped:
            steps.epoch_steps = planned / steps.epochs
    elif match["epoch_steps"]:
        steps.epoch_steps = float(match["epoch_steps"].replace(",", ""))
    elif match["capped"]:
        steps.is_capped = True
    elif match["epochs"]:
        steps.epochs = float(match["epochs"])
    elif match["path"] and _CHECKPOINT_FOLDER.search(match["path"]):
        transcript.events.append(Checkpoint(int(match["path_step"]), match["path"]))
    elif match["iteration"]:
        iteration = int(match["iteration"])
        transcript.events.append(Checkpoint(steps.last, f"{match['folder']}/iter_{iteration:07}"))
    elif match["shards"] and steps.bar and not transcript.position.finished:
        transcript.events.append(Checkpoint(steps.bar, None))
    elif match["end"] and transcript.position.own_step is not None:
        transcript.finish()
    return True
