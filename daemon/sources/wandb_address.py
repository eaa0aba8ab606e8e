"""How a source names a project of the W&B service, or runs in it."""

from msgspec import Struct

from rollwatch.daemon.errors import UserError
from rollwatch.processors import lazy

_SCHEME = "wandb:"
_ADDRESS = lazy.pattern(r"wandb:([^/]+)/([^/]+)(?:/(?:runs/)?(.+?))?/?")


class WandbAddress(Struct, frozen=True):
    project: str  # as ENTITY/PROJECT
    run: str | None = None  # an id, or a name

    @classmethod
    def of(cls, source: str) -> "WandbAddress":
        if not (source.isprintable() and (match := _ADDRESS.fullmatch(source))):
            raise UserError(f"cannot read {source}: write wandb:ENTITY/PROJECT or wandb:ENTITY/PROJECT/RUN")
        return cls(f"{match[1]}/{match[2]}", match[3])

    def __str__(self) -> str:
        return f"{_SCHEME}{self.project}" if self.run is None else self.source_of(self.run)

    def source_of(self, run_id: str) -> str:
        return f"{_SCHEME}{self.project}/{run_id}"


def is_wandb(source: str) -> bool:
    return source.startswith(_SCHEME)
