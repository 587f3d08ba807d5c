"""Installs programs from conda-forge into the user's cache."""

import asyncio
import logging
import re
import shutil
import sys
from pathlib import Path

from filelock import FileLock

from retinue.schemas.errors import RetinueError
from retinue.settings import downloads

log = logging.getLogger("retinue")


def program(name: str, package: str) -> Path:
    """The program on PATH, or else conda-forge's. `package` is a conda spec."""
    if found := shutil.which(name):
        return Path(found)
    prefix = downloads() / "programs" / re.sub(r"[^\w.]+", "-", package).strip("-.")
    complete = prefix / ".complete"
    if not complete.exists():
        with FileLock(downloads() / "programs.lock"):
            if not complete.exists():
                log.info("Downloading %s from conda-forge, once for this user.", name)
                shutil.rmtree(prefix, ignore_errors=True)
                try:
                    asyncio.run(_install(package, prefix))
                except Exception as error:
                    raise RetinueError(
                        f"cannot install `{name}` ({error}); or put your own on PATH"
                    ) from error
                complete.touch()
    return prefix / "bin" / name


async def _install(package: str, prefix: Path) -> None:
    import rattler

    gateway = rattler.Gateway(cache_dir=downloads() / "conda")
    virtual_packages = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package], gateway, virtual_packages=virtual_packages)
    await rattler.install(records, prefix, cache_dir=downloads() / "conda", show_progress=sys.stderr.isatty())
