"""The activities by which a `MemoryCommitter` reads and appends to the log of memory."""

from temporalio import activity

from retinue.activities.heartbeats import heartbeating, keep_trying
from retinue.analytics.database import Database
from retinue.memory import log
from retinue.schemas.memory import (
    ShelfStatus,
)
from retinue.schemas.payloads.memory_calls import AppendDrafts, SurveyDrafts


class MemoryLog:
    def __init__(self, database: Database) -> None:
        self._database = database

    @activity.defn
    async def survey_drafts(self, request: SurveyDrafts) -> ShelfStatus:
        async with heartbeating():
            return await keep_trying(
                lambda: log.survey(self._database, request.shelf, request.batches), waiting_to="read memory"
            )

    @activity.defn
    async def append_drafts(self, request: AppendDrafts) -> None:
        async with heartbeating():
            await keep_trying(
                lambda: log.append(self._database, request.shelf, request.batches, request.commit),
                waiting_to="write to memory",
            )
