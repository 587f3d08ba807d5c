"""A task that an earlier version started must go on under this one.

To add histories, run any workflow tests with RECORD_HISTORIES=tests/histories. Never record over one that
was released: a change that fails here goes behind `workflow.patched`.
"""

import gzip
from pathlib import Path

import pytest
from rig import replay
from temporalio.client import WorkflowHistory
from temporalio.workflow import NondeterminismError

FILES = sorted(Path(__file__).parent.glob("histories/*.json.gz"))


def history_in(file):
    workflow_id, _, text = gzip.decompress(file.read_bytes()).decode().partition("\n")
    return WorkflowHistory.from_json(workflow_id, text)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
async def test_a_committed_history_replays(file):
    await replay(history_in(file))


async def test_a_history_that_does_not_fit_is_noticed():
    history = history_in(FILES[0])
    scheduled = [event.activity_task_scheduled_event_attributes for event in history.events]
    next(event for event in scheduled if event.activity_type.name).activity_type.name = "something_else"
    with pytest.raises(NondeterminismError):
        await replay(history)
