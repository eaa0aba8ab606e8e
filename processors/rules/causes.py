"""Each way to die, in words, and what to do about it."""

from typing import NamedTuple

from rollwatch.processors.events import ErrorKind


class Cause(NamedTuple):
    fate: str  # it follows "The run"
    advice: str


# A relaunch can cure these. A bug or a lack of memory would recur, someone meant a SIGTERM, and a requeue relaunches.
PASSING: set[ErrorKind] = {
    "gpu_fault",
    "node_failure",
    "time_limit",
    "preempted",
    "nccl",
    "lost_worker",
    "engine",
    "killed",
}

CAUSES: dict[ErrorKind, Cause] = {
    "cuda_oom": Cause(
        "ran out of GPU memory", "Lower the batch size, the length cap or the sampler's share of GPU memory."
    ),
    "host_oom": Cause(
        "ran out of host memory",
        "Ask for more RAM, or use less: fewer data and reward workers, and less offloading. "
        "If its use climbed from step to step, look for a leak.",
    ),
    "shared_memory": Cause(
        "ran out of shared memory", "Enlarge /dev/shm, as Docker's --shm-size does, or use fewer data workers."
    ),
    "disk_full": Cause(
        "died of a full disk or a failed write",
        "Free some space or raise the quota.",
    ),
    "gpu_fault": Cause(
        "died of a GPU hardware fault", "Look for Xid errors in the kernel log, and resume on another node."
    ),
    "node_failure": Cause("died of a node failure", "Resume on other nodes, and report this one."),
    "time_limit": Cause(
        "was killed at its time limit", "Resume it with a longer time limit, or save shortly before the limit."
    ),
    "preempted": Cause("was preempted", "Resume it, and save more often for as long as it can be preempted."),
    "requeued": Cause(
        "was requeued", "The scheduler will start it again. Check that it will resume, and not start from scratch."
    ),
    "nccl": Cause("died of an NCCL timeout or failure", "One rank died or hung: look for the first error of any rank."),
    "lost_worker": Cause(
        "lost a worker", "Read that worker's own log. If it shows no error, check the host's memory and the kernel log."
    ),
    "engine": Cause(
        "lost its inference engine",
        "This is the engine's own error. Any failed request or dead actor followed from it.",
    ),
    "killed": Cause(
        "was killed",
        "SIGKILL mostly means that host memory ran out: check the kernel log and the scheduler's limits.",
    ),
    "terminated": Cause(
        "was told to stop by a signal",
        "Find who sent it: a scheduler, a time limit or a closed terminal. Start long runs under tmux or setsid.",
    ),
    "signal": Cause(
        "died of a signal",
        "Native code crashed. Set PYTHONFAULTHANDLER=1 to see where, and check the kernel log and the driver.",
    ),
    "exception": Cause("died of an exception", "Read the traceback in the log."),
    "unexplained": Cause("died", "No error that says why was found. Look in the logs of the other ranks and workers."),
}
