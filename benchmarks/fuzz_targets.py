"""What the fuzzer feeds: each parser, with the samples that it starts from."""

import io
import os
import struct
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch
from zlib import crc32

from wandb.proto.wandb_internal_pb2 import Record

from benchmarks import fuzz_samples as samples
from rollwatch.daemon.config.settings import Config, load_config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.formats.console.custom import UserRegex
from rollwatch.daemon.runs.finding import find_streams
from rollwatch.daemon.runs.grouping import group_logs, name_groups
from rollwatch.daemon.runs.launches import Log
from rollwatch.daemon.runs.proofs import family_of
from rollwatch.daemon.runs.replay import Replayer
from rollwatch.daemon.sources.pipes import JournalSource
from rollwatch.daemon.sources.stream_id import StreamId
from rollwatch.daemon.workers.bundle import json_files
from rollwatch.daemon.workers.bundle.convert import convert
from rollwatch.daemon.workers.bundle.plan import make_plan
from rollwatch.daemon.workers.bundle.spec import load_spec
from rollwatch.exporters.views import to_json
from rollwatch.processors.masking import excerpt, mask
from tests.support import files, trackers
from tests.support.logs import Watch

_CHUNK_BYTES = 2**17
_LONGEST_NAME = 255
_BETWEEN_RECORDS = b"\x1e"


class Target(NamedTuple):
    read: Callable[[bytes], object]
    samples: list[bytes]
    wrap: Callable[[bytes], bytes] = bytes
    """Puts damaged content into a sound container, so that it gets past checksums and syntax."""


def watch(data: bytes) -> None:
    """The daemon's whole path, with a restart in the middle. Here nothing contains an error."""
    run, middle = Watch(), len(data) // 2
    for chunk in files.in_pieces(data[:middle], _CHUNK_BYTES):
        run.write(chunk)
    run.restart()
    for chunk in files.in_pieces(data[middle:], _CHUNK_BYTES):
        run.write(chunk)
    to_json(run.wait(60).end().run)


def _mask(data: bytes) -> None:
    text = data.decode(errors="replace")
    mask(text)
    excerpt(text, 200)


def _journal(data: bytes) -> None:
    JournalSource("journald:trainer", b"")._reading(data, is_quiet=False)


@patch.object(json_files, "_READ_CHARS", 16)  # so that even a short input is cut everywhere
def _bundled_json(data: bytes) -> None:
    reader = json_files.JsonReader(io.StringIO(data.decode(errors="replace")))
    with suppress(ValueError, RecursionError):  # which its caller turns into a message
        for _ in reader.member_keys() if reader.peek() == "{" else [None]:
            list(reader.elements()) if reader.peek() == "[" else reader.value()
        reader.finish()


