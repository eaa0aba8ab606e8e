"""What launchers and loggers put in front of a line.

Only known shapes are removed. Taking "anything before the first brace" would let a printed completion pass
for the trainer's own record.
"""

import re

from msgspec import Struct

from rollwatch.processors import lazy

_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_STAMP = rf"(?:(?:\d{{4}}[-/]\d\d[-/]\d\d|\d\d[-/]\d\d(?:[-/]\d{{2,4}})?)[T ]|\d{{8}}-)?{_TIME}"
_LEVEL = r"(?:DEBUG|INFO|SUCCESS|WARNING|WARN|ERROR|CRITICAL)"
_PLACE = r"(?!step:|[\w.]*Error)(?:\w+(?:[.:]<?\w+>?)+|__\w+__|root)"  # a logger's name, or a file and a line
_MODEL_OUTPUT = "completion|response|output|answer|prompt|sample|generat|text"  # a label, and no logger's name
_LOG_FIELD = rf"""
    \ *(?:-|\||>>)(?=\ )
  | \ {_LEVEL}\ (?!(?i:{_MODEL_OUTPUT}))[a-z_]+(?=:\ )
  | \ (?:\[[\w-]+\]|[\w-]+)(?=\ \[?{_LEVEL})
  | (?<=INFO)\ \[(?!OPSD-|(?i:{_MODEL_OUTPUT}))[\w-]+\]
  | (?<=INFO\])\ (?!(?i:{_MODEL_OUTPUT}))[a-z_]+(?=:\ )
  | \ std(?:out|err)\ [FP](?=\ )
  | [\ :]*(?:{_STAMP}|{_LEVEL}\b)
  | (?<=[\]A-Z\d])\[(?!OPSD-)[^\]\n'"]{{1,120}}\]
  | \ *\[(?!OPSD-)(?=[^\]]*(?:[\d.]|{_LEVEL}|__))[^\]\n'"]{{1,120}}\]
  | (?<=[-|])\ \w[\w.-]*(?=\ +[-|]\ )
  | \ +{_PLACE}(?=:?\ )
  | (?<=[A-Z]):[\w.]+(?=:)
"""
_PREFIX = lazy.pattern(
    rf"""
      \[(?:default|trainer|rank|R(?:ANK|ank)\ )?(?P<rank>\d+)\]:?\ ?(?:(?<=[:\ ]))    # torchrun
    | \[\d+,(?P<mpi_rank>\d+)\]<std(?:out|err)>:\ ?                   # mpirun
    | \ *(?P<slurm_rank>\d{{1,5}}):(?:\ |$)                           # srun --label
    | \((?P<worker>[^()]{{0,200}}?\bpid=\d++)[^()]{{0,200}}+\)(?:\ |$)  # Ray
    | \[transformers\]\                                               # its own logger, since version 5
    | I\d{{4}}\ {_TIME}\ +\d+\ \S+:\d+\]\                             # glog and absl
    | [\w.]{{1,100}}+:\d++\ \[{_LEVEL}\](?:\ |$)                        # Tinker's cookbook
    | \[pod/[^\]]+\]\                                                 # kubectl --prefix
    | [\w.-]+[-_]\d+\ +\|(?:\ |$)                                     # docker compose
    | (?:(?:node|worker|gpu|host|ip)[\w.-]*\d|\d+(?:\.\d+){{3}}):\    # pdsh, as DeepSpeed uses it
    | [A-Z][a-z]{{2}}\ [\ \d]\d\ {_TIME}\ \S+\ \S+\[\d+\]:\           # syslog and journalctl
    | (?:(?P<time>{_STAMP})|\[(?P<bracketed_time>{_STAMP})[^\]]*\]|
         \[{_LEVEL}(?:[:|][^\]\ ]+)?\]|{_LEVEL}(?=[:\ ]))
      (?:{_LOG_FIELD})*
      (?:(?<=-)\ {{3}}(?=\S|\ \ File|\ {{4}})|:?\ ?)                  # Python logging, and kubectl --timestamps
    | \ufeff
    """,
    re.VERBOSE,
)


class Speaker(Struct, gc=False):
    """Who printed a line, as far as its prefixes say."""

    rank: int | None = None
    worker: str | None = None  # a Ray actor or task
    time: str | None = None


NOBODY = Speaker()


def strip_prefix(line: str, speaker: Speaker) -> tuple[str, Speaker] | None:
    """The line less its first prefix, if it has one. Indentation is kept, since tracebacks depend on it."""
    match = _PREFIX.match(line)
    if match is None:
        return None
    rank = match["rank"] or match["mpi_rank"] or match["slurm_rank"]
    return line[match.end() :], Speaker(
        rank=int(rank[:9]) if rank else speaker.rank,
        worker=match["worker"] or speaker.worker,
        time=match["time"] or match["bracketed_time"] or speaker.time,
    )
