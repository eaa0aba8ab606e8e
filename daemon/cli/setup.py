"""`rollwatch setup`: prints or installs the files that run rollwatch as a service and monitor it."""

import argparse
import grp
import json
import os
import pwd
import re
import shlex
import shutil
import sys
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import takewhile
from pathlib import Path

import msgspec

from rollwatch.daemon.atomic import write_atomically
from rollwatch.daemon.config.settings import TOKEN_VARIABLE, WEBHOOK_VARIABLE, Config, load_config
from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.service.posting import format_for, service_at
from rollwatch.daemon.service.webhooks import http_url
from rollwatch.daemon.sources.discovery import absolute
from rollwatch.daemon.sources.pipes import STDIN, stream_name

_SYSTEM_STATE = Path("/var/lib/rollwatch")
_PRIVATE_TO_DYNAMIC_USERS = ("/tmp", "/var/tmp")
_CONFIG_OPTIONS = ("source", "listen", "state_dir", "token_file")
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


@dataclass(frozen=True)
class _Plan:
    files: list[File]  # the first is the one that is printed
    next_step: str
    warnings: list[str] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "what",
        choices=_PLANS,
        metavar="WHAT",
        help="unit (installed with a config), config, prometheus (installed with the rules), rules, alertmanager "
        "or grafana (the dashboard, installed with its provisioning)",
    )
    add("--install", action="store_true", help="write the files, and say what to run next")
    add("--force", action="store_true", help="replace a file that differs, and keep a copy of it")
    add("--user", action="store_true", help="without root: a user unit, and files under ~/.config")
    add("--dir", type=_path, metavar="DIR", help="install into this folder")

    add = parser.add_argument_group("unit and config").add_argument
    add("--source", action="append", type=_source, help="a file, folder, quoted glob or journald:UNIT; repeatable")
    add("--listen", type=_address, metavar="HOST:PORT", help="the daemon's address")
    add("--state-dir", type=_path, metavar="DIR", help="a folder on a local disk")
    add("--token-file", type=_path, metavar="FILE", help="holds the daemon's token; also for prometheus")

    add = parser.add_argument_group("system unit").add_argument
    add("--run-as", type=_account, metavar="USER", help="default: you, also under sudo; for root, a dynamic user")
    add("--writable", action="append", type=_path, metavar="DIR", help="a folder that jobs write to; repeatable")

    add = parser.add_argument_group("prometheus and alertmanager").add_argument
    add("--target", action="append", type=_address, metavar="HOST:PORT", help="a daemon to scrape; repeatable")
    add("--alertmanager", action="append", type=_address, metavar="HOST:PORT", help="where Prometheus sends alerts")
    add("--webhook", metavar="URL", help="where Alertmanager sends alerts: Slack, Discord or your own receiver")


def main(args: argparse.Namespace) -> int:
    make_plan, options = _PLANS[args.what]
    for option in sorted({option for _, known in _PLANS.values() for option in known} - set(options)):
        if getattr(args, option):
            owners = " and ".join(what for what, (_, known) in _PLANS.items() if option in known)
            raise UserError(f"--{option.replace('_', '-')} is for {owners}, not for {args.what}")
    plan = make_plan(args)
    if args.install:
        for outcome in install(plan.files, force=args.force):
            print(outcome)
        print(f"Next: {plan.next_step}")
    else:
        sys.stdout.write(plan.files[0].text)
    for warning in plan.warnings:
        print(f"rollwatch: warning: {warning}", file=sys.stderr)
    return Exit.DONE


def _printable(text: str) -> str:
    if not text or not text.isprintable():
        raise argparse.ArgumentTypeError(f"{text!a} is empty, or holds a character that these files cannot")
    return text


def _path(text: str) -> Path:
    return Path(_printable(os.path.normpath(Path(os.path.expanduser(_printable(text))).absolute())))  # noqa: PTH111


def _source(text: str) -> str:
    if text == STDIN:
        raise argparse.ArgumentTypeError("a service has no standard input; give a file, a folder or journald:UNIT")
    return _printable(text if stream_name(_printable(text)) else absolute(text))


def _address(text: str) -> str:
    match = re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", text)
    if not match or not 0 < int(match[1]) < 2**16:
        raise argparse.ArgumentTypeError(f"write {text!a} as HOST:PORT, such as 127.0.0.1:9466")
    return text


