"""Where the daemon listens, who may reach it, and which user holds the other end of a loopback connection."""

import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rollwatch.daemon.config.credentials import read_token
from rollwatch.daemon.config.settings import TOKEN_VARIABLE, Http
from rollwatch.daemon.errors import UserError

Address = tuple[str, int]

_PROC = Path("/proc")
_NO_INODE = "0"  # of a socket that was closed or is in TIME_WAIT, whose uid then reads 0 whoever made it
_EVERY_UID = 2**32 - 1
_USUAL_OVERFLOW_UID = 65534


def address_text(address: Address) -> str:
    """Return a socket's name as a URL spells it."""
    host, port = address[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def owner_of(client: Address, server: Address, proc: Path = _PROC) -> int | None:
    """The uid of the open socket at `client` that is connected to `server`, or None if it cannot be told.

    It reads a row for every socket of the machine, so call it off the event loop.
    """
    owners = set(_owners(client, server, proc))
    if len(owners) != 1:
        return None
    [uid] = owners
    return None if _may_stand_for_anyone(uid, proc) else uid


def _owners(client: Address, server: Address, proc: Path) -> Iterator[int]:
    for table, version in ("tcp", 4), ("tcp6", 6):
        ends = [_spelled(client, version), _spelled(server, version)]
        if None in ends:
            continue
        wanted = ": {} {} ".format(*ends)
        with suppress(OSError), (proc / "net" / table).open(encoding="ascii") as rows:
            for row in rows:
                if wanted in row:
                    uid, _, inode = row.split()[7:10]
                    if inode != _NO_INODE:
                        yield int(uid)


def _spelled(address: Address, version: int) -> str | None:
    """The address as the table of this IP version has it. An IPv6 socket can speak IPv4, but not the reverse."""
    host, port = address
    ip = ipaddress.ip_address(host)
    as_v4 = ip if isinstance(ip, ipaddress.IPv4Address) else ip.ipv4_mapped
    if as_v4 is None and version == 4:
        return None
    if as_v4 is not None:
        ip = as_v4 if version == 4 else ipaddress.IPv6Address(f"::ffff:{as_v4}")
    words = (f"{word:08X}" for (word,) in struct.iter_unpack("=I", ip.packed))  # each in the machine's byte order
    return f"{''.join(words)}:{port:04X}"


def _may_stand_for_anyone(uid: int, proc: Path) -> bool:
    """Whether this is the one uid under which our user namespace shows every user that it does not map."""
    try:
        overflow_uid = int((proc / "sys/kernel/overflowuid").read_text())
    except (OSError, ValueError):
        overflow_uid = _USUAL_OVERFLOW_UID
    if uid != overflow_uid:
        return False
    try:
        range_sizes = (proc / "self/uid_map").read_text().split()[2::3]
    except OSError:
        return True
    return sum(map(int, range_sizes)) < _EVERY_UID


# A refusal names one of these, which tells a browser's user and a command what to give.
TOKEN_REALM = "rollwatch: the token is the password"
SECRET_REALM = "rollwatch: the secret is the password"


@dataclass(frozen=True)
class Access:
    host: str
    port: int
    token: str | None
    is_open: bool
    has_private_logs: bool = True  # the demo's are made up

    @classmethod
    def of(cls, http: Http) -> "Access":
        host, colon, port = http.listen.rpartition(":")
        if not (colon and port.isdecimal() and int(port) < 2**16):
            raise UserError(f"cannot listen on `{http.listen}`: write HOST:PORT, such as 127.0.0.1:9466")
        host = host.strip("[]") or "0.0.0.0"
        token = read_token(http)
        if not (token or http.allow_unauthenticated or is_loopback(host)):
            raise UserError(
                f"logs hold model output, so listening on {http.listen} needs a token: "
                f"set {TOKEN_VARIABLE} or http.token_file, or pass --allow-unauthenticated"
            )
        return cls(host, int(port), token, http.allow_unauthenticated)

    def bind(self) -> socket.socket:
        try:
            return socket.create_server(
                (self.host, self.port), family=socket.AF_INET6 if ":" in self.host else socket.AF_INET
            )
        except OSError as error:
            fault = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
            raise UserError(
                f"cannot listen on {self.host}:{self.port}: {fault}; choose another address with --listen"
            ) from None
