"""The plain sentences with which trainers announce a start, a resume, a plan, a checkpoint or the end."""

import re

from msgspec import Struct

from rollwatch.daemon.formats.base import Said
from rollwatch.daemon.formats.console.prefixes import Speaker
from rollwatch.processors import lazy, limits
from rollwatch.processors.assembly.items import Ended, Plan, Resumed, Saved, Started, TrackerRun
from rollwatch.processors.events import CheckpointDeleted
from rollwatch.processors.masking import mask

_MILESTONE = lazy.pattern(
    r"""\ *(?:\[[-\d\ :.]{8,32}\]\ +)?(?:\[\w{0,40}Trainer\]\ )?(?:  # Megatron's time, or a verl trainer's name
      (?P<start>\*{5}\ Running\ training\ \*{5}|==\(\(====\)\)==\ +Unsloth\ -\ 2x\ faster)
    | Total\ training\ steps:\ (?P<verl_total>\d{1,12})
    | (?:Total\ optimization\ steps\ =|Number\ of\ steps/epoch.*total\ number\ of\ steps|\\\\.*\|\ Total\ steps\ =)
      \ (?P<total>\d[\d,]{0,14})
    | Num\ Epochs\ =\ (?P<epochs>\d{1,6})
    | Num\ update\ steps\ per\ epoch\ =\ (?P<epoch_steps>\d[\d,]{0,14})
    | (?P<capped>max_steps\ is\ given)
    | (?:Saving\ (?:model\ )?checkpoint\ to:?|local_global_step_folder:)\ (?P<saving>.+)
    | Saving\ checkpoint\ (?:for|at)\ step\ (?P<saving_step>\d{1,12})
    | (?:(?:Saved\ checkpoints?|Checkpoint\ saved)(?::|\ to:?|\ at:?)\ (?:\{'state_path':\ ')?)(?P<saved>[^\s'][^']*+)
    | successfully\ (?P<done>saved|deleted)\ checkpoint\ from\ iteration\ +(?P<iteration>\d{1,12})
      \ (?:to|at)\ (?P<folder>\S+)
    | (?:Deleting\ older\ checkpoint\ \[|Checkpoint\ manager\ remove\ previous\ save\ local\ path:\ )(?P<deleted>.+)
    | (?:Continuing\ training\ from\ global\ step|Setting\ global\ step\ to)\ (?P<resumed_step>\d{1,12})
    | (?:Loading\ model\ from|Load\ from\ checkpoint\ folder:|Resuming(?:\ training)?\ from(?:\ checkpoint)?:?)
      \ (?P<resumed_path>\S*(?:checkpoint-|global_step_?)\d{1,12})
    | (?:(?:wandb:\ )?(?:Run\ data\ is\ saved\ locally\ in|Find\ logs\ at:)\ \S*
      | swanlab:\ \S+\ Run\ data\ saved\ at\ \S* | /\S*/swanlog/(?=[\w-]+\s*$)  # SwanLab wraps its lines
      )run-\d{8}_\d{6}-(?P<tracker>[\w-]{1,64})
    | (?P<end>\(?["']?Final\ validation\ metrics:)
    )""",
    re.VERBOSE,
)
_NUMBERED_FOLDER = lazy.pattern(r"(?:checkpoint-|global_step_?)(\d{1,12})(?:/actor)?/?(?:$|\])")
_NUMBERED_PATH = lazy.pattern(r"(?:checkpoint|ckpt|step|iter)[-_]?(\d{1,12})(?:\.\w{1,12})?/?$")
_WEIGHTS_FILE = lazy.pattern(r"\w\.(?:pth?|ckpt|safetensors|bin)$")
_MOST_WORDS_IN_A_PATH = 4


def _path_in(text: str) -> str | None:
    """The path with which a text begins. It has a space in it only if it then ends as a checkpoint's name does."""
    words = text.split(maxsplit=_MOST_WORDS_IN_A_PATH)[:_MOST_WORDS_IN_A_PATH] or [""]
    first, *longer = (" ".join(words[: count + 1]).rstrip(".,") for count in range(len(words)))
    paths = (first, *(one for one in longer if "/" in first and "/" in one.rpartition(" ")[2].lstrip("/")))
    named = (one for one in paths if _NUMBERED_PATH.search(one) or _WEIGHTS_FILE.search(one))
    return next(named, first if "/" in first else None)


class Milestones(Struct):
    def read(self, line: str, speaker: Speaker) -> Said:
        if (found := _MILESTONE.match(line, 0, limits.TEXT_CHARS)) is None:
            return None
        match found.lastgroup:
            case "start":
                return [Started(speaker.rank)]
            case "verl_total":
                return [Started(speaker.rank), Plan(total_steps=int(found["verl_total"]))]
            case "total":
                return [Plan(total_steps=int(found["total"].replace(",", "")))]
            case "epochs":
                return [Plan(epochs=float(found["epochs"]))]
            case "epoch_steps":
                return [Plan(epoch_steps=float(found["epoch_steps"].replace(",", "")))]
            case "capped":
                return [Plan(is_capped=True)]
            case "saving" if folder := _NUMBERED_FOLDER.search(path := found["saving"].rstrip()):
                return [Saved(int(folder[1]), mask(path))]
            case "saving_step":
                return [Saved(int(found["saving_step"]))]
            case "saved" if path := _path_in(found["saved"]):
                numbered = _NUMBERED_PATH.search(path)
                return [Saved(int(numbered[1]) if numbered else None, mask(path), is_whole=True)]
            case "folder":  # slime counts rollouts here, so the number is no step
                path = mask(f"{found['folder'].rstrip('/')}/iter_{int(found['iteration']):07}")
                return [Saved(path=path, is_whole=True) if found["done"] == "saved" else CheckpointDeleted(None, path)]
            case "deleted" if folder := _NUMBERED_FOLDER.search(path := found["deleted"].rstrip()):
                return [CheckpointDeleted(int(folder[1]), mask(path[: folder.end(1)]))]
            case "resumed_step":
                return [Resumed(step=int(found["resumed_step"]))]
            case "resumed_path":
                return [Resumed(path=mask(found["resumed_path"]))]
            case "tracker":
                return [TrackerRun(found["tracker"])]
            case "end":
                return [Ended("after_training")]
        return ()


_END_MARKERS = {
    "AReaL": r"Training completes! Total time elapsed",
    "NeMo-RL": r"(?:Max number of steps|Timeout) has been reached",
    "prime-rl": r"Orchestrator finished\.|RL trainer finished!",
    "ROLL": r"pipeline complete!",
    "mlx-lm-lora": r"Saved final weights to ",
}
_ANY_END_MARKER = lazy.pattern("|".join(_END_MARKERS.values()))


class EndMarkers(Struct):
    def read(self, line: str, speaker: Speaker) -> Said:
        return [Ended("after_training")] if _ANY_END_MARKER.match(line) else None
