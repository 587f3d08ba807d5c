"""Turns Temporal's and pydantic's errors into ones that say what to do."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError
from temporalio.client import WorkflowUpdateFailedError, WorkflowUpdateRPCTimeoutOrCancelledError
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from retinue.schemas.base import Mistake, first_fault
from retinue.schemas.errors import Failure, NotFound, RetinueError, Unavailable
from retinue.schemas.hold import REFUSED
from retinue.temporal.encryption import asking_for_the_key
from retinue.temporal.rpc import is_missing

UPDATE_ERRORS = (WorkflowUpdateFailedError, WorkflowUpdateRPCTimeoutOrCancelledError, RPCError, TimeoutError)
"""How an update can end without its result: it was refused, or nobody has confirmed it."""


def refusal_in(error: BaseException) -> str | None:
    """The task's reason, if it has refused the update."""
    cause = error.__cause__
    return cause.message if isinstance(cause, ApplicationError) and cause.type == REFUSED else None


@contextmanager
def explaining(id: str = "") -> Iterator[None]:
    try:
        with asking_for_the_key():
            yield
    except RPCError as error:
        raise explained(error, id) from error


def explained(error: RPCError, id: str) -> RetinueError:
    if is_missing(error):
        return NotFound(f"Temporal has no task `{id}`; `retinue tasks` lists the tasks")
    # A server that cannot write gives up its shards, and its errors then mention only those.
    if re.search("shard status unknown|disk is full|No space left", error.message):
        said = f"Temporal cannot write to its database ({error.message})"
        return Unavailable(f"{said}. If its disk is full, free some space; its tasks wait meanwhile")
    kind = RetinueError if error.status == RPCStatusCode.INVALID_ARGUMENT else Unavailable
    return kind(f"Temporal says: {error.message}")


@contextmanager
def validating() -> Iterator[None]:
    """Turn errors of validation into a `RetinueError`, since Temporal would report them less clearly."""
    try:
        yield
    except ValidationError as invalid:
        raise RetinueError(first_fault(invalid)) from None
    except (Failure, Mistake) as error:
        raise RetinueError(str(error)) from None
