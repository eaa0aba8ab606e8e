"""Fills in the shipped deployment files, and puts them in place without losing anyone's changes."""

import grp
import json
import os
import pwd
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from itertools import takewhile
from pathlib import Path

from rollwatch.daemon.atomic import write_atomically
from rollwatch.daemon.config.settings import Config
from rollwatch.daemon.errors import UserError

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


@dataclass(frozen=True)
class File:
    path: Path
    text: str
    secret_of: str | None = None  # the one group that may read it


def monitoring_file(name: str) -> str:
    return files("rollwatch.exporters.prometheus").joinpath("files").joinpath(name).read_text("utf-8")


def _systemd_file(name: str) -> str:
    return files("rollwatch.systemd").joinpath(name).read_text("utf-8")


def _with_line(text: str, start: str, line: str) -> str:
    """Replaces the last line that begins with `start`, whether or not it is commented out."""
    *_, found = re.finditer(rf"(?m)^( *)#?{re.escape(start)}.*$", text)
    return f"{text[: found.start()]}{found[1]}{line}{text[found.end() :]}"


def _literal(value: object) -> str:
    """JSON's strings and lists are also TOML's and YAML's."""
    return json.dumps(value, ensure_ascii=False)


def _unit_word(word: object) -> str:
    text = str(word).replace("%", "%%")
    return text if re.fullmatch(r"[\w%/.,:+=@-]+", text) else _literal(text)


def starter_config(sources: Sequence[str], listen: str | None, state_dir: Path | None, token_file: Path | None) -> str:
    text = _systemd_file("rollwatch.toml")
    for key, value in {"sources": sources, "listen": listen, "state_dir": state_dir, "token_file": token_file}.items():
        if value:
            text = _with_line(text, f"{key} =", f"{key} = {_literal(str(value) if isinstance(value, Path) else value)}")
    return text


def _with_paths(unit: str, config_path: Path) -> str:
    # Through the interpreter, since the `rollwatch` script need not be on systemd's PATH, or exist at all.
    words = sys.executable, "-P", "-m", "rollwatch", "run", "--config", str(config_path).replace("$", "$$")
    unit = _with_line(unit, "ExecStart=", f"ExecStart={' '.join(map(_unit_word, words))}")
    secrets = str(config_path.with_name("environment")).replace("%", "%%")  # this setting takes no quotes
    return _with_line(unit, "EnvironmentFile=", f"EnvironmentFile=-{secrets}")


def user_unit(config_path: Path) -> str:
    return _with_paths(_systemd_file("rollwatch-user.service"), config_path)


def system_unit(config_path: Path, user: str | None, writable: Sequence[Path], *, reads_journal: bool) -> str:
    unit = _with_paths(_systemd_file("rollwatch.service"), config_path)
    if user:
        unit = _with_line(unit, "DynamicUser=", f"User={user}")
        unit = _with_line(unit, "# A dynamic user", "# It reads the logs that this user can.")
    if reads_journal:
        unit = _with_line(unit, "SupplementaryGroups=", "SupplementaryGroups=systemd-journal")
    if writable:
        # With the dash, a folder that is missing fails its job and does not keep the daemon from starting.
        folders = " ".join(_unit_word(f"-{folder}") for folder in writable)
        unit = _with_line(unit, "ReadWritePaths=", f"ReadWritePaths={folders}")
    return unit


def folders_written(config: Config) -> Iterator[Path]:
    """Both a bundle and the dashboard JSON are swapped in from beside their place, so they need its parent."""
    outputs = [config.dashboard_json, *(job.bundle.out for job in config.jobs if job.bundle)]
    folders = [Path(output).parent for output in outputs if output] + [Path(config.state_dir or "")]
    folders += (Path(job.keep_checkpoint.out) for job in config.jobs if job.keep_checkpoint)
    for folder in folders:
        fixed = Path(*takewhile(lambda part: "{" not in part, folder.parts))
        if fixed.is_absolute() and len(fixed.parts) > 1:
            yield fixed


