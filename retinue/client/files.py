"""Stores images and documents for tasks' inputs, and fetches those of their results."""

import asyncio
from typing import Any

from retinue.analytics import store
from retinue.client.core import Core
from retinue.client.errors import validating
from retinue.documents.document import Document
from retinue.schemas.errors import RetinueError
from retinue.schemas.limits import IMAGE_BYTES, in_units
from retinue.schemas.values.image import Image


class Files(Core):
    async def put_image(self, content: bytes) -> dict[str, Any]:
        """Store an image, and return the mapping that refers to it in a task's input."""
        if len(content) > IMAGE_BYTES:
            raise RetinueError(f"the image is over {in_units(IMAGE_BYTES)}, which is the limit")
        try:
            inline = Image(content).inline()
        except ValueError as error:
            raise RetinueError(str(error)) from None
        return await store.put_image(await self.services.database(), inline["image"], inline["base64"])

    async def get_image(self, stored: str) -> Image:
        """Fetch a stored image. `stored` is the hash under that key in the mapping that refers to the image."""
        with validating():
            return await store.get_image(await self.services.database(), stored)

    async def put_document(self, content: bytes | str) -> dict[str, Any]:
        """Store a PDF or a text, and return the mapping that refers to it in a task's input or a message."""
        try:
            document = await asyncio.to_thread(Document, content)
        except ValueError as error:
            raise RetinueError(str(error)) from None
        return await store.put_document(await self.services.database(), document)

    async def get_document(self, stored: str) -> Document:
        """Fetch a stored document. `stored` is the hash under that key in the mapping that refers to the document."""
        with validating():
            return await store.get_document(await self.services.database(), stored)
