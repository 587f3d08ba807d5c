"""A small service for the patrol to look after. All that it owns is in .demo, beside this file.

python demo.py start   starts it
python demo.py break   makes it crash
python demo.py fill    fills its cache
python demo.py stop    stops it, and removes .demo
"""

import fcntl
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

FOLDER = Path(__file__).resolve().parent / ".demo"
LOG = FOLDER / "service.log"
CACHE = FOLDER / "cache"
CACHE_QUOTA_BYTES = 1_000_000

_LOCK = FOLDER / "running"
_POISON = FOLDER / "poison"


def is_running() -> bool:
    """The service holds a lock for as long as it lives, so no process id can go stale."""
    if not _LOCK.exists():
        return False
    with _LOCK.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def start() -> None:
    if not is_running():
        CACHE.mkdir(parents=True, exist_ok=True)
        _POISON.unlink(missing_ok=True)
        with LOG.open("a") as log:
            command = [sys.executable, __file__, "serve"]
            subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        _wait_until(is_running)


def crash() -> None:
    start()
    _POISON.touch()
    _wait_until(lambda: not is_running())


def fill() -> None:
    start()
    for number in range(3):
        (CACHE / f"report-{number}.tmp").write_bytes(bytes(CACHE_QUOTA_BYTES // 2))


def stop() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)


def _serve() -> None:
    with _LOCK.open("a") as lock:
        _log("INFO started")
        fcntl.flock(lock, fcntl.LOCK_EX)
        while os.fstat(lock.fileno()).st_nlink:
            if _POISON.exists():
                _log("ERROR the connection pool is exhausted, exiting")
                return
            time.sleep(0.1)


def _log(message: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%S"), message, flush=True)


def _wait_until(condition: Callable[[], bool]) -> None:
    give_up_at = time.monotonic() + 30
    while not condition():
        if time.monotonic() > give_up_at:
            raise TimeoutError(f"the demo service does not respond; see {LOG}")
        time.sleep(0.05)


if __name__ == "__main__":
    commands = {"start": start, "break": crash, "fill": fill, "stop": stop, "serve": _serve}
    if len(sys.argv) != 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]]()
    if sys.argv[1] != "serve":
        print("The demo service is", "running." if is_running() else "not running.")
