"""How a daemon shows a command that it knows the secret, before the command gives that secret away.

Anyone can listen on a free port, and could pass a challenge on to the real daemon. So a proof names the address and
the machine at which it was made. The nodes of a cluster share home folders, and each has the same loopback address.
"""

import hmac
import socket
from contextlib import suppress
from pathlib import Path

from rollwatch.daemon.service.access import Address

CHALLENGE_HEADER = "Rollwatch-Challenge"
PROOF_HEADER = "Rollwatch-Proof"


def prove(secret: str, challenge: str, listener: Address) -> str:
    return _signed(secret, challenge, listener, _names_of_this_machine()[0])


def is_proof(given: str, secret: str, challenge: str, listener: Address) -> bool:
    proofs = (_signed(secret, challenge, listener, machine) for machine in _names_of_this_machine())
    return given.isascii() and any(hmac.compare_digest(given, proof) for proof in proofs)


def _signed(secret: str, challenge: str, listener: Address, machine: str) -> str:
    return hmac.new(secret.encode(), ascii((challenge, listener, machine)).encode(), "sha256").hexdigest()


def _names_of_this_machine() -> list[str]:
    """Return the boot's id, where there is one, and then the host name, which a sandbox may have changed."""
    names = [socket.gethostname()]
    with suppress(OSError):
        names.insert(0, Path("/proc/sys/kernel/random/boot_id").read_text())
    return names
