"""Every format, in the order in which each is tried. A new trainer is a module beside this one, and a row here."""

from rollwatch.daemon.formats.base import DocumentFormat, LineFormat
from rollwatch.daemon.formats.completions import Completions
from rollwatch.daemon.formats.dicts import Dicts
from rollwatch.daemon.formats.milestones import Milestones
from rollwatch.daemon.formats.slime import Slime
from rollwatch.daemon.formats.state_file import StateFile
from rollwatch.daemon.formats.text.errors import Errors
from rollwatch.daemon.formats.verl import Verl

DOCUMENT_FORMATS: dict[str, type[DocumentFormat]] = {
    "state_file": StateFile,
}

LINE_FORMATS: dict[str, type[LineFormat]] = {
    "dicts": Dicts,
    "verl": Verl,
    "slime": Slime,
    "completions": Completions,
    "milestones": Milestones,
    "errors": Errors,  # last, since it follows a traceback through whatever no other format wants
}
