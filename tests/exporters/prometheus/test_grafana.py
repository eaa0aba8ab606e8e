"""The dashboard, checked without Grafana: against its published types, and against a real Prometheus."""

import json
import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

from tests.support.logs import ABSENT, FINISHED, append, multi_task, trl, verl
from tests.support.processes import ROLLWATCH, eventually, free_port, http_get, program
from tests.support.servers import Prometheus, install, rewrite

TEXT = (files("rollwatch.exporters") / "prometheus/files/grafana-dashboard.json").read_text()
DASHBOARD = json.loads(TEXT)
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}

SCHEMA = Path(sys.prefix, "grafana-schema")
INSTALL_SCHEMA = f"npm install --no-save --ignore-scripts --prefix {SCHEMA} @grafana/schema@13.2.3 typescript@5.9.3"
TYPES = """
import type { AnnotationQuery, Dashboard, DataQuery } from "@grafana/schema";
import type { Options } from "@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen";

// JSON holds an enum's value, where TypeScript wants its name.
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;
// The Prometheus data source adds these keys to the core schema.
type Annotation = AnnotationQuery<DataQuery & { expr: string }> & { titleFormat: string; tagKeys: string };
type Checked = Json<Omit<Dashboard, "annotations"> & { annotations: { list: Annotation[] } }>;
"""
# The schema takes any string for these.
PANEL_TYPES = {"row", "stat", "table", "timeseries", "state-timeline"}
UNITS = {"none", "short", "percentunit", "s", "bytes", "dateTimeFromNow"}
MISTAKES = {
    "misspelt": ('"gridPos"', '"gridPoss"'),
    "mistyped": ('"multi": true', '"multi": "yes"'),
    "not_in_enum": ('"mode": "absolute"', '"mode": "relative"'),
}


def test_it_fits_grafanas_schema_and_mistakes_do_not(tmp_path):
    node, compiler = program("node"), SCHEMA / "node_modules/typescript/bin/tsc"
    if not compiler.exists():
        pytest.skip(f"Grafana's schema is not installed: {INSTALL_SCHEMA}")
    (tmp_path / "node_modules").symlink_to(SCHEMA / "node_modules")
    tables = json.dumps([panel.get("options", {}) for panel in PANELS if panel["type"] == "table"])
    texts = {"shipped": TEXT} | {name: TEXT.replace(*change, 1) for name, change in MISTAKES.items()}
    for name, text in texts.items():
        code = f"{TYPES}const dashboard: Checked = {text};\nconst tables: Json<Partial<Options>>[] = {tables};"
        (tmp_path / f"{name}.ts").write_text(code)
    options = ["--noEmit", "--strict", "--skipLibCheck", "--module", "preserve", "--lib", "es2020"]
    command = [node, compiler, *options, *(f"{name}.ts" for name in texts)]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300).stdout
    assert set(re.findall(r"(?m)^(\w+)\.ts\(", output)) == set(MISTAKES), output


def test_it_uses_only_built_in_panels_and_units():
    assert {panel["type"] for panel in DASHBOARD["panels"]} == PANEL_TYPES
    assert set(re.findall(r'"unit"(?:, "value")?: "(.*?)"', json.dumps(DASHBOARD))) == UNITS


def test_it_can_be_provisioned_with_any_data_source():
    datasource, *variables = DASHBOARD["templating"]["list"]
    assert (datasource["type"], datasource["name"]) == ("datasource", "datasource")
    assert [variable["name"] for variable in variables] == ["instance", "run", "key"]
    assert all(one["datasource"] == DATASOURCE for one in (*PANELS, *variables, *DASHBOARD["annotations"]["list"]))
    assert "__inputs" not in DASHBOARD  # only an import by hand fills these in


def test_panels_have_their_own_ids_and_places():
    ids = [panel["id"] for panel in DASHBOARD["panels"]]
    cells = [
        (place["x"] + across, place["y"] + down)
        for place in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for across in range(place["w"])
        for down in range(place["h"])
    ]
    assert len(set(ids)) == len(ids)
    assert len(set(cells)) == len(cells)
    assert max(across for across, _ in cells) == 23


@pytest.fixture
def daemon_urls(tmp_path, start_daemon):
    """The demo, and a daemon with what the demo lacks: a job, an exported key, validation and other trainers' signals."""
    address = f"127.0.0.1:{free_port()}"
    command = [*ROLLWATCH, "demo", "--listen", address, "--step-seconds", "0.05"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as demo:
        try:
            config, logs = tmp_path / "rollwatch.toml", tmp_path / "logs"
            config.write_text(
                'metrics.keys = ["kl"]\n[[job]]\nname = "archive"\non = "run_finished"\ncommand = ["true"]'
            )
            logs.mkdir()
            batch = {"message": "reward_batch", "count": 8, "mean_reward": 1, "invalid_payloads": 1}
            (logs / "roles.log").write_text(json.dumps(batch) + "\n")
            (logs / "verl.log").write_text(verl(1) + verl(2, val__reward=0.5))
            (logs / "tasks.log").write_text(multi_task(["math", "code"]))
            daemon = start_daemon(logs, "--config", config)
            # A log that was there first is a backlog, whose end starts no job.
            (logs / "trl.log").write_text(trl(1, 5, tied=ABSENT) + "{'eval_loss': 0.4, 'epoch': 0.1}\n")
            daemon.read("trl", 5)
            append(logs / "trl.log", FINISHED)
            eventually(lambda: daemon.jobs("ok"))
            eventually(lambda: "rollwatch_incident_open" in http_get(f"http://{address}/metrics")[1])
            yield [f"http://{address}", daemon.url]
        finally:
            demo.terminate()


def as_sent(expression, run=".+"):
    """As Grafana would send it, less the fallback that would let any query pass."""
    filled = expression.replace("$instance", ".+").replace("$run", run).replace("$key", ".+")
    return filled.replace("$__rate_interval", "1m").removesuffix(" or vector(0)")


def test_the_metrics_pass_the_linter_and_every_query_returns_data(tmp_path, daemon_urls):
    for url in daemon_urls:
        command, metrics = [program("promtool"), "check", "metrics"], http_get(f"{url}/metrics")[1]
        linted = subprocess.run(command, input=metrics, capture_output=True, text=True, timeout=120)
        assert (linted.returncode, linted.stderr) == (0, "")

    install("prometheus", tmp_path, *(f"--target={url.removeprefix('http://')}" for url in daemon_urls))
    rewrite(tmp_path / "prometheus.yml", {"interval: 15s": "interval: 1s", '"127.0.0.1:9093"': ""})
    # Each query, with the labels that its panel or variable reads from the answer.
    queries = {
        target["expr"]: re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))
        for panel in PANELS
        for target in panel["targets"]
    }
    for annotation in DASHBOARD["annotations"]["list"]:
        queries[annotation["target"]["expr"]] = re.findall(r"\{\{(\w+)\}\}", annotation["titleFormat"])
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        queries[selector] = [label]

    with Prometheus(tmp_path) as prometheus:
        eventually(lambda: len(prometheus.query("count_over_time(rollwatch_ready[1m]) >= 2")) == len(daemon_urls))
        answers = {query: prometheus.query(as_sent(query)) for query in queries}
        chosen = [one for query in queries if "$run" in query for one in prometheus.query(as_sent(query, "healthy"))]
    assert [query for query, answer in answers.items() if not answer] == []
    assert [query for query, labels in queries.items() if set(labels) - answers[query][0]["metric"].keys()] == []
    assert {one["metric"].get("run", "healthy") for one in chosen} == {"healthy"}
