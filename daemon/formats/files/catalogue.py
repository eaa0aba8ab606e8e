"""Every format that owns a whole file. Documents are tried in this order, and frames go by their kind."""

from msgspec import Struct

from rollwatch.daemon.formats.base import DocumentFormat, FrameFormat
from rollwatch.daemon.formats.files import mlflow, swanlab, trackio
from rollwatch.daemon.formats.files.csv_table import Table
from rollwatch.daemon.formats.files.json_document import JsonDocument
from rollwatch.daemon.formats.files.recording import Recording
from rollwatch.daemon.formats.files.rollouts import Parquet, RolloutLines
from rollwatch.daemon.formats.files.tensorboard import TensorBoard
from rollwatch.daemon.formats.files.wandb_file import WandbFile
from rollwatch.daemon.formats.files.wandb_mirror import WandbMirror
from rollwatch.daemon.formats.files.wandb_table import WandbTable
from rollwatch.daemon.sources.binary import Frames
from rollwatch.processors.events import Unreadable


class Refusal(Struct):
    def read(self, frames: Frames) -> list[Unreadable]:
        return [Unreadable(reason.decode()) for reason in frames.payloads]


DOCUMENT_FORMATS: dict[str, type[DocumentFormat]] = {
    "swanlab_config": swanlab.SwanLabConfig,
    "fragments": trackio.Fragments,
    "wandb_mirror": WandbMirror,
    "recording": Recording,
    "wandb_table": WandbTable,
    "json": JsonDocument,
    "rollouts": RolloutLines,
    "table": Table,
}

FRAME_FORMATS: dict[str, type[FrameFormat]] = {
    "tensorboard": TensorBoard,
    "wandb": WandbFile,
    "swanlab": swanlab.SwanLab,
    "mlflow": mlflow.Mlflow,
    "trackio": trackio.Trackio,
    "parquet": Parquet,
    "refusal": Refusal,
}

DATABASE_LAYOUTS = mlflow.LAYOUT, *trackio.LAYOUTS
