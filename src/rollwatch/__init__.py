"""rollwatch watches LLM post-training runs by reading the logs they already write.

The names in `__all__` are the Python API, which docs/python.md describes. Every module of this package is private,
and may change in any release.
"""

TYPE_CHECKING = False  # `typing` is slow to import, and every command begins here

if TYPE_CHECKING:
    from rollwatch._callback import Callback
    from rollwatch._reading import Error, Report, report, series
    from rollwatch._recording import log

__version__ = "0.2.0"
__all__ = ["Callback", "Error", "Report", "__version__", "log", "report", "series"]

_MODULES = {"Callback": "_callback", "log": "_recording"} | dict.fromkeys(
    ("Error", "Report", "report", "series"), "_reading"
)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # so that a type checker still finds a misspelt name

    def __getattr__(name: str) -> object:
        """Import a public name on first use, so that a training job that only logs never loads the code that reads."""
        if name not in _MODULES:
            raise AttributeError(f"module 'rollwatch' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"rollwatch.{_MODULES[name]}"), name)
