"""Runs a worker in a process of its own, and replaces it whenever its teams' files change."""

import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import watchfiles

from retinue.cli.output import say

_SUFFIXES = (".py", ".yaml", ".yml")


def serve_and_reload(teams: Sequence[str], options: Sequence[str]) -> None:
    folders = {path if (path := Path(team).resolve()).is_dir() else path.parent for team in teams}
    command = [sys.executable, "-m", "retinue", "worker", *options, "--", *teams]
    ignored = watchfiles.DefaultFilter()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # In a session of its own, the worker gets one signal from here, and no second from the terminal.
    worker = subprocess.Popen(command, start_new_session=True)
    try:
        for changes in watchfiles.watch(
            *folders, watch_filter=lambda change, path: path.endswith(_SUFFIXES) and ignored(change, path)
        ):
            say(f"{', '.join(sorted({Path(path).name for _, path in changes}))} changed. Reloading.")
            _stop(worker)
            worker = subprocess.Popen(command, start_new_session=True)
    except KeyboardInterrupt:
        _stop(worker)
    finally:
        worker.kill()


def _stop(worker: subprocess.Popen[bytes]) -> None:
    """The worker lets its calls in flight finish."""
    worker.terminate()
    worker.wait()
