"""The systemd unit and the starter config."""

import argparse
import os
import pwd
import re
import shlex
import sys
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from itertools import takewhile
from pathlib import Path

import msgspec

from rollwatch.daemon.cli.setup.plan import File, Plan, folder_for, literal, with_line
from rollwatch.daemon.config.settings import TOKEN_VARIABLE, Config, load_config
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.sources.pipes import stream_name

_SYSTEM_STATE = Path("/var/lib/rollwatch")
_PRIVATE_TO_DYNAMIC_USERS = ("/tmp", "/var/tmp")
CONFIG_OPTIONS = ("source", "listen", "state_dir", "token_file")


def config_plan(args: argparse.Namespace) -> Plan:
    path = folder_for(args, "/etc/rollwatch", "rollwatch") / "rollwatch.toml"
    # Naming systemd's folder lets `rollwatch trigger --config` find it.
    state_dir = args.state_dir or (None if args.user else _SYSTEM_STATE)
    text = starter_config(args.source or [], args.listen, state_dir, args.token_file)
    warnings = [] if args.source or not args.install else [f"no --source was given; set `sources` in {path}"]
    if args.listen and not args.token_file and not re.match(r"127\.|localhost:|\[::1\]", args.listen):
        secrets = path.with_name("environment")
        warnings.append(f"{args.listen} needs a token; give --token-file, or set {TOKEN_VARIABLE} in {secrets}")
    return Plan([File(path, text)], f"{_systemctl(args)} restart rollwatch", warnings)


def unit_plan(args: argparse.Namespace) -> Plan:
    starter = config_plan(args)
    config_path = starter.files[0].path
    if os.access(config_path, os.F_OK) and not any(getattr(args, option) for option in CONFIG_OPTIONS):
        config, config_files, warnings = load_config(config_path), [], []
    else:
        config = msgspec.convert(tomllib.loads(starter.files[0].text), Config)
        config_files, warnings = starter.files, starter.warnings
        if not args.install and any(getattr(args, option) for option in CONFIG_OPTIONS):
            warnings.append("sources, address, state and token go in the config; see `rollwatch setup config`")
    path = folder_for(args, "/etc/systemd/system", "systemd/user") / "rollwatch.service"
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
    return Plan([File(path, text), *config_files], " && ".join(steps), warnings)


def _invoking_user() -> pwd.struct_passwd | None:
    """Return whoever asks for the service, who can read their own logs. It never runs as root unasked."""
    with_sudo = os.environ.get("SUDO_UID", "")
    uid = os.getuid() or (int(with_sudo) if with_sudo.isdecimal() else 0)
    try:
        return pwd.getpwuid(uid) if uid else None
    except KeyError:
        return None


def _systemctl(args: argparse.Namespace) -> str:
    return "systemctl --user" if args.user else "sudo systemctl"


def _obstacles(paths: list[Path], user: pwd.struct_passwd | None) -> Iterator[str]:
    who = user.pw_name if user else "a dynamic user"
    for path in paths:
        real = Path(os.path.realpath(path))
        hidden = (top for top in _PRIVATE_TO_DYNAMIC_USERS if user is None and real.is_relative_to(top))
        if closed := next(hidden, None) or closed_folder(path, user) or closed_folder(real, user):
            yield f"{who} cannot enter {closed} to reach {path}; move it, or choose another user with --run-as"


def _systemd_file(name: str) -> str:
    return files("rollwatch.systemd").joinpath(name).read_text("utf-8")


def _unit_word(word: object) -> str:
    text = str(word).replace("%", "%%")
    return text if re.fullmatch(r"[\w%/.,:+=@-]+", text) else literal(text)


def starter_config(sources: Sequence[str], listen: str | None, state_dir: Path | None, token_file: Path | None) -> str:
    text = _systemd_file("rollwatch.toml")
    for key, value in {"sources": sources, "listen": listen, "state_dir": state_dir, "token_file": token_file}.items():
        if value:
            text = with_line(text, f"{key} =", f"{key} = {literal(str(value) if isinstance(value, Path) else value)}")
    return text


def _with_paths(unit: str, config_path: Path) -> str:
    # Through the interpreter, since the `rollwatch` script need not be on systemd's PATH, or exist at all.
    for setting, command in ("ExecStart=", "run"), ("ExecReload=", "reload"):
        words = sys.executable, "-P", "-m", "rollwatch", command, "--config", str(config_path).replace("$", "$$")
        unit = with_line(unit, setting, setting + " ".join(map(_unit_word, words)))
    secrets = str(config_path.with_name("environment")).replace("%", "%%")  # this setting takes no quotes
    return with_line(unit, "EnvironmentFile=", f"EnvironmentFile=-{secrets}")


def user_unit(config_path: Path) -> str:
    return _with_paths(_systemd_file("rollwatch-user.service"), config_path)


def system_unit(config_path: Path, user: str | None, writable: Sequence[Path], *, reads_journal: bool) -> str:
    unit = _with_paths(_systemd_file("rollwatch.service"), config_path)
    if user:
        unit = with_line(unit, "DynamicUser=", f"User={user}")
        unit = with_line(unit, "# A dynamic user", "# It reads the logs that this user can.")
    if reads_journal:
        unit = with_line(unit, "SupplementaryGroups=", "SupplementaryGroups=systemd-journal")
    if writable:
        # With the dash, a folder that is missing fails its job and does not keep the daemon from starting.
        folders = " ".join(_unit_word(f"-{folder}") for folder in writable)
        unit = with_line(unit, "ReadWritePaths=", f"ReadWritePaths={folders}")
    return unit


def folders_written(config: Config) -> Iterator[Path]:
    """Yield the folders that the daemon writes in. A bundle and the dashboard JSON are swapped in from their parent."""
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
