"""Runs one task for each case, a few at a time. A task's id comes from its input, so none runs twice."""

import re
from collections import Counter
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from retinue.analytics.reads import queries
from retinue.bulk import OnProgress, each
from retinue.client import Client, TaskHandle
from retinue.schemas.envelope import Envelope, Status
from retinue.schemas.errors import RetinueError
from retinue.schemas.payloads.coordination import BATCH_OWNER, Amount
from retinue.schemas.payloads.fork import BatchBudget
from retinue.schemas.team_file.budget import Budget
from retinue.schemas.values.value import digest
from retinue.teams.load import LoadedTeam
from retinue.trials.cases import Case
from retinue.trials.row_ids import ids_of


@dataclass
class Outcome:
    case: Case
    status: Status | Literal["invalid", "waiting", "not_run"] = "not_run"
    trace_id: str = ""
    envelope: Envelope | None = None
    is_earlier: bool = False
    """The task had ended before this run."""
    remark: str = ""
    """Why the outcome could not be scored."""

    @property
    def error(self) -> str:
        error = self.envelope and self.envelope.error
        return f"{error.code}: {error.message}" if error else self.case.problem

    @property
    def ran_out(self) -> bool:
        return self.error.startswith("budget_exceeded") and BATCH_OWNER in self.error

    def row(self) -> dict[str, Any]:
        meta = self.envelope and self.envelope.meta
        return {
            "line": self.case.line,
            "trace_id": self.trace_id or None,
            "status": self.status,
            "input": self.case.input,
            "data": self.envelope and self.envelope.data,
            "error": self.error or None,
        } | {name: getattr(meta, name, None) for name in ("tokens", "cost_usd", "latency_ms")}


def _first_try(trace_id: str) -> str:
    return re.sub(r"~\d+$", "", trace_id)


@dataclass
class Batch:
    client: Client
    team: str | LoadedTeam
    id: str
    concurrency: int = 8
    budget: Budget = field(default_factory=Budget)
    """The budget for all runs of the batch together."""
    retry_failed: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    """Options for `Client.start`."""
    progress: OnProgress | None = None

    async def run(self, cases: Sequence[Case]) -> list[Outcome]:
        return [outcome async for part in self.run_in_parts(cases, len(cases) or 1) for outcome in part]

    async def run_in_parts(self, cases: Sequence[Case], size: int) -> AsyncGenerator[list[Outcome]]:
        """Run `size` cases at each step of the iteration. Between the steps, the team needs no worker."""
        endings = await queries.endings(await self.client.services.database(), f"{self.id}-")
        tries = Counter(map(_first_try, endings))
        outcomes = await self._assign_ids(cases, tries)
        await self._fill_in(outcomes, endings, tries)
        total, done, is_spent = len(outcomes), 0, False

        async def work(outcome: Outcome) -> None:
            nonlocal done, is_spent
            if self._is_due(outcome) and not is_spent:
                await self._follow(outcome, await self._start(outcome, tries, remaining))
                is_spent |= outcome.ran_out
            done += 1
            if self.progress is not None:
                self.progress(self.id, done, total)

        async def rejoin(outcome: Outcome) -> None:
            await self._follow(outcome, await self.client.task(outcome.trace_id))

        # The tasks that the last run left running come first, so that their spend is known.
        await each([outcome for outcome in outcomes if outcome.status == "waiting"], rejoin, self.concurrency)
        remaining, is_spent = await self._remaining_budget()
        for start in range(0, len(outcomes), size):
            await each(part := outcomes[start : start + size], work, self.concurrency)
            yield part

    async def _assign_ids(self, cases: Sequence[Case], started: Collection[str]) -> list[Outcome]:
        keys, tenant = self.client.services.settings.ledger_keys, self.options.get("tenant", "default")
        hides = bool(keys) and (
            any(case.secrets for case in cases) or (await self.client.definition(self.team)).has_secrets
        )
        ids = ids_of(cases, self.id, tenant, keys=keys, hides=hides, started=started)
        return [
            Outcome(case, "invalid") if case.problem else Outcome(case, trace_id=id)
            for case, id in zip(cases, ids, strict=True)
        ]

    async def _fill_in(
        self, outcomes: list[Outcome], endings: dict[str, Envelope | None], tries: Counter[str]
    ) -> None:
        """Fill in the outcomes of earlier runs from the ledger, which keeps a task for longer than Temporal does."""
        for outcome in (outcome for outcome in outcomes if tries[outcome.trace_id]):
            outcome.trace_id += f"~{tries[outcome.trace_id]}" if tries[outcome.trace_id] > 1 else ""
            if (envelope := endings.get(outcome.trace_id)) is None:
                outcome.status = "waiting"
            else:
                outcome.status, outcome.envelope, outcome.is_earlier = envelope.status, envelope, True

        async def fetch_whole_result(outcome: Outcome) -> None:
            with suppress(RetinueError):
                outcome.envelope = await (await self.client.task(outcome.trace_id)).result()

        await each(
            [outcome for outcome in outcomes if outcome.envelope and queries.is_partial(outcome.envelope)],
            fetch_whole_result,
            8,
        )

    async def _remaining_budget(self) -> tuple[BatchBudget | None, bool]:
        if self.budget == Budget():
            return None, False
        unpriced = (await self.client.definition(self.team, model=self.options.get("model"))).unpriced
        if self.budget.usd is not None and unpriced:
            raise RetinueError(
                f"a budget in USD cannot hold, because `{unpriced[0]}` has no known price; use --tokens"
            )
        spent = await queries.unbudgeted_spend(await self.client.services.database(), f"{self.id}-")
        left = Amount(tokens=self.budget.tokens or 0, usd=self.budget.usd or 0) - spent
        limits = {unit: getattr(left, unit) for unit, limit in self.budget if limit is not None}
        return (
            (None, True)
            if min(limits.values()) <= 0
            else (BatchBudget(id=digest(self.id)[:24], **limits), False)
        )

    def _is_due(self, outcome: Outcome) -> bool:
        is_retried = self.retry_failed and outcome.is_earlier and outcome.status in ("failed", "cancelled")
        return outcome.status == "not_run" or outcome.ran_out or is_retried

    async def _start(
        self, outcome: Outcome, tries: Counter[str], remaining: BatchBudget | None
    ) -> TaskHandle:
        options: dict[str, Any] = self.options | {"batch": remaining, "secrets": outcome.case.secrets}
        if outcome.status == "not_run":
            options["history"] = list(outcome.case.history)
            return await self.client.start(self.team, outcome.case.input, id=outcome.trace_id, **options)
        # As a fork, so that the steps which succeeded are not paid for again, and no write is repeated unasked.
        first = _first_try(outcome.trace_id)
        return await self.client.fork(
            outcome.trace_id,
            team=self.team,
            input=outcome.case.input,
            id=f"{first}~{tries[first] + 1}",
            **options,
        )

    async def _follow(self, outcome: Outcome, task: TaskHandle) -> None:
        """Wait for a task to end. One that waits for a person frees its slot."""
        ending = await task.result_or_holds()
        if isinstance(ending, list):
            await task.await_outgoing()
        outcome.trace_id, outcome.is_earlier = task.id, False
        outcome.status, outcome.envelope = (
            ("waiting", None) if isinstance(ending, list) else (ending.status, ending)
        )
