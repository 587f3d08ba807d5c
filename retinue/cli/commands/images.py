"""`image put` and `image get`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from retinue.cli.options import blocking, connected
from retinue.cli.output import (
    print_json,
    print_text,
)

app = typer.Typer(no_args_is_help=True, help="Store an image for a task's input; save one from a result.")


@app.command()
@blocking
async def put(file: Path) -> None:
    """Store an image, and print the JSON that stands for it."""
    async with connected() as client:
        print_json(await client.put_image(await asyncio.to_thread(file.read_bytes)))


@app.command()
@blocking
async def get(stored: Annotated[str, typer.Argument(help="Its `stored` hash.")], file: Path) -> None:
    """Save a stored image."""
    async with connected() as client:
        image = await client.get_image(stored)
    await asyncio.to_thread(file.write_bytes, image.content)
    print_text(f"Wrote {file} ({image.media_type}).")
