"""Every format of lines, in the order in which each is tried. A new trainer is one module, and a row here."""

from rollwatch.daemon.formats.base import LineFormat
from rollwatch.daemon.formats.completions import Completions
from rollwatch.daemon.formats.configs import Configs
from rollwatch.daemon.formats.dicts import Dicts
from rollwatch.daemon.formats.farewells import Farewells
from rollwatch.daemon.formats.milestones import Milestones
from rollwatch.daemon.formats.slime import Slime
from rollwatch.daemon.formats.text.errors import Errors
from rollwatch.daemon.formats.verl import Verl

LINE_FORMATS: dict[str, type[LineFormat]] = {
    "configs": Configs,  # first, since verl's settings begin as a dict does
    "dicts": Dicts,
    "verl": Verl,
    "slime": Slime,
    "completions": Completions,
    "farewells": Farewells,
    "milestones": Milestones,
    "errors": Errors,  # last, since it follows a traceback through whatever no other format wants
}