def _account(name: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        raise argparse.ArgumentTypeError(f"this machine has no user named {name!a}") from None


def _invoking_user() -> pwd.struct_passwd | None:
    """Whoever asks for the service can read their own logs. But it never runs as root unasked."""
    with_sudo = os.environ.get("SUDO_UID", "")
    uid = os.getuid() or (int(with_sudo) if with_sudo.isdecimal() else 0)
    try:
        return pwd.getpwuid(uid) if uid else None
    except KeyError:
        return None


def _folder(args: argparse.Namespace, system: str, user: str) -> Path:
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return Path(args.dir or (config_home / user if args.user else system))


def _systemctl(args: argparse.Namespace) -> str:
    return "systemctl --user" if args.user else "sudo systemctl"


def _config(args: argparse.Namespace) -> _Plan:
    path = _folder(args, "/etc/rollwatch", "rollwatch") / "rollwatch.toml"
    # Naming systemd's folder lets `rollwatch trigger --config` find it.
    state_dir = args.state_dir or (None if args.user else _SYSTEM_STATE)
    text = starter_config(args.source or [], args.listen, state_dir, args.token_file)
    warnings = [] if args.source or not args.install else [f"no --source was given; set `sources` in {path}"]
    if args.listen and not args.token_file and not re.match(r"127\.|localhost:|\[::1\]", args.listen):
        secrets = path.with_name("environment")
        warnings.append(f"{args.listen} needs a token; give --token-file, or set {TOKEN_VARIABLE} in {secrets}")
    return _Plan([File(path, text)], f"{_systemctl(args)} restart rollwatch", warnings)


def _unit(args: argparse.Namespace) -> _Plan:
    starter = _config(args)
    config_path = starter.files[0].path
    if os.access(config_path, os.F_OK) and not any(getattr(args, option) for option in _CONFIG_OPTIONS):
        config, config_files, warnings = load_config(config_path), [], []
    else:
        config = msgspec.convert(tomllib.loads(starter.files[0].text), Config)
        config_files, warnings = starter.files, starter.warnings
        if not args.install and any(getattr(args, option) for option in _CONFIG_OPTIONS):
            warnings.append("sources, address, state and token go in the config; see `rollwatch setup config`")
    path = _folder(args, "/etc/systemd/system", "systemd/user") / "rollwatch.service"
    systemctl = _systemctl(args)
    # Unlike `enable --now`, a restart also brings a running service up to date.
    steps = [f"{systemctl} {verb}" for verb in ("daemon-reload", f"enable {path if args.dir else 'rollwatch'}")]
    steps.append(f"{systemctl} restart rollwatch")
    if args.user:
        if args.run_as or args.writable:
            raise UserError("a user unit runs as you and writes wherever you can; leave out --run-as and --writable")
        text = user_unit(config_path)
        steps.append("loginctl enable-linger")
    else:
        user = args.run_as or _invoking_user()
        written = {*(args.writable or []), *folders_written(config)}
        writable = sorted(folder for folder in written if not folder.is_relative_to(_SYSTEM_STATE))
        reads_journal = any(stream_name(source) for source in config.sources)
        text = system_unit(config_path, user and user.pw_name, writable, reads_journal=reads_journal)
        logs = [Path(source) for source in config.sources if source.startswith("/")]
        warnings += _obstacles([Path(sys.executable), config_path, *logs, *writable], user)
        if user is None or user != _invoking_user():  # whoever installs it will need the secret to see the page
            steps.append(f"sudo rollwatch status --link --config {shlex.quote(str(config_path))}")
        warnings += [f"create {one} before the service starts" for one in writable if not os.access(one, os.F_OK)]
    return _Plan([File(path, text), *config_files], " && ".join(steps), warnings)


def _obstacles(paths: list[Path], user: pwd.struct_passwd | None) -> Iterator[str]:
    who = user.pw_name if user else "a dynamic user"
    for path in paths:
        real = Path(os.path.realpath(path))
        hidden = (top for top in _PRIVATE_TO_DYNAMIC_USERS if user is None and real.is_relative_to(top))
        if closed := next(hidden, None) or closed_folder(path, user) or closed_folder(real, user):
            yield f"{who} cannot enter {closed} to reach {path}; move it, or choose another user with --run-as"


def _reloading(args: argparse.Namespace, service: str, file: File) -> str:
    return (
        f"start {service} with --config.file={file.path}"
        if args.user or args.dir
        else f"sudo systemctl reload {service}"
    )


def _rules(args: argparse.Namespace) -> _Plan:
    path = _folder(args, "/etc/prometheus", "prometheus") / "rollwatch.rules.yml"
    return _Plan([File(path, monitoring_file(path.name))], "list it under rule_files, and reload Prometheus")


def _prometheus(args: argparse.Namespace) -> _Plan:
    rules = _rules(args).files[0]
    targets, alertmanagers = (list(dict.fromkeys(given or [])) for given in (args.target, args.alertmanager))
    text = prometheus_config(targets, args.token_file, alertmanagers)
    config = File(rules.path.with_name("prometheus.yml"), text)
    return _Plan([config, rules], _reloading(args, "prometheus", config))


def _alertmanager(args: argparse.Namespace) -> _Plan:
    path = _folder(args, "/etc/prometheus", "prometheus") / "alertmanager.yml"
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
    return _Plan([config], _reloading(args, "prometheus-alertmanager", config), warnings)


def _grafana(args: argparse.Namespace) -> _Plan:
    folder = _folder(args, "/etc/grafana", "grafana")
    by_hand = f"start Grafana with GF_PATHS_PROVISIONING={folder / 'provisioning'}"
    next_step = by_hand if args.user or args.dir else "sudo systemctl restart grafana-server"
    return _Plan(grafana_files(folder), next_step)


_PLANS: dict[str, tuple[Callable[[argparse.Namespace], _Plan], tuple[str, ...]]] = {
    "unit": (_unit, (*_CONFIG_OPTIONS, "run_as", "writable")),
    "config": (_config, _CONFIG_OPTIONS),
    "prometheus": (_prometheus, ("target", "token_file", "alertmanager")),
    "rules": (_rules, ()),
    "alertmanager": (_alertmanager, ("webhook",)),
    "grafana": (_grafana, ()),
}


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
