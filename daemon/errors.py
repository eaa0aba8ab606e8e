"""Exit statuses, and the error that ends a command with one line instead of a traceback."""

from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    CHECK_FAILED = 1
    BAD_INPUT = 2
    COULD_NOT_CHECK = 3


class UserError(Exception):
    """A fault that the user can mend. The message names the input, the fault and the remedy."""

    def __init__(self, message: str, status: Exit = Exit.BAD_INPUT) -> None:
        super().__init__(message)
        self.status = status
