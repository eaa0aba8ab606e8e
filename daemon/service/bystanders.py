"""Turns the files that a scan has found into streams, and remembers the bystanders, so that each is looked at once."""

import time

from msgspec.structs import replace

from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.runs.sorting import streams_of
from rollwatch.daemon.sources import places
from rollwatch.daemon.sources.discovery import is_excluded
from rollwatch.daemon.sources.scanner import Found

_SECONDS_A_SCAN = 1.0  # the newest files come first, and the others wait for the next scan


class Bystanders:
    """Of one source."""

    def __init__(self) -> None:
        self.has_more_to_look_at = False
        self._looked_at: dict[str, tuple[float, list[str]]] = {}  # when each was modified, and the streams it gave

    def sort_out(self, found: list[Found], config: Config) -> list[Found]:
        """It reads files, so it may block."""
        deadline, streams = time.thread_time() + _SECONDS_A_SCAN, dict[str, Found]()
        before, self._looked_at, self.has_more_to_look_at = self._looked_at, {}, False
        for one in sorted(found, key=lambda one: -one.modified):
            if places.series_of(one.path) in streams or is_excluded(config.exclude, (one.source, one.path)):
                continue
            modified, paths = before.get(one.path, (None, []))
            if modified != one.modified and time.thread_time() > deadline:
                self.has_more_to_look_at = True
                continue
            if modified != one.modified:
                paths = streams_of(one.path, config, is_named=one.source == one.pattern)
            self._looked_at[one.path] = one.modified, paths
            streams |= {
                path: replace(
                    one,
                    path=path,
                    source=places.shown(path, one.source),
                    identity=one.identity if path == one.path else None,
                )
                for path in paths
            }
        return list(streams.values())
