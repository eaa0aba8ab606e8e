"""What a job's placeholders stand for."""

import os
from pathlib import PurePath

from rollwatch.daemon.jobs.supervisor import Subject
from rollwatch.daemon.service.watched import WatchedRun, open_streams
from rollwatch.daemon.sources import places
from rollwatch.daemon.store.schema import CheckpointSearch
from rollwatch.processors.incidents.alerts import Alert

_OUTPUT_SETTINGS = ("output_dir", "default_local_dir", "save_path", "save_dir")


def subject_of(run: WatchedRun, alert: Alert | None = None) -> Subject:
    values = {
        "run": run.name,
        "source": run.source,
        "verdict": run.snapshot().verdict,
        "step": alert.step if alert else run.life.step,
        "rule": alert and alert.rule,
        "severity": alert and alert.severity,
    }
    return Subject({name: str(value) for name, value in values.items() if value is not None}, _checkpoint_search(run))


def first_onset(run: WatchedRun) -> int | None:
    """Of any fault that still stands."""
    faults = [one for one in run.book.alerts if one.incident and one.attempt == run.life.attempt]
    onsets = [one.onset_step for one in faults if one.ending in (None, "run_ended") and one.onset_step is not None]
    return min(onsets, default=None)


def _checkpoint_search(run: WatchedRun) -> CheckpointSearch:
    life, onset, streams = run.life, first_onset(run), open_streams(run.header)
    outputs = [value for name, value in run.state.settings.items() if name.rpartition(".")[2] in _OUTPUT_SETTINGS]
    outputs += [places.path_of(path) for path in streams if places.kind_of(path) == "checkpoints"]
    outputs += [str(PurePath(path).parent) for path in streams if places.kind_of(path) in ("callback", "state")]
    logged = life.checkpoint_before(onset)
    return CheckpointSearch(
        run=run.key,
        before_step=onset,
        logged=list(life.checkpoints),
        as_logged=logged.path if logged else None,
        outputs=outputs,
        logs=[os.fsencode(places.path_of(path)) for path in streams if path.startswith("/")],
    )
