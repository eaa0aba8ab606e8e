"""Every format that owns a whole file. Documents are tried in this order, and frames go by their kind."""

from rollwatch.daemon.formats.base import DocumentFormat, FrameFormat
from rollwatch.daemon.formats.files.state_file import StateFile

DOCUMENT_FORMATS: dict[str, type[DocumentFormat]] = {
    "state_file": StateFile,
}

FRAME_FORMATS: dict[str, type[FrameFormat]] = {}
