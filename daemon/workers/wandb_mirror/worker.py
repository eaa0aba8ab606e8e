"""The parent's hold on the child that fetches. Its calls block."""

import signal
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from rollwatch.daemon.workers.wandb_client import ClientError, ClientProcess, client_process
from rollwatch.daemon.workers.wandb_mirror.messages import Answer, Done, Failed, Mirrored, Request
from rollwatch.processors import limits

_FETCH = "rollwatch.daemon.workers.wandb_mirror.fetch"
_decode = msgspec.json.Decoder(Answer).decode


class Worker:
    """The child is started when it is needed, and kept, since importing wandb takes seconds."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self._folder, self._scratch = folder, scratch
        self._stack = ExitStack()
        self._client: ClientProcess | None = None

    @property
    def is_running(self) -> bool:
        return self._client is not None

    def ask(self, request: Request) -> Iterator[Answer]:
        """The last answer is `Done` or `Failed`."""
        try:
            client = self._client = self._client or self._start()
            assert client.child.stdin is not None
            with suppress(BrokenPipeError):
                client.child.stdin.write(msgspec.json.encode(request) + b"\n")
                client.child.stdin.flush()
            for line in client.stdout:
                with suppress(msgspec.DecodeError):  # the client may print too
                    yield (answer := _decode(line))
                    if isinstance(answer, Done | Failed):
                        return
            reason = _why_gone(client, request)
        except OSError as error:
            reason = f"the wandb client cannot be started ({error.strerror})"
        self.close()
        yield Failed(reason)

    def close(self) -> None:
        """Another thread that is waiting in `ask` is let go."""
        client, self._client = self._client, None
        if client is not None:
            client.child.kill()
        with suppress(ClientError, BrokenPipeError):
            self._stack.close()

    def _start(self) -> ClientProcess:
        self._scratch.mkdir(parents=True, exist_ok=True)
        self._folder.chmod(0o700)  # the state folder may be open to others
        return self._stack.enter_context(client_process(_FETCH, [str(self._folder)], self._scratch))


def name_of(run: Mirrored, taken: Collection[str]) -> str:
    """Reruns share a name on W&B, and are told apart by their ids."""
    name = run.name[: limits.LABEL_CHARS]
    while name in taken:
        name = f"{name}-{run.id}"
    return name


def _why_gone(client: ClientProcess, request: Request) -> str:
    if (status := client.child.wait()) == -signal.SIGALRM:
        return f"W&B did not answer within {request.settings.timeout_seconds} s"
    return f"the wandb client ended with status {status}: {client.last_complaint()}"
