"""A run's id, which its notifications carry.

A full disk can keep a new run from being saved, but not from being announced. So the id is derived from a seed
that was saved earlier, and a restart that reads the log again arrives at the same one.
"""

import hashlib
import os
import secrets
import socket

from rollwatch.daemon.store.store import Store

_SETTING = "run_id_seed"
_ID_BYTES = 6


class RunIds:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._seed = store.setting(_SETTING, b"")
        if not self._seed:
            self.renew()

    def of(self, key: str) -> str:
        # The host counts too, since a machine image can hand one state file to many nodes.
        place = os.fsencode(f"{socket.gethostname()} {key}")
        return hashlib.blake2b(place, digest_size=_ID_BYTES, key=self._seed).hexdigest()

    def unrepeatable(self) -> str:
        return secrets.token_hex(_ID_BYTES)

    def renew(self) -> None:
        """A key that has been forgotten must not lead to its old id."""
        self._seed = secrets.token_bytes(16)
        self._store.put("setting", _SETTING, self._seed)
