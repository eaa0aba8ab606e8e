"""The Prometheus metrics, and the text of a scrape. A figure that the log cannot give is absent, never 0."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, Generic, TypeVar, get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.utils import floatToGoString

from rollwatch.exporters.views import DaemonView, JobOutcome, JobView, is_muted, link_to
from rollwatch.processors.incidents.verdict import IncidentView
from rollwatch.processors.snapshot import HEALTH_ORDER, RunSnapshot

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MOST_LABELS = 20  # of one run, in each metric whose labels come from its log
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
Subject = TypeVar("Subject")
Reading = float | None | dict[Any, Any]  # one value, or values by their labels


@dataclass(frozen=True)
class Metric(Generic[Subject]):
    name: str
    labels: tuple[str, ...]
    help: str
    read: Callable[[Subject], Reading]


def _alerts(run: RunSnapshot) -> Reading:
    firing = {(alert.rule, alert.severity): 1 for alert in run.alerts if alert.status == "firing"}
    return {(alert.rule, alert.severity): 0 for alert in run.alerts} | firing


def _incidents(run: RunSnapshot) -> Reading:
    return {(str(one.number), one.rule, one.severity): 1 for one in run.incidents if one.status == "firing"}


def _standing(run: RunSnapshot) -> Iterator[tuple[str, IncidentView]]:
    """The incidents that are open, or were until the run ended, each with its label."""
    for one in run.incidents:
        if one.ending is None or (one.ending == "run_ended" and one.attempt == run.attempts):
            yield str(one.number), one


def _mute_ends(run: RunSnapshot) -> Reading:
    return {mute.rule or "*": mute.until for mute in sorted(run.mutes, key=lambda mute: mute.until)}


def _losses(run: RunSnapshot) -> Reading:
    window = run.windows.optimisation
    return {"total": window.loss, "grpo": window.grpo_loss, "opsd": window.opsd_loss}


def _last(signal: str) -> Callable[[RunSnapshot], Reading]:
    return lambda run: run.signals[signal].last if signal in run.signals else None


def _by_source(figure: str) -> Callable[[RunSnapshot], Reading]:
    return lambda run: {name: getattr(one, figure) for name, one in islice(run.data_sources.items(), MOST_LABELS)}


def _latest_jobs(daemon: DaemonView) -> dict[tuple[str, str], JobView]:
    finished = sorted((job for job in daemon.jobs if job.finished_at), key=lambda job: job.finished_at or 0)
    return {(job.name, job.run or ""): job for job in finished}


def _job_outcomes(daemon: DaemonView) -> Reading:
    return {
        (name, outcome): counts.get(outcome, 0)
        for name, counts in daemon.job_outcomes.items()
        for outcome in get_args(JobOutcome)
    }


# fmt: off
RUN_METRICS: tuple[Metric[RunSnapshot], ...] = (
    Metric("run_health", (), "0 ok, 1 unknown, 2 warning, 3 critical.", lambda r: HEALTH_ORDER[::-1].index(r.health)),
    Metric("run_state", ("state",), "1 for the state that the run is in.", lambda r: {r.state: 1}),
    Metric("alert_firing", ("rule", "severity"), "1 while an alert fires, and 0 once it has resolved.", _alerts),
    Metric("incident_open", ("incident", "rule", "severity"), "1 for each open incident, by its leading rule.",
           _incidents),
    Metric("incident_acknowledged", ("incident", "severity"), "1 while an incident is acknowledged, and else 0.",
           lambda r: {(number, one.severity): one.acknowledged_at is not None for number, one in _standing(r)}),
    Metric("incident_muted", ("incident", "severity"), "1 while a mute covers an incident, and else 0.",
           lambda r: {(number, one.severity): is_muted(one, r.mutes) for number, one in _standing(r)}),
    Metric("incident_onset_step", ("incident",), "The step at which an incident's fault began.",
           lambda r: {number: one.onset_step for number, one in _standing(r)}),
    Metric("incident_value", ("incident", "key"), "The level now of each signal or key that an incident is about.",
           lambda r: {(str(one.incident), one.name): one.now for one in r.figures}),
    Metric("incident_value_before", ("incident", "key"), "Its level before the onset.",
           lambda r: {(str(one.incident), one.name): one.before for one in r.figures}),
    Metric("mute_end_timestamp_seconds", ("rule",), "When the mute of a rule ends; * is every rule.", _mute_ends),
    Metric("train_records_total", (), "Training records read, over all attempts.", lambda r: r.train_records),
    Metric("validation_records_total", (), "Validation records read.", lambda r: r.validation_records),
    Metric("attempts_total", (), "Times that the run has started.", lambda r: r.attempts),
    Metric("step", (), "The latest step, which may be an estimate.", lambda r: r.step),
    Metric("total_steps", (), "Steps that the trainer means to take.", lambda r: r.total_steps),
    Metric("eta_seconds", (), "Time left at the current pace.", lambda r: r.eta_seconds),
    Metric("last_event_timestamp_seconds", (), "When the log last grew.", lambda r: r.last_event_at),
    Metric("last_crash_timestamp_seconds", (), "When the run last crashed.", lambda r: r.last_crash_at),
    Metric("lines_skipped_total", ("reason",), "Lines or labels passed over.",
           lambda r: {"unparsable": 0, "too_long": 0} | r.skipped),

    Metric("routing_ratio", ("mode",), "Share of rank 0's samples sent to each mode.",
           lambda r: r.windows.routing.shares),
    Metric("routing_all_ranks_ratio", ("mode",), "Share of all ranks' samples sent to each mode, from debug lines.",
           lambda r: r.windows.routing.all_ranks_shares),
    Metric("routing_mask_ratio", (), "Share of rank 0's samples under the OPSD mask.",
           lambda r: r.windows.routing.mask_ratio),

    Metric("reward_mean", ("component",), "Mean reward; the whole is component total.",
           lambda r: r.windows.rewards.means),
    Metric("reward_zero_ratio", ("component",), "Share of samples paid exactly 0, where the log counts them.",
           lambda r: r.windows.rewards.zero_ratios),
    Metric("reward_zero_record_ratio", ("component",), "Share of records whose mean reward is exactly 0.",
           lambda r: r.windows.rewards.zero_record_ratios),
    Metric("reward_missing_ratio", ("component",), "Share of records, or of rollouts, that have no reward.",
           lambda r: r.windows.rewards.missing_ratios),
    Metric("source_reward_mean", ("source",), "Mean reward of each data source.", _by_source("reward")),
    Metric("source_reward_zero_ratio", ("source",), "Share of a source's samples paid exactly 0.",
           _by_source("zero_ratio")),
    Metric("source_failed_ratio", ("source",), "Share of a source's rollouts that fail.", _by_source("failed_ratio")),
    Metric("source_validation_score", ("source",), "The latest validation score of each source.",
           _by_source("validation")),
    Metric("sources_left_out", (), "Data sources past the limit on series.",
           lambda r: max(len(r.data_sources) - MOST_LABELS, 0) if r.data_sources else None),
    Metric("failed_ratio", ("key",), "Share of rollouts or tool calls that are lost, by the key that counts them.",
           lambda r: dict(islice(r.failed_ratios.items(), MOST_LABELS))),
    Metric("phase_ratio", ("phase",), "Share of a step's time that each phase takes.",
           lambda r: dict(islice(r.phases.items(), MOST_LABELS))),
    Metric("tied_groups_ratio", (), "Share of groups whose rewards are all equal.",
           lambda r: r.windows.rewards.tied_groups_ratio),
    Metric("tied_groups_lower_bound_ratio", (), "Share of records with every group tied, where groups are not counted.",
           lambda r: r.windows.rewards.tied_groups_lower_bound_ratio),
    Metric("invalid_payload_ratio", (), "Share of completions whose payload is invalid.",
           lambda r: r.windows.rewards.invalid_payload_ratio),
    Metric("invalid_action_ratio", (), "Invalid actions per completion, up to 1.",
           lambda r: r.windows.rewards.invalid_action_ratio),

    Metric("length_tokens", (), "Mean completion length.", lambda r: r.windows.generation.length_tokens),
    Metric("eos_ratio", (), "Share of completions that end with EOS.", lambda r: r.windows.generation.eos_ratio),
    Metric("truncated_ratio", (), "Share of completions cut off at the cap.",
           lambda r: r.windows.generation.truncated_ratio),
    Metric("one_token_ratio", (), "Share of completions of one token, where the log counts them.",
           lambda r: r.windows.generation.one_token_ratio),
    Metric("bracket_then_eos_ratio", (), "Share of completions that are one bracket and then EOS.",
           lambda r: r.windows.generation.bracket_then_eos_ratio),
    Metric("repetition_ratio", (), "Share of completions that loop.", lambda r: r.windows.generation.repetition_ratio),

    Metric("loss", ("kind",), "Mean loss: total, grpo or opsd.", _losses),
    Metric("grad_norm", (), "Mean gradient norm.", lambda r: r.windows.optimisation.grad_norm),
    Metric("entropy", (), "Mean token entropy.", lambda r: r.windows.optimisation.entropy),
    Metric("kl", (), "Mean KL divergence from the reference policy.", lambda r: r.windows.optimisation.kl),
    Metric("validation_score", (), "The latest validation score.", _last("validation")),
    Metric("validation_loss", (), "The latest validation loss.", _last("validation_loss")),

    Metric("value", ("key",), "The latest value of each key in metrics.keys.", lambda r: r.values),
    Metric("values_left_out", (), "Keys that match metrics.keys, and are past its limits.",
           lambda r: r.values_left_out),
)

DAEMON_METRICS: tuple[Metric[DaemonView], ...] = (
    Metric("build_info", ("version",), "Always 1.", lambda d: {d.version: 1}),
    Metric("ready", (), "1 while /readyz answers 200.", lambda d: d.ready),
    Metric("run_info", ("run", "url"), "Always 1. The link to a run's page, given http.public_url.",
           lambda d: {(run, link_to(d.public_url, run)): 1 for run in d.behind_bytes} if d.public_url else None),
    Metric("behind_bytes", ("run",), "Bytes written and not yet read.", lambda d: d.behind_bytes),
    Metric("runs_refused", (), "Logs not watched because of the limit on runs.", lambda d: d.runs_refused),
    Metric("sources_unreadable", (), "Folders that cannot be searched for logs.", lambda d: d.sources_unreadable),
    Metric("commit_failures_total", (), "Failed writes to the state file.", lambda d: d.commit_failures),
    Metric("reload_failures_total", (), "Configs refused on reload.", lambda d: d.reload_failures),
    Metric("internal_errors_total", ("part",), "Bugs caught and contained.", lambda d: d.internal_errors),
    Metric("outbox_depth", (), "Notifications waiting to be delivered.", lambda d: d.outbox_depth),
    Metric("outbox_oldest_timestamp_seconds", (), "When the oldest of them was queued.", lambda d: d.outbox_oldest),
    Metric("notifications_total", ("outcome",), "Delivery attempts: sent, retried or dropped.",
           lambda d: d.notifications),
    Metric("job_runs_total", ("name", "outcome"), "Finished runs of each job.", _job_outcomes),
    Metric("jobs_pending", ("status",), "Jobs queued or running.",
           lambda d: {status: sum(job.status == status for job in d.jobs) for status in ("queued", "running")}),
    Metric("job_last_outcome", ("name", "run", "outcome"), "1 for how a job last ended on a run.",
           lambda d: {(*key, job.status): 1 for key, job in _latest_jobs(d).items()}),
    Metric("job_last_finished_timestamp_seconds", ("name", "run"), "When a job last ended on a run.",
           lambda d: {key: job.finished_at for key, job in _latest_jobs(d).items()}),
)
# fmt: on


class _Family(Generic[Subject]):
    def __init__(self, metric: Metric[Subject], *first_labels: str) -> None:
        name, kind = f"rollwatch_{metric.name}", "counter" if metric.name.endswith("_total") else "gauge"
        places = {label: place for place, label in enumerate((*first_labels, *metric.labels), 1)}
        labels = ",".join(f'{label}="{{{places[label]}}}"' for label in sorted(places))
        self._line = (f"{name}{{{{{labels}}}}} {{0}}\n" if labels else f"{name} {{0}}\n").format
        self._heading = f"# HELP {name} {metric.help}\n# TYPE {name} {kind}\n".encode()
        self._read = metric.read
        self._lines = bytearray()  # a string for each line would take three times the memory

    def add(self, subject: Subject, *first_labels: str) -> None:
        if isinstance(reading := self._read(subject), dict):
            for labels, value in reading.items():
                if value is not None:
                    escaped = map(_escaped, labels) if isinstance(labels, tuple) else (_escaped(labels),)
                    self._lines += self._line(_number(value), *first_labels, *escaped).encode()
        elif reading is not None:
            self._lines += self._line(_number(reading), *first_labels).encode()

    def take_text(self) -> bytes:
        lines, self._lines = self._lines, bytearray()
        return self._heading + lines if lines else b""


class Scrape:
    """One answer to Prometheus. Runs are added one by one, so that the caller can pause between them."""

    def __init__(self) -> None:
        self._of_runs = [_Family(metric, "run") for metric in RUN_METRICS]

    def add(self, run: RunSnapshot) -> None:
        name = _escaped(run.name)
        for family in self._of_runs:
            family.add(run, name)

    def pieces(self, daemon: DaemonView) -> list[bytes]:
        """Return the scrape in pieces, only once. Joined, it would be copied twice more on its way to the socket."""
        of_daemon = [_Family(metric) for metric in DAEMON_METRICS]
        for family in of_daemon:
            family.add(daemon)
        families: list[_Family[Any]] = [*self._of_runs, *of_daemon]
        ProcessCollector(registry=(registry := CollectorRegistry()))
        return [*filter(None, (one.take_text() for one in families)), generate_latest(registry)]


@lru_cache(maxsize=256)
def _escaped(label: str) -> str:
    return label.translate(_ESCAPES)


def _number(value: Any) -> str:
    return repr(float(value)) if abs(value) < 1e6 else floatToGoString(value)  # type: ignore[no-untyped-call]
