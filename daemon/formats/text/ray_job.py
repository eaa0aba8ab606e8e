"""What `ray job submit` says when its job ends. After a failure it prints the log's last lines again."""

import re
from collections.abc import Sequence

from msgspec import Struct

from rollwatch.daemon.formats.text.symptoms import kind_in, of_exit_code, shortened
from rollwatch.processors.assembly.items import Ended, Item, Reprint
from rollwatch.processors.events import Error

REPRINTED_LINES = 10

_SAYS = re.compile(
    r"""(?:\s*+(?:[A-Z]{3,7}\s)?cli\.py:\d++\ |\ )?(?:--\ )?  # its logger's prefix, where there is no terminal
    (?: (?P<job>Job\ '[^']{1,200}+'\ (?P<fate>failed|succeeded|was\ stopped|submitted\ successfully))\s*+$
      | Status\ message:\ (?P<status>.{1,1000}) )""",
    re.VERBOSE,
)
_EXIT_CODE = re.compile(r"failed with exit code (-?\d{1,10})")


class RayJob(Struct):
    has_failed: bool = False
    lines_to_come: int = 0  # of the reprint, at most: other formats take some of them

    def read(self, line: str) -> Sequence[Item]:
        if (says := _SAYS.match(line)) is None:
            return self._count_line() if self.lines_to_come else ()
        had_failed, self.has_failed = self.has_failed, says["fate"] == "failed"
        match says["fate"]:
            case "failed":
                return [Error("unexplained", "main", shortened(says["job"]))]
            case "was stopped":
                return [Error("interrupt", "process", shortened(says["job"]))]
            case "succeeded":
                return [Ended("after_training", is_certain=True)]
            case "submitted successfully":
                return [Reprint(0)]
        return self._give_status(says["status"]) if had_failed else ()

    def _give_status(self, status: str) -> list[Item]:
        message, reprints, _ = status.partition(", last available logs")
        code = _EXIT_CODE.search(message)
        kind, text = of_exit_code(int(code[1])) if code else (kind_in(message) or "unexplained", shortened(message))
        self.lines_to_come = REPRINTED_LINES if reprints else 0
        return [Error(kind, "process", text), Reprint(self.lines_to_come)]

    def _count_line(self) -> list[Item]:
        self.lines_to_come -= 1
        return [] if self.lines_to_come else [Reprint(0)]
