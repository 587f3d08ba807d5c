"""A folder of state, and the processes that serve it."""

import logging
import os
import secrets
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import psutil
from filelock import FileLock
from pydantic import BaseModel, Field

from retinue.schemas.errors import RetinueError
from retinue.settings import downloads

HOST = "127.0.0.1"

_MARK = "RETINUE_SERVICE"
_START_SECONDS = 90

log = logging.getLogger("retinue")


class Record(BaseModel):
    """A service's saved state.

    It outlasts the process, so that the service restarts with the same ports and passwords.
    """

    pid: int | None = None
    ready: bool = False
    ports: list[int] = Field(default_factory=list)
    password: str = Field(default_factory=lambda: secrets.token_hex(16))
    reader_password: str = Field(default_factory=lambda: secrets.token_hex(16))


class Service(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    usual_ports: ClassVar[tuple[int, ...]]

    @abstractmethod
    def program(self) -> list[str]:
        """The start of the service's command. This may download the program."""

    @abstractmethod
    def arguments(self, record: Record, folder: Path) -> tuple[list[str], dict[str, str]]:
        """The rest of the service's command, and the variables to add to its environment."""

    @abstractmethod
    def is_ready(self, record: Record) -> bool: ...


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path

    def record(self, name: str) -> Record | None:
        """A service's record, or None if it has never run. `pid` is None unless it is running."""
        try:
            record = Record.model_validate_json((self.path / f"{name}.json").read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        return record if self._process(name, record) else record.model_copy(update={"pid": None})

    def ensure(self, service: Service, *, has_usual_ports: bool = True) -> Record:
        """Start a service unless it is running, and return when it answers."""
        if (record := self.record(service.name)) and record.pid and record.ready:
            return record
        program = service.program()
        with self._lock(service.name):
            ports = [] if has_usual_ports else [_any_port() for _ in service.usual_ports]
            record = self.record(service.name) or Record(ports=ports)
            if not (record.pid and record.ready):
                # No other home may choose a port between this service choosing one and listening on it.
                with FileLock(downloads() / "ports.lock"):
                    if record.pid is None:
                        log.info("Starting %s in the background; `retinue down` stops it.", service.title)
                        self._start(service, program, record)
                    self._await_ready(service, record)
        return record

    def stop(self, name: str) -> bool:
        """Stop a service. False if it was not running."""
        if self.record(name) is None:
            return False
        with self._lock(name):
            record = self.record(name)
            if not (record and (process := self._process(name, record))):
                return False
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                process.terminate()
                _wait_for(lambda: _has_ended(process), seconds=15)
                for member in family:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
                _wait_for(lambda: all(map(_has_ended, family)), seconds=5)
            return True

    def _lock(self, name: str) -> FileLock:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise RetinueError(
                f"cannot keep state in {self.path} ({error.strerror}); set RETINUE_HOME"
            ) from None
        return FileLock(self.path / f"{name}.lock")

    def _process(self, name: str, record: Record) -> psutil.Process | None:
        """The service's process, if it is running. After a reboot, the recorded id may be another program's."""
        with suppress(psutil.Error):
            if record.pid and (process := psutil.Process(record.pid)).environ().get(_MARK) == str(
                self.path / name
            ):
                return process
        return None

    def _start(self, service: Service, program: list[str], record: Record) -> None:
        folder = self.path / service.name
        folder.mkdir(mode=0o700, exist_ok=True)
        old_ports = record.ports
        # A process that has just been killed holds its ports for a moment longer.
        _wait_for(lambda: all(map(_is_free, old_ports)), seconds=3)
        record.ports = [port if _is_free(port) else _any_port() for port in old_ports or service.usual_ports]
        if old_ports and old_ports != record.ports:
            log.warning("%s's old port is taken, so it has moved. Restart any workers.", service.title)
        arguments, variables = service.arguments(record, folder)
        with (self.path / f"{service.name}.log").open("wb") as output:
            process = psutil.Popen(
                [*program, *arguments],
                env=plain_environment() | variables | {_MARK: str(folder)},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        record.pid, record.ready = process.pid, False
        self._save(service.name, record)

    def _await_ready(self, service: Service, record: Record) -> None:
        process = psutil.Process(record.pid)
        _wait_for(lambda: _has_ended(process) or service.is_ready(record), seconds=_START_SECONDS)
        if _has_ended(process) or not service.is_ready(record):
            log_file = self.path / f"{service.name}.log"
            log_tail = log_file.read_text(errors="replace").strip()[-600:]
            raise RetinueError(f"{service.title} did not start. The end of {log_file}:\n{log_tail}")
        record.ready = True
        self._save(service.name, record)

    def _save(self, name: str, record: Record) -> None:
        draft = self.path / f"{name}.json.draft"
        draft.touch(mode=0o600)
        draft.write_text(record.model_dump_json())
        draft.replace(self.path / f"{name}.json")


def plain_environment() -> dict[str, str]:
    """A minimal environment.

    A service outlives the shell that started it, and has no use for that shell's keys.
    """
    kept = ("PATH", "HOME", "LANG", "TMPDIR", "PYTHONPATH", "LD_LIBRARY_PATH")
    return {name: os.environ[name] for name in kept if name in os.environ}


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _is_free(port: int) -> bool:
    with socket.socket() as probe, suppress(OSError):
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((HOST, port))
        probe.listen()
        return True
    return False


def _any_port() -> int:
    """A free port below the range that outgoing connections use, so that it is still free at a restart."""
    while not _is_free(port := 10_000 + secrets.randbelow(6_000)):
        pass
    return port


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _wait_for(condition: Callable[[], bool], *, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.03)
