"""Temporal's core may give an update to a workflow together with the result of an earlier activity."""

import asyncio
from unittest.mock import patch

import pytest
from rig import until

from retinue.analytics.writer import Writer


@pytest.mark.services
async def test_an_answer_after_two_workflow_tasks_without_commands_replays(rig):
    """A worker that replays takes the second for a heartbeat, and joins it to the update. A later replay does not."""
    rig.write("flow: [{approval: Go?}, {tool: echo, input: 1}]")
    has_begun, may_end, write = asyncio.Event(), asyncio.Event(), Writer.write

    async def held_back(self, events, **options):
        if any(event.kind == "hold_opened" for event in events):
            has_begun.set()
            await may_end.wait()
        await write(self, events, **options)

    async def has_handled(kind):
        kinds = [event.WhichOneof("attributes") for event in await rig.history_events(task.id)]
        return f"{kind}_event_attributes" in kinds and kinds[-1] == "workflow_task_completed_event_attributes"

    with patch.object(Writer, "write", held_back):
        async with rig.client.worker(rig.folder):
            hold = await rig.hold(task := await rig.start())
            await has_begun.wait()
            await (await rig.temporal()).get_workflow_handle(task.id).signal("nudge")
            await until(lambda: has_handled("workflow_execution_signaled"))
            may_end.set()
            await until(lambda: has_handled("activity_task_completed"))
    async with rig.client.worker(rig.folder):
        await rig.answer(hold, "approve")
        assert (await task.result()).data == 1
