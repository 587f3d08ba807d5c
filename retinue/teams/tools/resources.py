"""Resources: what a worker opens once for its tools and functions, such as a pool, and closes when it stops."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin

from retinue.schemas.base import Mistake
from retinue.schemas.errors import RetinueError


@dataclass(frozen=True)
class Resource:
    """What `@resource` makes. A parameter that is annotated `Annotated[Pool, database]` is given its value."""

    function: Callable[[], Any]

    @property
    def identity(self) -> Hashable:
        """One file may import a resource from another, which runs the same code a second time."""
        code = getattr(self.function, "__code__", None)
        is_made_once = code and "<locals>" not in code.co_qualname and not inspect.ismethod(self.function)
        return (
            (code.co_filename, code.co_firstlineno, repr(self.function.__defaults__))
            if code and is_made_once
            else self.function
        )


def resource(function: Callable[[], Any]) -> Resource:
    """Declare a function, sync or async, that a worker calls once as it starts.

    It returns the resource. Or it yields the resource, and closes it after the `yield`, when the worker stops.
    """
    if any(it.default is it.empty for it in inspect.signature(function).parameters.values()):
        raise Mistake(f"the resource `{function.__name__}` has a parameter", "remove it")
    return Resource(function)


def resource_in(hint: Any) -> Resource | None:
    marks = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
    return next((mark for mark in marks if isinstance(mark, Resource)), None)


class OpenResources(AsyncExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._values: dict[Hashable, Any] = {}

    async def open(self, resources: Iterable[Resource]) -> None:
        for wanted in resources:
            if wanted.identity not in self._values:
                try:
                    self._values[wanted.identity] = await self._open(wanted.function)
                except Exception as error:
                    problem = f"the resource `{wanted.function.__name__}` did not open"
                    raise RetinueError(f"{problem}: {type(error).__name__}: {error}") from error

    def keywords(self, parameters: Mapping[str, Resource]) -> dict[str, Any]:
        return {name: self._values[wanted.identity] for name, wanted in parameters.items()}

    async def _open(self, function: Callable[[], Any]) -> Any:
        if inspect.isasyncgenfunction(function):
            return await self.enter_async_context(asynccontextmanager(function)())
        if inspect.isgeneratorfunction(function):
            return self.enter_context(contextmanager(function)())
        return await function() if inspect.iscoroutinefunction(function) else function()
