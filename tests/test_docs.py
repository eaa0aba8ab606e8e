"""The manual's lists and examples are true."""

import re
from pathlib import Path

import msgspec
import pytest

from rollwatch.daemon.cli import COMMANDS
from rollwatch.daemon.config.jobs import JobSpec
from rollwatch.daemon.config.settings import Config, load_config
from rollwatch.daemon.runs.ingest import Ingest, IngestState
from rollwatch.daemon.runs.pipeline import Pipeline, PipelineState, Read
from rollwatch.daemon.sources.framing import Reading
from rollwatch.exporters.chat import Notification
from rollwatch.exporters.prometheus.metrics import DAEMON_METRICS, RUN_METRICS
from rollwatch.exporters.views import JobView
from rollwatch.processors import state
from rollwatch.processors.assembly.writers import StreamInfo
from rollwatch.processors.incidents.verdict import AlertView, IncidentView
from rollwatch.processors.rules import RULES_BY_NAME, base
from rollwatch.processors.rules.checks import Check
from rollwatch.processors.run import Run
from rollwatch.processors.signals import RECORD_SIGNALS, VALIDATION_SIGNALS
from rollwatch.processors.snapshot import RunSnapshot
from tests.support.logs import events_of, trl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def page(name, heading=None):
    text = (ROOT / "docs" / f"{name}.md").read_text()
    return text.split(f"## {heading}\n")[1].split("\n## ")[0] if heading else text


def rows(text):
    """Table rows by each name in their first cell."""
    cells = re.findall(r"^\| (`[^|]+`) \|(.*)$", text, re.MULTILINE)
    return {name: row for names, row in cells for name in re.findall(r"`([^`]+)`", names)}


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_every_metric_is_listed_with_its_labels():
    listed = {name: tuple(re.findall(r"`(\w+)`", row.split("|")[0])) for name, row in rows(page("metrics")).items()}
    assert listed == {f"rollwatch_{metric.name}": metric.labels for metric in (*RUN_METRICS, *DAEMON_METRICS)}


def test_every_rule_is_listed_with_its_defaults():
    section = page("rules", "Settings")
    listed = {name: {} for name in re.findall(r"`(\w+)`", section.rsplit("|", 1)[1])}  # named below the table
    listed |= {name: dict(re.findall(r"`(\w+) = ([\d.]+)`", row)) for name, row in rows(section).items()}
    common = base.Rule.__struct_fields__
    assert listed == {
        name: {key: str(value) for key, value in msgspec.structs.asdict(rule()).items() if key not in common}
        for name, rule in RULES_BY_NAME.items()
    }


def test_every_config_key_is_listed():
    keys = set()
    for field in msgspec.inspect.type_info(Config).fields:
        table = getattr(field.type, "item_type", field.type)
        inner = getattr(table, "fields", ()) if field.encode_name not in ("job", "check") else ()
        keys |= {f"{field.encode_name}.{one.encode_name}" for one in inner} or {field.encode_name}
    assert rows(page("configuration", "Keys")).keys() == keys
    assert rows(page("jobs", "Keys").split("| Trigger")[0]).keys() == set(JobSpec.__struct_fields__)
    assert rows(page("checks", "Keys")).keys() == set(Check.__struct_fields__)


def test_every_signal_json_field_and_command_is_named():
    assert rows(page("formats", "Signals")).keys() == {"step", *RECORD_SIGNALS, *VALIDATION_SIGNALS}
    named = set(re.findall(r'[`"](\w+)[`"]', page("json")))
    for shape in RunSnapshot, AlertView, IncidentView, JobView, Notification:
        assert set(shape.__struct_fields__) - named == set()
    assert [name for name in COMMANDS if not re.search(rf"(`|rollwatch ){name}\b", PAGES[0].read_text())] == []


@pytest.mark.parametrize("name", ["checks", "configuration", "formats", "jobs"])
def test_every_config_example_loads(name, tmp_path):
    examples = blocks(page(name), "toml")
    assert examples
    for example in examples:
        (path := tmp_path / "example.toml").write_text(example)
        assert load_config(path) != Config()


def test_the_custom_formats_read_the_lines_beside_them(tmp_path):
    (path := tmp_path / "example.toml").write_text(blocks(page("formats"), "toml")[0])
    for line in blocks(page("formats"), "text")[0].splitlines():
        pipeline = Pipeline(PipelineState("lab-1", ["lab-1.log"], [StreamInfo()]), config := load_config(path))
        pipeline.feed(
            [Read(0, Ingest(IngestState(), config.formats_for("lab-1")).take(Reading(line.encode() + b"\n")))]
        )
        assert sorted(signal.last for signal in pipeline.snapshot().signals.values()) == [0.1, 0.62, 311]


def test_the_example_rule_works():
    names = {}
    exec(blocks(page("extending"), "python")[0], names)
    run = Run(state.RunState(), [names["SlowSteps"]()])
    run.apply(events_of(trl(1, 50, step_time=lambda step: 10.0 if step < 40 else 90.0)))
    assert [(alert.text, alert.onset_step) for alert in run.state.alert_log.alerts] == [
        ("A step takes 90 s (baseline 10 s)", 40)
    ]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists()
        assert not anchor or anchor in re.findall(
            r"^#+-(.*)", linked.read_text().lower().replace(" ", "-").replace("?", ""), re.MULTILINE
        )


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(([^)#]+)", PAGES[0].read_text()))
    assert {str(path.relative_to(ROOT)) for path in PAGES[1:]} - linked == set()
