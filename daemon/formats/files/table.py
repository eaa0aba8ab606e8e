"""Every format that owns a whole file. Documents are tried in this order, and frames go by their kind."""

from rollwatch.daemon.formats.base import DocumentFormat, FrameFormat
from rollwatch.daemon.formats.files.refusal import Refusal
from rollwatch.daemon.formats.files.state_file import StateFile
from rollwatch.daemon.formats.files.tensorboard import TensorBoard
from rollwatch.daemon.formats.files.wandb_file import WandbFile
from rollwatch.daemon.formats.files.wandb_mirror import WandbMirror

DOCUMENT_FORMATS: dict[str, type[DocumentFormat]] = {
    "wandb_mirror": WandbMirror,
    "state_file": StateFile,
}

FRAME_FORMATS: dict[str, type[FrameFormat]] = {
    "tensorboard": TensorBoard,
    "wandb": WandbFile,
    "refusal": Refusal,
}
