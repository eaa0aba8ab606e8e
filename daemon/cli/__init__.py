"""The `rollwatch` command. Only the chosen subcommand is imported, so that start-up stays quick."""

import argparse
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from rollwatch import __version__
from rollwatch.daemon.errors import Exit, UserError

TASKS = {
    "Watch": {
        "exec": "run a training command, watch it, and stop or relaunch it if asked to",
        "run": "watch logs as a daemon: serve a page, metrics and JSON, and notify",
        "wait": "block until an incident, the end of the runs, or a deadline",
        "demo": "watch three made-up runs, of which one collapses and one games its grader",
    },
    "Look into runs": {
        "report": "judge finished or unfinished logs, once",
        "compare": "say where runs part, which settings differ, and which group of seeds wins",
        "samples": "show what the model wrote, and list the prompts that teach it nothing",
        "export": "print every logged number as CSV or JSON lines",
        "inspect": "show how a log is read: its format, its keys and what is skipped",
    },
    "Be on call": {
        "status": "show a running daemon's overview",
        "ack": "acknowledge a run's incidents, or mark them a false alarm",
        "mute": "hold back the notifications of some runs for a while",
        "trigger": "queue a configured job by hand",
    },
    "Set up": {
        "setup": "print or install files for systemd, Prometheus, Grafana or a coding agent",
        "reload": "have a running daemon read its config again, and fail if it is refused",
        "notify-test": "send a test notification to every webhook",
        "rules": "list the rules, their settings and what they need",
    },
    "Less often": {
        "dashboard": "write the training dashboard JSON from logs",
        "wandb-check": "check a run's validation rollouts, on W&B or offline",
        "bundle": "build or verify a dataset bundle",
    },
}
COMMANDS = {name: summary for commands in TASKS.values() for name, summary in commands.items()}


def _build_parser(chosen: str | None) -> argparse.ArgumentParser:
    listed = (
        f"{task}:\n" + "".join(f"  {name:<13}{summary}\n" for name, summary in commands.items())
        for task, commands in TASKS.items()
    )
    parser = argparse.ArgumentParser(
        prog="rollwatch",
        usage="rollwatch COMMAND [OPTIONS]",
        description="\n".join(["Watch LLM post-training runs by reading the logs they already write.\n", *listed]),
        epilog="Exit status: 0 done, 1 a check failed, 2 bad usage or input, 3 could not check.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"rollwatch {__version__}")
    subparsers = parser.add_subparsers(prog="rollwatch", metavar="COMMAND", required=True, help=argparse.SUPPRESS)
    for name in [chosen] if chosen in COMMANDS else COMMANDS:
        summary = COMMANDS[name]
        subparser = subparsers.add_parser(name, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == chosen:
            command = importlib.import_module(f"rollwatch.daemon.cli.{name.replace('-', '_')}")
            command.add_arguments(subparser)
            subparser.set_defaults(main=command.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    # We share a node with a training job: numpy must not start a thread per core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if arguments[0] == "run":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a reload that comes while we start has nothing to do
    gc.disable()
    args = _build_parser(arguments[0]).parse_args(arguments)
    gc.freeze()  # what has been imported lives for ever
    # Reading makes millions of small objects, and next to no cycles. But an ended run's pipeline is an old, large one.
    gc.set_threshold(20_000 if arguments[0] == "run" else 200_000, 1, 1)
    gc.enable()
    # Once glibc has freed a block the size of some chunks, it no longer hands each chunk's pages back to the kernel.
    bytes((4 if arguments[0] == "run" else 16) * 2**20)
    try:
        status: int = args.main(args)
        sys.stdout.flush()
    except UserError as error:
        print(f"rollwatch: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader left, as `| head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.DONE
    return status
