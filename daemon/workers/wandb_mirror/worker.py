"""The parent's hold on the child that fetches, and the lines of JSON that they exchange. Its calls block."""

import signal
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from rollwatch.daemon.config.wandb import WandbSettings
from rollwatch.daemon.sources.wandb_address import WandbAddress
from rollwatch.daemon.workers.wandb_client import ClientError, ClientProcess, client_process
from rollwatch.processors import limits


class Request(Struct, frozen=True):
    """Bring the mirrors of one source up to date. By default, those of all its runs."""

    address: WandbAddress
    settings: WandbSettings
    alive_since: float | None = None  # leave out runs whose last heartbeat is older
    awaited: list[str] = []  # ids of runs to look at whatever their heartbeat, since a crash does not move it
    most_new: int | None = None  # how many mirrors may be begun
    troubled: list[str] = []  # ids of runs that go last, so that they hold up no other


class Fetching(Struct, frozen=True, tag=True):
    id: str


class Mirrored(Struct, frozen=True, tag=True):
    """This run's mirror is up to date."""

    id: str
    name: str
    path: bytes
    size_bytes: int
    created_at: float
    heartbeat: float
    awaits_a_sync: bool  # so W&B cannot know whether the run goes on


class Done(Struct, frozen=True, tag=True):
    left_out: int = 0  # runs beyond `most_new`


class Failed(Struct, frozen=True, tag=True):
    reason: str


Answer = Fetching | Mirrored | Done | Failed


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
        """Send a request, and yield its answers. The last is `Done` or `Failed`."""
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
        """Kill the client, which lets go another thread that is waiting in `ask`."""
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
    """Return a name that is not taken. Reruns share a name on W&B, and are told apart by their ids."""
    name = run.name[: limits.LABEL_CHARS]
    while name in taken:
        name = f"{name}-{run.id}"
    return name


def _why_gone(client: ClientProcess, request: Request) -> str:
    if (status := client.child.wait()) == -signal.SIGALRM:
        return f"W&B did not answer within {request.settings.timeout_seconds} s"
    return f"the wandb client ended with status {status}: {client.last_complaint()}"
