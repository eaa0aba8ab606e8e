"""The single lines with which launchers, shells and schedulers report a dead process."""

import re
from typing import Literal

from rollwatch.daemon.formats.text.symptoms import SIGNAL_PHRASES, kind_in, of_exit_code, shortened, signal_in
from rollwatch.processors.events import Error, ErrorKind, Reach

# Some lines spell their kind out: the pattern ends in an exit code or in a signal, or the rest of the line says it.
_Kind = ErrorKind | Literal["by_exit_code", "by_signal", "by_words"]

_SLURM = r"(?:(?:slurmstepd[\w.-]*+|srun): )?error: "
_SLURM_JOB = rf"{_SLURM}\*\*\* (?:JOB|STEP) .{{0,200}}?"
_SRUN = r"srun: error: \S++ tasks? [\d,-]++: "
_UNIT = r"\S{1,256}\.service: "
_CODE = r"-?[1-9]\d{0,9}"
_REPORTS: tuple[tuple[str, _Kind, Reach], ...] = (
    (r"torch\.(?:cuda\.)?OutOfMemoryError: |RuntimeError: CUDA (?:error: )?out of memory", "cuda_oom", "unknown"),
    (r"\[E[^\]]{0,200}+\].{0,100}Watchdog caught collective operation timeout", "nccl", "main"),
    # torchrun, DeepSpeed and mpirun
    (r"(?:\[?E\d++ .{0,200}|\S{0,200}:|\[ERROR\] )?failed \(exitcode: -[1-9]\d?", "by_exit_code", "process"),
    (r" ++traceback : Signal \d++ \(SIG[A-Z]++\)", "by_signal", "process"),
    (rf"\[.*\] exits with return code = {_CODE}", "by_exit_code", "process"),
    (r"(?:mpirun|mpiexec|prterun) noticed that process rank .{0,200} exited on signal \d++", "by_signal", "process"),
    # Slurm
    (rf"{_SLURM_JOB}DUE TO TIME LIMIT", "time_limit", "process"),
    (rf"{_SLURM_JOB}DUE TO PREEMPTION", "preempted", "process"),
    (rf"{_SLURM_JOB}DUE TO JOB REQUEUE", "requeued", "process"),
    (rf"{_SLURM_JOB}(?:DUE TO NODE FAILURE|UNCORRECTABLE MEMORY)|{_SLURM}Node failure on ", "node_failure", "process"),
    (rf"{_SLURM_JOB}(?:DUE TO TASK FAILURE| FAILED )", "unexplained", "process"),
    (rf"{_SLURM_JOB} CANCELLED AT ", "interrupt", "process"),
    (rf"{_SLURM}(?:Detected \d++ oom.kill|Exceeded job memory limit)|{_SRUN}Out Of Memory", "host_oom", "process"),
    (rf"{_SRUN}(?:{SIGNAL_PHRASES})", "by_signal", "process"),
    (rf"{_SRUN}Exited with exit code {_CODE}", "by_exit_code", "process"),
    # PBS and LSF
    (r"=>> PBS: job killed: (?:walltime|cput) |TERM_(?:RUN|CPU)LIMIT: ", "time_limit", "process"),
    (r"=>> PBS: job killed: v?mem |TERM_MEMLIMIT: ", "host_oom", "process"),
    (r"TERM_PREEMPT: ", "preempted", "process"),
    (r"TERM_OWNER: ", "interrupt", "process"),
    # systemd
    (rf"{_UNIT}Main process exited, code=(?:killed|dumped), status=\d++(?=/(?!TERM|INT))", "by_signal", "process"),
    (rf"{_UNIT}Main process exited, code=exited, status={_CODE}", "by_exit_code", "process"),
    (rf"{_UNIT}Failed with result 'oom-kill'", "host_oom", "process"),
    (rf"{_UNIT}Service reached runtime time limit", "time_limit", "process"),
    # Ray may start such a worker again.
    (r"\(raylet[^)]{0,100}+\) .{0,200}?[1-9]\d{0,5} Workers .{0,40}due to memory pressure", "host_oom", "caught"),
    # A sandbox's shell prints these too, and a launcher stops its helpers, so they prove nothing by themselves.
    (rf"\S++ line \d++: ++\d++ (?:{SIGNAL_PHRASES})", "by_signal", "unknown"),
    (rf"(?:{SIGNAL_PHRASES})(?= \(core dumped\)|\s*+$)", "by_signal", "unknown"),
    (r".{0,60}?Stopping local process with signal SIGTERM", "terminated", "unknown"),
    (r"Fatal Python error: |terminate called after throwing| ++what\(\): ", "by_words", "unknown"),
)
_ANY_REPORT = re.compile("|".join(f"({pattern})" for pattern, _, _ in _REPORTS))
_RANK = re.compile(r"(?:local_rank: |\[Rank | tasks? |process rank )(\d{1,6})")
_LAST_NUMBER = re.compile(rf"{_CODE}$")
_TAIL_CHARS = 40


def death_in(line: str, speakers_rank: int | None) -> Error | None:
    if (report := _ANY_REPORT.match(line)) is None:
        return None
    _, kind, reach = _REPORTS[(report.lastindex or 1) - 1]
    # Only the matched part is quoted where a shell or a launcher goes on to print the whole command.
    text, tail = line, report[0][-_TAIL_CHARS:]
    if kind == "by_exit_code":
        kind, text = of_exit_code(int(_LAST_NUMBER.findall(tail)[0]))
    elif kind == "by_signal":
        kind, text = signal_in(tail), report[0]
    elif kind == "by_words":
        kind = kind_in(line) or "signal"
    named = _RANK.search(line)
    return Error(kind, reach, shortened(text), int(named[1]) if named else speakers_rank)