def closed_folder(path: Path, user: pwd.struct_passwd | None) -> Path | None:
    """The first folder on the way to `path` that this user, or a dynamic one, may not enter. Ignores ACLs."""
    groups = os.getgrouplist(user.pw_name, user.pw_gid) if user else []
    for folder in [*reversed(path.parents), path]:
        with suppress(OSError):
            status = folder.stat()
            bit = 0o100 if user and status.st_uid == user.pw_uid else 0o010 if status.st_gid in groups else 0o001
            if folder.is_dir() and not status.st_mode & bit:
                return folder
    return None


def prometheus_config(targets: Sequence[str], token_file: Path | None, alertmanagers: Sequence[str]) -> str:
    text = monitoring_file("prometheus.yml")
    if alertmanagers:
        text = text.replace(_literal([_USUAL_ALERTMANAGER]), _literal(alertmanagers))
    if targets:
        text = _with_line(text, "- targets:", f"- targets: {_literal(targets)}")
    if token_file:
        text = _with_line(text, "authorization:", f"authorization: {{credentials_file: {_literal(str(token_file))}}}")
    return text


def alertmanager_config(url: str, chat_format: str) -> str:
    slack = {"api_url": url, "title": _CHAT_TITLE, "fallback": _CHAT_TITLE, "text": _CHAT_TEXT, "color": _SLACK_COLOUR}
    key, settings = {
        "json": ("webhook_configs", {"url": url}),
        "slack": ("slack_configs", slack),
        "discord": ("discord_configs", {"webhook_url": url, "title": _CHAT_TITLE, "message": _CHAT_TEXT}),
    }[chat_format]
    line = f"{key}: {_literal([{**settings, 'send_resolved': True}])}"
    return _with_line(monitoring_file("alertmanager.yml"), "webhook_configs:", line)


def grafana_files(folder: Path) -> list[File]:
    dashboards = folder / "dashboards/rollwatch"
    provider = _with_line(monitoring_file("grafana-dashboards.yml"), "path:", f"path: {_literal(str(dashboards))}")
    return [
        File(dashboards / "rollwatch.json", monitoring_file("grafana-dashboard.json")),
        File(folder / "provisioning/dashboards/rollwatch.yml", provider),
        File(folder / "provisioning/datasources/rollwatch.yml", monitoring_file("grafana-datasources.yml")),
    ]


def install(wanted: Iterable[File], *, force: bool) -> Iterator[str]:
    """Says what became of each file. If one is in the way, none is written."""
    try:
        present = {file: file.path.read_bytes() if file.path.exists() else None for file in wanted}
        differing = [file for file, content in present.items() if content not in (None, file.text.encode())]
        if differing and not force:
            names = " and ".join(str(file.path) for file in differing)
            raise UserError(f"this would overwrite {names}; add --force to replace it and keep a copy")
        for file, content in present.items():
            if content == file.text.encode():
                yield f"unchanged {file.path}"
                continue
            note = f" (the old one is {_keep_copy(file.path).name})" if file in differing else ""
            _write(file)
            yield f"wrote {file.path}{note}"
    except OSError as error:
        remedy = "use sudo, --user or --dir" if isinstance(error, PermissionError) else "choose a folder with --dir"
        raise UserError(f"cannot install {error.filename or 'the files'}: {error.strerror}; {remedy}") from None


def _keep_copy(path: Path) -> Path:
    number = 1
    while (copy := path.with_name(f"{path.name}.~{number}~")).exists():
        number += 1
    shutil.copy2(path, copy)
    return copy


def _write(file: File) -> None:
    # Services run as other users, whatever the umask of the one who installs.
    umask = os.umask(0o022)
    try:
        write_atomically(file.path, file.text.encode(), 0o600 if file.secret_of else None)
    finally:
        os.umask(umask)
    if file.secret_of:
        with suppress(KeyError, PermissionError):  # no such group, or not ours to give: it stays the owner's alone
            os.chown(file.path, -1, grp.getgrnam(file.secret_of).gr_gid)
            file.path.chmod(0o640)
