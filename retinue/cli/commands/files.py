"""`image` and `document`, each with `put` and `get`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from retinue.cli.options import blocking, connected
from retinue.cli.output import (
    print_json,
    print_text,
    say,
)

image_app = typer.Typer(
    no_args_is_help=True, help="Store an image for a task's input, or save one from a result."
)
document_app = typer.Typer(
    no_args_is_help=True, help="Store a PDF or a text file for a task's input, or save one from a result."
)


@image_app.command("put")
@blocking
async def put_image(file: Annotated[Path, typer.Argument(help="The image to store.")]) -> None:
    """Store an image, and print the JSON that refers to it in a task's input."""
    async with connected() as client:
        print_json(await client.put_image(await asyncio.to_thread(file.read_bytes)))


@image_app.command("get")
@blocking
async def get_image(
    stored: Annotated[str, typer.Argument(help="The `stored` hash in the JSON that refers to the image.")],
    file: Annotated[Path, typer.Argument(help="The file to write.")],
) -> None:
    """Save a stored image to a file."""
    async with connected() as client:
        image = await client.get_image(stored)
    await asyncio.to_thread(file.write_bytes, image.content)
    print_text(f"Wrote {file} ({image.media_type}).")


@document_app.command("put")
@blocking
async def put_document(file: Annotated[Path, typer.Argument(help="The PDF or text file to store.")]) -> None:
    """Store a PDF or a text file, and print the JSON that refers to it in a task's input."""
    async with connected() as client:
        reference = await client.put_document(await asyncio.to_thread(file.read_bytes))
    print_json(reference)
    if reference["pages"] and not reference["text_bytes"]:
        say(
            f"{file} has no text, so it may be a scan. Only an agent with `vision: true` can read it.",
            "yellow",
        )


@document_app.command("get")
@blocking
async def get_document(
    stored: Annotated[
        str, typer.Argument(metavar="HASH", help="The `stored` hash in the JSON that refers to the document.")
    ],
    file: Annotated[Path, typer.Argument(help="The file to write.")],
) -> None:
    """Save a stored document to a file."""
    async with connected() as client:
        document = await client.get_document(stored)
    await asyncio.to_thread(file.write_bytes, document.content)
    print_text(f"Wrote {file} ({document.media_type}).")