def _bundled_lines(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder, suppress(UserError):
        (source := Path(folder, "source")).mkdir()
        (source / "rows.jsonl").write_bytes(data)
        (spec := Path(folder, "spec.toml")).write_text(samples.BUNDLE_OF_LINES)
        (task,) = make_plan(load_spec(spec), source).tasks
        convert(Path(folder, "staging"), {}, task, lambda _: None)


def _pattern(data: bytes) -> None:
    with suppress(ValueError, TimeoutError):  # a message, and a counted line
        UserRegex(data.decode(errors="replace")).search("it 7 r=0.5 " + "a" * 40)


def _file_names(data: bytes) -> None:
    paths = ["/" + name[:_LONGEST_NAME] for name in os.fsdecode(data).replace("\0", "").split("\n")]
    paths = [os.path.normpath(path).replace("//", "/") for path in paths if path.strip("/.")]
    streams = {StreamId.series_of(path) or StreamId(path) for path in paths if path != "/"}
    groups = group_logs(Log(stream, stream.path) for stream in streams)
    name_groups(groups, dict.fromkeys(streams, 0))
    for group in groups:
        family_of(group.launches[0])


def _from_a_file(load: Callable[[Path], object]) -> Callable[[bytes], None]:
    def read(data: bytes) -> None:
        with tempfile.NamedTemporaryFile(buffering=0) as file, suppress(UserError):
            file.write(data)
            load(Path(file.name))

    return read


def _notebook(output: Callable[[str], dict[str, object]]) -> Callable[[bytes], bytes]:
    return lambda content: files.notebook([output(content.decode(errors="replace"))]).encode()


def _event_file(content: bytes) -> bytes:
    return files.event_file() + b"".join(map(files.tfrecord, content.split(_BETWEEN_RECORDS)))


def _wandb_file(content: bytes) -> bytes:
    """Each record is one chunk, so those past the first block count as damaged."""
    bodies = (record[: 2**14] for record in content.split(_BETWEEN_RECORDS))
    return files.wandb_file() + b"".join(
        struct.pack("<IHB", crc32(b"\1" + body), len(body), 1) + body for body in bodies
    )


def _triples(content: bytes) -> list[tuple[int, str, str]]:
    """Lines of a step, a key and a value."""
    words = ([*line.split(" ", 2), "", ""] for line in content.decode(errors="replace").split("\n"))
    return [(int(step) if step.isdecimal() and len(step) < 19 else -1, key, value) for step, key, value, *_ in words]


def _tensorboard_values(content: bytes) -> bytes:
    def event(step: int, key: str, value: str) -> bytes:
        try:
            return files.event(step, tag=key, tensor={"dtype": 2, "tensor_content": struct.pack("<d", float(value))})
        except ValueError:
            return files.event(step, tag=key, tensor={"dtype": 7, "string_val": [value.encode()]})

    return files.event_file() + b"".join(event(*triple) for triple in _triples(content))


def _wandb_values(content: bytes) -> bytes:
    def record(step: int, key: str, value: str) -> dict[str, object]:
        items = [{"nested_key": key.split("."), "value_json": value}]
        if key == "stderr":
            return {"output_raw": {"line": value + "\n"}}
        return {"history": {"step": {"num": step}, "item": items}} if step else {"config": {"update": items}}

    return files.wandb_file(*(record(*triple) for triple in _triples(content)), {"exit": {"exit_code": 1}})


def _swanlab_file(content: bytes) -> bytes:
    return trackers.SWANLAB_HEADER + _wandb_file(content)[len(trackers.SWANLAB_HEADER) :]


def _number(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _swanlab_values(content: bytes) -> bytes:
    def record(step: int, key: str, value: str) -> bytes:
        if isinstance(number := _number(value), float):
            return trackers.swanlab_scalar(step % 2**64, key, number)
        return trackers.swanlab_crash(value) if step else trackers.swanlab_stderr(value)

    return trackers.swanlab_file(record(*triple)[: 2**14] for triple in _triples(content))


def _swanlab_config(data: bytes) -> None:
    run = Watch()
    run.ingests[0].state.parser.file_format("swanlab_config").is_expected = True
    to_json(run.write(data).restart().end().run)


def _database(write: Callable[[Path, list[tuple[int, str, float | str]]], None]) -> Callable[[bytes], bytes]:
    def wrap(content: bytes) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            write(
                path := Path(folder, "runs.db"), [(step, key, _number(text)) for step, key, text in _triples(content)]
            )
            return path.read_bytes()

    return wrap


def _mlflow_values(path: Path, values: list[tuple[int, str, float | str]]) -> None:
    database = trackers.Mlflow(path).begin("run", {key: value for step, key, value in values if not step})
    database.log("run", [(step, {key: value}) for step, key, value in values if step]).end("run", "FINISHED")


def _trackio_values(path: Path, values: list[tuple[int, str, float | str]]) -> None:
    database = trackers.Trackio(path).begin("run", {key: value for step, key, value in values if not step})
    database.log("run", [(step, {key: value}) for step, key, value in values if step])


def _report(path: Path) -> None:
    for run in Replayer(Config()).replay_all(find_streams([str(path)], Config())):
        to_json(run.snapshot(detail=False))


def _encoded(*texts: str) -> list[bytes]:
    return [text.encode() for text in texts]


_ROWS = files.training(3, "train/")
_HISTORY = [files.history(step, row) for step, row in _ROWS]
_ENDING = [{"preempting": {}}, {"output_logger": {"line": "KeyError: 'a'"}}, {"exit": {"exit_code": 1}}]
_EVENTS = [files.event(step, tag=key, simple_value=value)[12:-4] for step, row in _ROWS for key, value in row.items()]
_SCALARS = [trackers.swanlab_scalar(step, key, value) for step, row in _ROWS for key, value in row.items()]
_PLAIN = samples.TEXTS["dicts"][0]

TARGETS: dict[str, Target] = {
    **{name: Target(watch, _encoded(*texts)) for name, texts in samples.TEXTS.items()},
    "encodings": Target(watch, [_PLAIN.encode(one) for one in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")]),
    "notebook-text": Target(watch, _encoded(_PLAIN, *samples.TEXTS["bars"]), _notebook(lambda text: {"text": text})),
    "notebook-table": Target(
        watch, _encoded(samples.PROGRESS_TABLE), _notebook(lambda html: {"data": {"text/html": html}})
    ),
    "tensorboard-frames": Target(watch, [files.event_file(_ROWS)]),
    "tensorboard-records": Target(watch, [_BETWEEN_RECORDS.join(_EVENTS)], _event_file),
    "tensorboard-values": Target(watch, _encoded(samples.TRACKED), _tensorboard_values),
    "wandb-frames": Target(watch, [files.wandb_file(*_HISTORY)]),
    "wandb-records": Target(
        watch, [_BETWEEN_RECORDS.join(Record(**one).SerializeToString() for one in _HISTORY + _ENDING)], _wandb_file
    ),
    "wandb-values": Target(watch, _encoded(samples.TRACKED), _wandb_values),
    "swanlab-records": Target(watch, [_BETWEEN_RECORDS.join(_SCALARS)], _swanlab_file),
    "swanlab-values": Target(watch, _encoded(samples.TRACKED), _swanlab_values),
    "swanlab-config": Target(_swanlab_config, _encoded(samples.SWANLAB_CONFIG)),
    "trackio-fragments": Target(watch, _encoded(trackers.fragment("run", _ROWS, {"max_steps": 3}))),
    "trackio-values": Target(_from_a_file(_report), _encoded(samples.TRACKED), _database(_trackio_values)),
    "mlflow-values": Target(_from_a_file(_report), _encoded(samples.TRACKED), _database(_mlflow_values)),
    "database-pages": Target(
        _from_a_file(_report), [_database(one)(samples.TRACKED.encode()) for one in (_mlflow_values, _trackio_values)]
    ),
    "parquet": Target(watch, [files.parquet(files.samples(1) + files.samples(2))]),
    "masking": Target(_mask, _encoded(*samples.SECRETS)),
    "journal": Target(_journal, _encoded(samples.JOURNAL)),
    "config": Target(_from_a_file(load_config), _encoded(*samples.CONFIGS)),
    "pattern": Target(_pattern, _encoded(*samples.PATTERNS)),
    "file-names": Target(_file_names, _encoded(*samples.FILE_NAMES)),
    "bundle-lines": Target(_bundled_lines, _encoded(samples.BUNDLED_LINES)),
    "bundle-spec": Target(_from_a_file(load_spec), _encoded(samples.BUNDLE_SPEC)),
    "bundle-json": Target(_bundled_json, _encoded(*samples.TEXTS["json-documents"])),
}
