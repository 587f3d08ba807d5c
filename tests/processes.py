"""The `python` with which tests start `retinue` processes."""

import atexit
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import warm

is_cold = sys.platform != "linux"
"""Each process then starts as a user's does. `--cold` sets this."""


@cache
def python():
    """A program that takes `-m MODULE ARGUMENTS`. See warm.py."""
    if is_cold:
        return sys.executable
    folder = Path(tempfile.mkdtemp(prefix="retinue-warm-"))
    atexit.register(shutil.rmtree, folder)
    with socket.create_server(address := str(folder / "socket"), family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-P", warm.__file__, "--serve", str(listener.fileno())]
        server = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    atexit.register(server.communicate)
    return str(script(folder / "python", sys.executable, "-IS", warm.__file__, address))


def script(file, *command):
    file.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    file.chmod(0o755)
    return file


class Process(subprocess.Popen):
    def send_signal(self, number):
        """After SIGKILL, none of its code runs any more. For a fork, that holds once its stand-in is gone."""
        super().send_signal(number)
        if number == signal.SIGKILL:
            self.wait()
