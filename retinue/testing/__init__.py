"""Test a team on real Temporal and ClickHouse, with a scripted model. docs/testing.md shows how."""

from retinue.testing.replies import Call, Gate, HttpReply, Reply, Request
from retinue.testing.scripted_model import ScriptedModel

__all__ = ["Call", "Gate", "HttpReply", "Reply", "Request", "ScriptedModel"]
