"""Turns what a tool returned or raised into plain data, or into a fault."""

import logging
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from retinue.activities.tools.returned import json_of
from retinue.schemas import exact_json
from retinue.schemas.errors import Failure, clip
from retinue.schemas.limits import TOOL_RESULT_BYTES, in_units
from retinue.schemas.payloads.calls import Fault, Question
from retinue.schemas.value import encode
from retinue.teams.tools.decorator import AsksAPerson, ToolError
from retinue.teams.variables import redacted

log = logging.getLogger("retinue")


def fault(kind: Any, message: str, *, acted: bool = False) -> Fault:
    return Fault(kind=kind, message=clip(message, 2000), may_have_acted=acted)


@dataclass(frozen=True)
class Results:
    credentials: Sequence[str] = ()
    """These are struck from results and errors."""
    has_secrets: bool = False

    def of_return(self, returned: Any) -> Any:
        """The result as plain data, or the `Fault` of a call that ran well and whose result cannot be kept."""
        try:
            text = json_of(returned)
            if (size_bytes := len(text.encode())) > TOOL_RESULT_BYTES:
                size, limit = in_units(size_bytes), in_units(TOOL_RESULT_BYTES)
                raise Failure("too_large", f"its result is {size}, and the limit is {limit}")
            data = exact_json.loads(redacted(text, self.credentials), nan_is_null=True)
            encode(data)
        except Failure as failure:
            return fault("too_large", failure.message, acted=True)
        except (ValueError, TypeError, RecursionError) as error:
            return fault("unusable", clip(f"its result is not JSON: {error}", 500), acted=True)
        return data

    def of_error(self, tool: str, error: BaseException) -> Fault:
        if isinstance(error, AsksAPerson):
            question = Question.model_validate_json(
                redacted(error.question.model_dump_json(), self.credentials)
            )
            return Fault(kind="permanent", message=str(error), may_have_acted=False, question=question)
        if isinstance(error, ToolError):
            return fault("permanent", redacted(str(error), self.credentials))
        # The worker does not know a task's secrets, so it logs where such a team's tool failed, and not why.
        name = type(error).__name__
        lines = (
            [*traceback.format_tb(error.__traceback__), name]
            if self.has_secrets
            else traceback.format_exception(error)
        )
        log.warning("the tool %s raised\n%s", tool, redacted("".join(lines), self.credentials))
        return fault("transient", redacted(f"{name}: {error}", self.credentials), acted=True)
