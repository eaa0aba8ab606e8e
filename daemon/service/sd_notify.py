"""systemd's notify protocol: one datagram per message. Outside systemd it does nothing."""

import os
import socket

VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


class Notifier:
    def __init__(self) -> None:
        # Taken out of the environment, so that no child speaks in our name.
        address, microseconds, pid = (os.environ.pop(name, "") for name in VARIABLES)
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.is_listening = bool(address)
        is_ours = microseconds.isdecimal() and int(microseconds) and pid in ("", str(os.getpid()))
        self.ping_seconds = int(microseconds) / 3e6 if is_ours else None

    def send(self, *assignments: str) -> None:
        if not self.is_listening:
            return
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            try:
                channel.sendto("\n".join(assignments).encode(), socket.MSG_DONTWAIT, self._address)
            except OSError:
                return  # systemd acts on our silence by itself
