"""The tools with which an agent waits. The workflow itself carries them out."""

from dataclasses import replace
from functools import cache

from retinue.schemas.signal import SLEEP_TOOL, WAIT_TOOL
from retinue.teams.tools.decorator import Tool, tool, tool_in


@cache
def wait_tools() -> dict[str, Tool]:
    @tool(SLEEP_TOOL, effect="read")
    def sleep(duration: str | None = None, until: str | None = None) -> dict[str, str]:
        """Pause the task, for a `duration` such as 30s, 10m, 2h or 3d, or `until` an ISO 8601 time with its offset."""
        raise NotImplementedError

    @tool(WAIT_TOOL, effect="read")
    def wait_for(signal: str, timeout: str | None = None, key: str | int | None = None) -> dict[str, object]:
        """Pause the task until the named signal comes from outside, and get its data.

        `timeout` is a duration such as 10m or 3d. Give `key` only if you were told one, such as an order's number.
        """
        raise NotImplementedError

    tools = filter(None, map(tool_in, (sleep, wait_for)))
    return {it.spec.name: replace(it, spec=it.spec.model_copy(update={"waits": True})) for it in tools}
