"""The files of Prometheus, Alertmanager and Grafana."""

import argparse
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from rollwatch.daemon.cli.setup.plan import File, Plan, folder_for, literal, with_line
from rollwatch.daemon.config.settings import WEBHOOK_VARIABLE
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.service.posting import format_for, service_at
from rollwatch.daemon.service.webhooks import http_url

_USUAL_ALERTMANAGER = "127.0.0.1:9093"
# Alertmanager calls an alert resolved, in green, even if its run has died. It cannot tell that from a recovery.
_IF_FIRING = '{{ if eq .Status "firing" }}'
_CHAT_TITLE = _IF_FIRING + "FIRING{{ else }}CLOSED{{ end }}: {{ .CommonLabels.alertname }} {{ .CommonLabels.run }}"
_CHAT_TEXT = (
    "{{ range .Alerts }}" + _IF_FIRING + "{{ .Annotations.summary }} {{ .Annotations.description }}{{ else }}"
    "This need not be a recovery: an alert also closes when its run ends or is stopped. It was: "
    "{{ .Annotations.summary }}{{ end }}\n{{ end }}"
)
_SLACK_COLOUR = _IF_FIRING + "danger{{ else }}#667085{{ end }}"


def rules_plan(args: argparse.Namespace) -> Plan:
    path = folder_for(args, "/etc/prometheus", "prometheus") / "rollwatch.rules.yml"
    return Plan([File(path, monitoring_file(path.name))], "list it under rule_files, and reload Prometheus")


def prometheus_plan(args: argparse.Namespace) -> Plan:
    rules = rules_plan(args).files[0]
    targets, alertmanagers = (list(dict.fromkeys(given or [])) for given in (args.target, args.alertmanager))
    text = prometheus_config(targets, args.token_file, alertmanagers)
    config = File(rules.path.with_name("prometheus.yml"), text)
    return Plan([config, rules], _reloading(args, "prometheus", config))


def alertmanager_plan(args: argparse.Namespace) -> Plan:
    path = folder_for(args, "/etc/prometheus", "prometheus") / "alertmanager.yml"
    if args.webhook:
        url = http_url(args.webhook, "--webhook")
        chat_format, service = format_for(url), service_at(url)
        if service and chat_format not in ("slack", "discord"):
            raise UserError(
                f"Alertmanager cannot write the messages that this {service} webhook takes; "
                f"give the URL to the daemon instead, in {WEBHOOK_VARIABLE} or a [[webhook]]"
            )
        config = File(path, alertmanager_config(str(url), chat_format), secret_of="prometheus")
    else:
        config = File(path, monitoring_file(path.name))
    warnings = [] if args.webhook or not args.install else [f"no --webhook was given; set the receiver in {path}"]
    return Plan([config], _reloading(args, "prometheus-alertmanager", config), warnings)


def grafana_plan(args: argparse.Namespace) -> Plan:
    folder = folder_for(args, "/etc/grafana", "grafana")
    by_hand = f"start Grafana with GF_PATHS_PROVISIONING={folder / 'provisioning'}"
    next_step = by_hand if args.user or args.dir else "sudo systemctl restart grafana-server"
    return Plan(grafana_files(folder), next_step)


def _reloading(args: argparse.Namespace, service: str, file: File) -> str:
    return (
        f"start {service} with --config.file={file.path}"
        if args.user or args.dir
        else f"sudo systemctl reload {service}"
    )


def monitoring_file(name: str) -> str:
    return files("rollwatch.exporters.prometheus").joinpath("files").joinpath(name).read_text("utf-8")


def prometheus_config(targets: Sequence[str], token_file: Path | None, alertmanagers: Sequence[str]) -> str:
    text = monitoring_file("prometheus.yml")
    if alertmanagers:
        text = text.replace(literal([_USUAL_ALERTMANAGER]), literal(alertmanagers))
    if targets:
        text = with_line(text, "- targets:", f"- targets: {literal(targets)}")
    if token_file:
        text = with_line(text, "authorization:", f"authorization: {{credentials_file: {literal(str(token_file))}}}")
    return text


def alertmanager_config(url: str, chat_format: str) -> str:
    slack = {"api_url": url, "title": _CHAT_TITLE, "fallback": _CHAT_TITLE, "text": _CHAT_TEXT, "color": _SLACK_COLOUR}
    key, settings = {
        "json": ("webhook_configs", {"url": url}),
        "slack": ("slack_configs", slack),
        "discord": ("discord_configs", {"webhook_url": url, "title": _CHAT_TITLE, "message": _CHAT_TEXT}),
    }[chat_format]
    line = f"{key}: {literal([{**settings, 'send_resolved': True}])}"
    return with_line(monitoring_file("alertmanager.yml"), "webhook_configs:", line)


def grafana_files(folder: Path) -> list[File]:
    dashboards = folder / "dashboards/rollwatch"
    provider = with_line(monitoring_file("grafana-dashboards.yml"), "path:", f"path: {literal(str(dashboards))}")
    return [
        File(dashboards / "rollwatch.json", monitoring_file("grafana-dashboard.json")),
        File(folder / "provisioning/dashboards/rollwatch.yml", provider),
        File(folder / "provisioning/datasources/rollwatch.yml", monitoring_file("grafana-datasources.yml")),
    ]
