"""Records feedback on a task, and turns past tasks into cases for an evaluation."""

import secrets
import uuid
from datetime import UTC, datetime
from typing import Any

from retinue.analytics.reads import queries
from retinue.analytics.reads.cases import Cases, cases_of
from retinue.analytics.reads.rounds import rounds_of
from retinue.analytics.writer import Writer
from retinue.client.errors import validating
from retinue.client.ledger import Ledger
from retinue.schemas.errors import NotFound
from retinue.schemas.ledger.facts import FeedbackGiven
from retinue.schemas.ledger.feedback import Feedback
from retinue.schemas.values.instances import as_data
from retinue.workflows.runtime.chain import Chain


class Feedbacks(Ledger):
    async def feedback(
        self,
        id: str,
        score: float,
        *,
        by: str,
        note: str = "",
        round: int | None = None,
        expected: Any = None,
    ) -> Feedback:
        """Score a task, or one `round` of a conversation, from 0 to 1. `expected` is the right answer.

        This needs only the ledger. The note and `expected` are stored as they are given, with no masking.
        """
        with validating():
            given = Feedback(score=score, by=by, note=note, round=round, expected=as_data(expected))
            given.within_limits()
        database = await self.services.database()
        start = await queries.start_of(database, id)
        facts = FeedbackGiven(score=given.score, by=given.by, last=True)
        if given.round is not None:
            if not await rounds_of(database, id, start["tenant"], given.round):
                raise NotFound(f"`{id}` has no round {given.round}")
            facts["round"] = given.round
        # The task's own chain may have ended, so the event has a chain to itself.
        ids = {name: start[name] for name in ("trace_id", "task_id", "team", "tenant")}
        chain = Chain(**ids, chain_id=str(uuid.uuid4()), secret=secrets.token_hex(16))
        body = given.model_dump(include={"note", "expected"}, exclude_defaults=True)
        chain.append("feedback", datetime.now(UTC), facts, body or None)
        await Writer(database, self.services.settings.ledger_keys).write(chain.outbox, at_once=True)
        return given

    async def cases(self, **filters: Any) -> Cases:
        """Turn past tasks into cases for an evaluation: a list of `{input, expected}`.

        `filters` takes the arguments of `tasks`, such as `team`, `status` and `limit`. With `feedback`, a case is a
        task or a round that has that rating. The list's `left_out` counts the tasks and rounds that cannot be
        cases, by reason.
        """
        rows = await self.tasks(**filters)
        return await cases_of(await self.services.database(), rows, filters.get("feedback"))
