"""`rollwatch reload`: has the daemon read its config again. Unlike SIGHUP, it learns whether that was refused."""

import argparse

from rollwatch.daemon.cli.client import Owner, add_daemon_arguments
from rollwatch.daemon.errors import Exit
from rollwatch.daemon.service.changes import ReloadRequest

add_arguments = add_daemon_arguments


def main(args: argparse.Namespace) -> int:
    Owner(args).ask("reload", type(None), ReloadRequest())
    print("Reloaded.")
    return Exit.DONE
