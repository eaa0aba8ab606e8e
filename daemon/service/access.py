"""Where the daemon listens, and what the config says about who may reach it."""

import os
import socket
from dataclasses import dataclass

from rollwatch.daemon.config.credentials import read_token
from rollwatch.daemon.config.settings import TOKEN_VARIABLE, Http
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.service.loopback import is_loopback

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
