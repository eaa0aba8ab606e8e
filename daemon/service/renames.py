"""Follows a run whose whole folder has been renamed, so that its source is a path that exists."""

import os

from msgspec.structs import replace

from rollwatch.daemon.sources import places
from rollwatch.daemon.sources.past import inodes_of
from rollwatch.daemon.sources.pipes import stream_name
from rollwatch.daemon.sources.places import path_of
from rollwatch.daemon.sources.scanner import Found
from rollwatch.daemon.store.schema import StoredStream
from rollwatch.daemon.text import clean_text


def renamed(stream: StoredStream, moved: dict[int, Found]) -> StoredStream:
    path = os.fsdecode(stream.path)
    one = None if stream_name(path) else next((moved[n] for n in inodes_of(path, stream.cursor) if n in moved), None)
    if one is None or stream.is_closed:
        return stream
    new_path = (
        (places.series_of(one.path) or one.path) if places.is_series(path) else one.path + path[len(path_of(path)) :]
    )
    source = clean_text(places.shown(new_path, one.source))
    return replace(stream, path=os.fsencode(new_path), source=source, pattern=os.fsencode(one.pattern))


def are_folders_gone(streams: list[str]) -> bool:
    folders = (path_of(one) if places.is_series(one) else os.path.dirname(path_of(one)) for one in streams)  # noqa: PTH120
    return not any(map(os.path.lexists, folders))
