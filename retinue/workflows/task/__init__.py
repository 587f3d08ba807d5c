"""The `Task` workflow: how a run starts, works through its flow or its conversation, and ends."""

from retinue.workflows.task.task_workflow import Task

__all__ = ["Task"]
