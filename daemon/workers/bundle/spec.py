"""The TOML spec: what a bundle holds, and what must never reach it."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from rollwatch.daemon.config.toml import parse_toml
from rollwatch.daemon.errors import UserError

SPEC_VERSION = 1
DURASEED_SPEC = Path(__file__).with_name("duraseed.toml")

Word = Annotated[str, Meta(min_length=1)]
Words = Annotated[tuple[Word, ...], Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0)]
Format = Literal["jsonl", "json", "npz", "bytes"]


class Table(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A misspelt key could publish what it was meant to hide, so no table accepts one."""


class FileRule(Table, frozen=True):
    include: Words
    action: Literal["copy", "gzip", "decode"]
    exclude: tuple[Word, ...] = ()
    format: Format | None = None
    drop: tuple[Word, ...] = ()
    rows: Word | None = None
    rewrite: bool = False
    require_id: bool = False
    note: str = ""


class Redact(Table, frozen=True):
    drop: tuple[Word, ...] = ()
    forbid: tuple[Word, ...] = ()
    note: str = "fields removed"


class Withhold(Table, frozen=True):
    sources: Words
    fields: Words = ("id",)
    note: str = "{count} rows withheld"
    list_note: str = "ids of the withheld {stem} rows"


class Decode(Table, frozen=True):
    ids: dict[str, Word] = msgspec.field(default_factory=lambda: {"token_ids": "text"})
    id_lists: dict[str, Word] = {}
    inside: tuple[Word, ...] = ()


class TokenizerRule(Table, frozen=True):
    name: Word
    include: Words = ("**",)


class Absent(Table, frozen=True):
    include: tuple[Word, ...] = ()
    label: str = ""
    rows: Count | None = None
    note: str = "not included"

    def __post_init__(self) -> None:
        if bool(self.include) == bool(self.label):
            raise ValueError("Give either `include` or `label`")


class Grouping(Table, frozen=True):
    skip: Count = 0
    depth: Annotated[int, Meta(ge=1)] = 1


class Spec(Table, frozen=True):
    files: Annotated[tuple[FileRule, ...], Meta(min_length=1)]
    version: int = SPEC_VERSION
    root: Word = "."
    expect: tuple[Word, ...] = ()
    names: dict[str, Words] = {}
    redact: Redact = Redact()
    withhold: Withhold | None = None
    decode: Decode = msgspec.field(default_factory=Decode)
    tokenizer: tuple[TokenizerRule, ...] = ()
    absent: tuple[Absent, ...] = ()
    totals: Grouping = Grouping()

    def __post_init__(self) -> None:
        if self.withhold is None and any(rule.require_id for rule in self.files):
            raise ValueError("`require_id` needs a [withhold] table")


_TABLES: dict[str, type[Table]] = {
    "": Spec,
    "files": FileRule,
    "redact": Redact,
    "withhold": Withhold,
    "decode": Decode,
    "tokenizer": TokenizerRule,
    "absent": Absent,
    "totals": Grouping,
}
_CHOICES = {"action": "copy, gzip or decode", "format": "jsonl, json, npz or bytes"}


def load_spec(path: Path) -> Spec:
    """Read a spec. Its root and its tokenizer folders are relative to the file."""
    try:
        document = parse_toml(path.read_text(encoding="utf-8-sig"))
        if isinstance(version := document.get("version"), int) and version > SPEC_VERSION:
            raise UserError(f"{path}: spec version {version} is newer than {SPEC_VERSION}; upgrade rollwatch")
        spec = msgspec.convert(document, Spec)
    except OSError as error:
        raise UserError(f"cannot read the spec {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: {_explain(str(error))}") from error
    except ValueError as error:
        raise UserError(f"{path}: not valid TOML: {error}") from error
    try:
        tokenizers = tuple(replace(rule, name=_locate(rule.name, path.parent)) for rule in spec.tokenizer)
        return replace(spec, root=str((path.parent / Path(spec.root).expanduser()).resolve()), tokenizer=tokenizers)
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(f"{path}: `root` or a tokenizer's `name` cannot be a path: {error}") from error


def _locate(tokenizer: str, spec_folder: Path) -> str:
    folder = spec_folder / Path(tokenizer).expanduser()
    return str(folder.resolve()) if folder.is_dir() else tokenizer


def _explain(problem: str) -> str:
    """Add the remedy to one of msgspec's messages."""
    if unknown := re.fullmatch(r"Object contains unknown field `(.*?)`(?: - at `\$\.(\w+).*`)?", problem):
        key, table = unknown[1], unknown[2] or ""
        known = _TABLES[table].__struct_fields__
        place = f"in [{table}]" if table else "at the top level"
        if key in Spec.__struct_fields__ and key not in _TABLES:
            return f"unknown key `{key}` {place}; move it above the first table"
        if close := difflib.get_close_matches(key.lower(), known, n=1):
            return f"unknown key `{key}` {place}; did you mean `{close[0]}`?"
        return f"unknown key `{key}` {place}; use one of {', '.join(known)}"
    if choice := re.fullmatch(r"Invalid enum value .*\.(\w+)`", problem):
        return f"{problem}; use {_CHOICES[choice[1]]}"
    if table_as_list := re.fullmatch(r"Expected `array`, got `object` - at `\$\.(\w+)`", problem):
        return f"{problem}; write [[{table_as_list[1]}]]"
    if problem.startswith("Expected `array`, got `str`"):
        return f'{problem}; write a list, such as ["..."]'
    return problem
