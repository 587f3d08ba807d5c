"""Shows an answer at a terminal while the model writes it."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress

from rich.console import Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from retinue.cli.output import err, inert
from retinue.schemas.errors import RetinueError
from retinue.schemas.stream import StreamEvent


class LiveText:
    """A spinner with the text so far above it. Both vanish at the end, when the recorded answer is printed."""

    def __init__(self) -> None:
        self.spinner = Spinner("dots", "starting")
        self._text = ""

    def __rich__(self) -> Group:
        # Only what fits on the screen can be erased again.
        room = max(err.height - 3, 1)
        lines = Text(inert(self._text[-room * err.width :])).wrap(err, err.width)[-room:]
        return Group(*(lines if self._text else ()), self.spinner)

    def take(self, event: StreamEvent) -> None:
        self._text = "" if event.kind == "discard" else self._text + event.text * (event.kind == "text")

    @contextmanager
    def shown(self, events: AsyncGenerator[StreamEvent] | None = None) -> Iterator[None]:
        """Show it for the length of a block, if standard error is a terminal."""
        following = asyncio.create_task(self._follow(events)) if events and err.is_terminal else None
        try:
            with Live(self, console=err, transient=True, refresh_per_second=15):
                yield
        finally:
            if following is not None:
                following.cancel()

    async def _follow(self, events: AsyncGenerator[StreamEvent]) -> None:
        with suppress(RetinueError):
            async with aclosing(events):
                async for event in events:
                    self.take(event)
                    if event.tool:
                        self.spinner.update(text=Text(inert(f"{event.tool}: {event.status}")))
