"""Turns what a tool returned or raised into plain data, or into a fault."""

import logging
import re
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from retinue.schemas.errors import Failure, clip
from retinue.schemas.limits import TOOL_RESULT_BYTES, in_units
from retinue.schemas.payloads.calls import Fault, Question
from retinue.schemas.values import exact_json
from retinue.schemas.values.value import encode
from retinue.teams.tools.decorator import AsksAPerson, ToolError
from retinue.teams.tools.returned import json_of
from retinue.teams.variables import redacted

_IS_OF_A_LOOP = re.compile("should be used inside a task|a different (event )?loop")
_OTHER_LOOP = (
    "; it uses an object of another event loop, so open that with `@resource`, "
    "or use `Client(share_loop=True)`"
)

log = logging.getLogger("retinue")


def fault(kind: Any, message: str, *, acted: bool = False) -> Fault:
    return Fault(kind=kind, message=clip(message, 2000), may_have_acted=acted)


@dataclass(frozen=True)
class Results:
    credentials: Sequence[str] = ()
    """These are struck from results and errors."""
    has_secrets: bool = False
    private_texts: Sequence[str] = ()
    """These are struck from errors. A result has one only if its tool means to pass it on."""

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
            return fault("permanent", self._without_secrets(str(error)))
        return fault("transient", self.of_crash(f"the tool {tool}", error), acted=True)

    def of_crash(self, culprit: str, error: BaseException) -> str:
        """Log an exception of a user's code, and return its description."""
        # The worker does not know a task's secrets, so it logs where such a team's code failed, and not why.
        name = type(error).__name__
        lines = (
            [*traceback.format_tb(error.__traceback__), name]
            if self.has_secrets
            else traceback.format_exception(error)
        )
        log.warning("%s raised\n%s", culprit, self._without_secrets("".join(lines)))
        advice = _OTHER_LOOP if isinstance(error, RuntimeError) and _IS_OF_A_LOOP.search(str(error)) else ""
        return clip(self._without_secrets(f"{name}: {error}{advice}"), 2000)

    def hiding(self, private: Mapping[str, Any]) -> "Results":
        """The same for one task. Short texts are left alone, since they may be ordinary words."""
        texts = sorted((text for text in _texts_in(private) if len(text) >= 8), key=len, reverse=True)
        return replace(self, private_texts=texts) if texts else self

    def _without_secrets(self, text: str) -> str:
        return redacted(text, [*self.credentials, *self.private_texts])


def _texts_in(data: Any) -> list[str]:
    parts = data.values() if isinstance(data, Mapping) else data if isinstance(data, list) else ()
    return [data] if isinstance(data, str) else [text for part in parts for text in _texts_in(part)]
