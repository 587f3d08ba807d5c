"""A worker refuses a Temporal SDK that lacks a private part on which the promises rest."""

from types import SimpleNamespace

import pytest
from temporalio.worker import _workflow_instance

from retinue import RetinueError
from retinue.temporal.sdk import check_private_parts

WORKER = SimpleNamespace(_bridge_worker=SimpleNamespace(request_workflow_eviction=print))


def test_a_missing_flag_is_named_with_the_versions_that_have_it(monkeypatch):
    check_private_parts(WORKER)
    monkeypatch.delattr(_workflow_instance, "_WorkflowLogicFlag")
    with pytest.raises(RetinueError, match=r"lacks `PROCESS_WORKFLOW.*temporalio>=1\.38,<1\.39"):
        check_private_parts(WORKER)


def test_a_worker_that_cannot_evict_is_refused():
    with pytest.raises(RetinueError, match="lacks `request_workflow_eviction`"):
        check_private_parts(SimpleNamespace())
