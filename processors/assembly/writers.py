"""Who prints a run's rows. A writer is one rank in one stream, and only its own past can show that it has gone back."""

from msgspec import Struct

from rollwatch.processors.assembly.items import Row
from rollwatch.processors.events import Fields

SAME_MOMENT_SECONDS = 30.0  # a dying job's streams all fall silent within this


class StreamInfo(Struct):
    """What the assembler is told about one stream."""

    launch: int = 0  # streams of one launch were written side by side
    segment: int = 0  # a launch that resumes another of its kind has a later segment
    kind: str = ""  # each kind is one copy of the training, such as its console or its TensorBoard files
    rank: int | None = None  # where the file's name gives it
    first_attempt: int = 1  # where it records only the later ones, as a tracker's second folder does
    written_at: float = 0.0
    is_backlog: bool = True  # it has never been read to its end
    time_range: tuple[str, str] | None = None  # as it prints them

    @property
    def is_snapshot(self) -> bool:
        """Whether it is written at each save, and so tells the run's past as if there had been no restart."""
        return self.kind in ("state", "checkpoints")


class KindState(Struct):
    segment: int = 0
    attempt: int = 1  # the latest in which it has been heard
    keys: list[str] = []  # of its latest training row
    signals: list[str] = []


class Writer(Struct, gc=False):
    rows: int = 0  # training rows in this attempt, without the repeats
    step: int | None = None  # of the latest, if it gave its own
    epoch: float | None = None  # of the latest, if it gave no step
    reached: dict[str, int] = {}  # the latest step of each signal that makes a record
    last_fields: Fields = {}
    is_scheduled: bool = False  # whether the learning rate moves from row to row
    has_trained: bool = False  # it has shown a row, the training bar or a fatal error in this attempt
    records_at_banner: int | None = None
    owes_restart: bool = False  # another writer began this attempt, so its own going back is no news
    has_duplicates: bool = False  # ranks that do not name themselves print through it
    doubtful: list[Row] = []  # rows from just behind it, which are a restart or a nameless rank that lags

    def goes_back(self, step: int, defining: tuple[str, ...]) -> bool:
        """Whether a row returns to an earlier step. Processes log at their own pace, so a signal must come again."""
        return (
            self.step is not None and step < self.step and any(self.reached.get(name, -1) >= step for name in defining)
        )

    def epoch_goes_back(self, epoch: float | None) -> bool:
        return epoch is not None and self.epoch is not None and 0 <= epoch < self.epoch

    def returns(self, step: int | None, epoch: float | None, defining: tuple[str, ...]) -> bool:
        """Whether a row goes back, by its step or else by its epoch."""
        return self.epoch_goes_back(epoch) if step is None else self.goes_back(step, defining)

    def repeats_itself(self, fields: Fields) -> bool:
        """Whether a row is a reprint. A dead run's steps can look alike, but not if a counter or a schedule moves."""
        return (self.is_scheduled or "num_tokens" in fields) and fields == self.last_fields

    def lacks_the_usual(self, fields: Fields) -> bool:
        last = self.last_fields
        return "learning_rate" in last and "learning_rate" not in fields and len(fields) < len(last) / 2

    def reach(self, step: int, defining: tuple[str, ...]) -> None:
        if self.step is None or step > self.step:
            self.step, self.rows = step, self.rows + 1
        for name in defining:
            self.reached[name] = step
        self.has_trained = True

    def count(self, fields: Fields, epoch: float | None) -> None:
        """Take a row that has no step."""
        rate, last = fields.get("learning_rate"), self.last_fields
        self.is_scheduled = bool(last and rate and rate != last.get("learning_rate"))
        self.last_fields, self.epoch, self.rows, self.has_trained = fields, epoch, self.rows + 1, True

    def fall_behind(self) -> None:
        """Note that another attempt has begun, and that this writer has yet to show it."""
        self.owes_restart, self.rows, self.has_trained, self.records_at_banner = bool(self.rows), 0, False, None

    def forget_attempt(self) -> None:
        self.rows, self.step, self.epoch, self.reached, self.last_fields = 0, None, None, {}, {}
        self.owes_restart = self.is_scheduled = False
