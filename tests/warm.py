"""Starts `python -m MODULE` in a fraction of a second, by forking a process that has done the imports.

A worker's imports take 3 s of CPU, and the tests start hundreds of workers and commands. What a test starts is a
small stand-in. It gives the fork its streams, folder and environment, passes signals on, and ends as the fork
does. If the stand-in is killed, the kernel kills the fork.
"""

import fcntl
import marshal
import os
import select
import signal
import socket
import sys

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LIBRARIES = (
    "anyio._backends._asyncio",
    "openai.resources.chat",
    "rich.live",
    "rich.progress",
    "typer",
    "uvicorn",
)
# Not `retinue.cli`, which looks at the terminal as it is imported.
_OURS = ("retinue.worker", "retinue.client", "retinue.console.app", "retinue.trials.stress")


def stand_in(address, arguments):
    lifeline, _held_until_we_end = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    server = socket.socket(socket.AF_UNIX)
    server.connect(address)
    socket.send_fds(server, [b"!"], [0, 1, 2, lifeline])
    server.sendall(marshal.dumps((arguments, os.getcwd(), dict(os.environ))))  # noqa: PTH109  (pathlib is slow to import)
    replies = server.makefile()
    fork = int(replies.readline())
    for number in _PASSED_ON:
        signal.signal(number, lambda number, _: os.kill(fork, number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
    if (code := int(replies.readline())) < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)


def serve(listener):
    """Until standard input closes. Returns only in a fork, with the arguments that it is to run."""
    import gc

    gc.disable()
    for module in (*_LIBRARIES, *_OURS):
        __import__(module)
    _fill_caches()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, lambda *_: _reap())
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        with listener.accept()[0] as caller:
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return _attend(caller)
    os._exit(0)


def _fill_caches():
    """With what a worker imports and builds only when it loads its first team and meets its first model."""
    from pydantic import BaseModel

    from retinue.activities.models.connections import connect
    from retinue.endpoints import Endpoint
    from retinue.schemas.team_file.definition import Model

    model = Model(provider_name="scripted", provider=None, name="m", max_tokens=None)
    connect(Endpoint("scripted", "openai", "", "http://127.0.0.1:9/v1", "m"), model)
    models = BaseModel.__subclasses__()
    for model in models:
        models += model.__subclasses__()
        if model.__module__.startswith("retinue."):
            model.model_rebuild(raise_errors=False)


def _reap():
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        pass


def _attend(caller):
    """Forks once more, so that this process can tell the stand-in how the fork ended."""
    try:
        _, descriptors, _, _ = socket.recv_fds(caller, 1, 4)
        with caller.makefile("rb") as request:
            arguments, folder, variables = marshal.load(request)
        if (fork := os.fork()) == 0:
            _take_over(descriptors, folder, variables, arguments)
            return arguments
        for descriptor in descriptors:
            os.close(descriptor)
        caller.sendall(b"%d\n" % fork)
        caller.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    except (OSError, EOFError):
        pass  # The stand-in has been killed.
    os._exit(0)


def _take_over(descriptors, folder, variables, arguments):
    *streams, lifeline = descriptors
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([lifeline], [], [], 0)[0]:
        os._exit(1)
    os.setsid()  # Linux shares the CPU out by session, and each service has one of its own.
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    if _read_at_start(variables) != _read_at_start(os.environ):
        os.set_inheritable(lifeline, True)
        os.execve(sys.executable, [sys.executable, *arguments], variables)
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        old, by_line = getattr(sys, name), number == 2 or os.isatty(number)
        new = open(number, old.mode, encoding=old.encoding, errors=old.errors, closefd=False)  # noqa: SIM115
        new.reconfigure(line_buffering=by_line)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def _read_at_start(variables):
    """What an interpreter that is running can no longer obey."""
    return {
        name: text
        for name, text in variables.items()
        if name.startswith(("PYTHON", "LANG", "LC_", "TZ")) and name != "PYTHONPATH"
    }


def main(listener):
    import atexit
    import runpy

    code = None

    @atexit.register
    def leave_the_modules_standing():
        """The last thing that a fork does. Taking the modules apart would copy each page that it shares."""
        if isinstance(code, int):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code)

    _, module, *sys.argv[1:] = serve(listener)
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        code = ending.code
        raise


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        main(socket.socket(fileno=int(sys.argv[2])))
    else:
        stand_in(sys.argv[1], sys.argv[2:])
