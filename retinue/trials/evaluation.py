"""Runs teams on the same cases, in turns, and scores each answer."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import ceil
from pathlib import Path
from typing import Any

from retinue import tables
from retinue.bulk import OnProgress
from retinue.client import Client
from retinue.client.errors import validating
from retinue.schemas.base import Frozen, braced
from retinue.schemas.errors import Failure, RetinueError
from retinue.schemas.team_file.budget import Budget
from retinue.schemas.team_file.definition import Definition
from retinue.schemas.values.value import digest
from retinue.tables.table import Ambiguous
from retinue.teams.expressions.evaluator import Evaluator
from retinue.teams.expressions.inference import Context, infer
from retinue.teams.expressions.shapes import ANYTHING
from retinue.teams.load import LoadedTeam
from retinue.trials.cases import Case, read_cases
from retinue.trials.cells import is_the_same
from retinue.trials.runner import Batch, Outcome
from retinue.workflows.policy.masking import Masker

_FEWEST_TURNS, _MOST_TURNS = 5, 10
_NAMES = ("input", "output", "expected")


@dataclass(frozen=True)
class Contestant:
    label: str
    team: str | LoadedTeam
    model: str | None = None


class Score(Frozen):
    """One team's score on one case. Without its last five fields, it is a row of `eval_results`."""

    label: str
    team: str
    team_version: str
    line: int
    trace_id: str
    status: str
    correct: bool
    to_person: bool
    latency_ms: int
    tokens: int
    cost_usd: float | None
    error: str
    input: Any
    output: Any
    expected: Any
    turn: int = 0
    """The teams take turns, and the cases of one turn have run at about the same time."""


@dataclass
class Evaluation:
    client: Client
    cases: Path
    id: str = field(default_factory=lambda: f"eval-{uuid.uuid4().hex[:8]}")
    expected: str | None = None
    """The column of expected answers. By default `expected`, which an expression or a judge can do without."""
    column: str | None = None
    options: tables.Options = field(default_factory=tables.Options)
    field_name: str | None = None
    score: str | None = None
    judge: str | LoadedTeam | None = None
    to_person: str | None = None
    live: bool = False
    tenant: str = "default"
    concurrency: int = 8
    budget: Budget = field(default_factory=Budget)
    """The budget for each team, and for the judge."""
    progress: OnProgress | None = None
    on_read: Callable[[tables.Table], None] | None = None
    problems: dict[int, str] = field(default_factory=dict)
    """The lines that are left out for all teams."""
    judge_tokens: int = 0

    async def run(self, contestants: Sequence[Contestant]) -> dict[str, list[Score]]:
        with validating():
            for expression in filter(None, [self.score, self.to_person]):
                infer(braced(expression), Context(dict.fromkeys(_NAMES, ANYTHING)))
        definitions = [
            await self.client.definition(contestant.team, model=contestant.model)
            for contestant in contestants
        ]
        if self.expected is None and not (self.score or self.judge):
            self.expected = "expected"
        files = [
            read_cases(
                self.cases, it.team, self.options, column=self.column, expected=self.expected, are_scored=True
            )
            for it in definitions
        ]
        if self.on_read is not None:
            self.on_read(files[0].table)
        cases = [file.cases for file in files]
        self.problems = {case.line: case.problem for own in cases for case in own if case.problem}
        scores: dict[str, list[Score]] = {}
        names = [digest(it.label, own.version)[:6] for it, own in zip(contestants, definitions, strict=True)]
        usable = [[case for case in own if case.line not in self.problems] for own in cases]
        size = self._turn_size(len(usable[0]), len(contestants))
        turn_of = {case.line: index // size for index, case in enumerate(usable[0])}
        results = await self._run_in_turns(list(zip(contestants, names, usable, strict=True)), size)
        for contestant, definition, name, outcomes in zip(
            contestants, definitions, names, results, strict=True
        ):
            answers = [
                outcome
                for outcome in outcomes
                if outcome.status == "success" and not self._holds(self.to_person, outcome)
            ]
            right = await self._mark(name, definition, answers)
            if (done := [outcome for outcome in outcomes if outcome.status == "success"]) and all(
                outcome.remark for outcome in done
            ):
                remedy = f"fix that, and add --id {self.id} to reuse the finished tasks"
                raise RetinueError(
                    f"no answer of {contestant.label} can be scored: {done[0].remark}; {remedy}"
                )
            known = {
                "label": contestant.label,
                "team": definition.team.name,
                "team_version": definition.version,
            }
            scores[contestant.label] = [
                Score(
                    **known,
                    **_figures(definition, outcome),
                    turn=turn_of[outcome.case.line],
                    correct=right.get(outcome.case.line, False),
                    to_person=outcome.case.line not in right and outcome.status in ("success", "rejected"),
                )
                for outcome in outcomes
            ]
        scores = {
            label: [score for score in own if score.line not in self.problems]
            for label, own in scores.items()
        }
        if not all(scores.values()):
            line, problem = min(self.problems.items())
            raise RetinueError(f"no case could be scored; {self.cases}:{line}: {problem}")
        stamp = {"eval_id": self.id, "tenant": self.tenant, "at": datetime.now(UTC)}
        rows = (
            score.model_dump(exclude={"error", "turn", *_NAMES}) | stamp
            for own in scores.values()
            for score in own
        )
        await (await self.client.services.database()).insert("eval_log", rows)
        return scores

    def _turn_size(self, cases: int, teams: int) -> int:
        if teams == 1:
            return cases or 1
        return max(min(self.concurrency, cases // _FEWEST_TURNS), ceil(cases / _MOST_TURNS), 1)

    async def _run_in_turns(
        self, entries: list[tuple[Contestant, str, list[Case]]], size: int
    ) -> list[list[Outcome]]:
        """Each team runs `size` cases in its turn. The order is reversed each time, so that it favours none."""
        results: list[list[Outcome]] = [[] for _ in entries]
        runs = [
            (contestant.team, self._batch_of(contestant, name).run_in_parts(cases, size), results[index])
            for index, (contestant, name, cases) in enumerate(entries)
        ]
        loaded = [team for team, _, _ in runs if isinstance(team, LoadedTeam)]
        async with AsyncExitStack() as stack:
            # Two versions of one team share a task queue, so each has a worker only during its turn.
            for team in loaded:
                if all(other.file == team.file for other in loaded if other.name == team.name):
                    await stack.enter_async_context(self.client.serving(team))
            for turn in range(ceil(len(entries[0][2]) / size)):
                for source, parts, outcomes in runs[:: -1 if turn % 2 else 1]:
                    async with self.client.serving(source):
                        outcomes += await anext(parts)
        self.problems |= {
            outcome.case.line: "the budget ran out"
            for outcomes in results
            for outcome in outcomes
            if outcome.ran_out or not outcome.envelope
        }
        return [[outcome for outcome in outcomes if outcome.envelope] for outcomes in results]

    def _batch_of(self, contestant: Contestant, name: str) -> Batch:
        options = {"tenant": self.tenant, "trial": "live" if self.live else "dry", "model": contestant.model}
        shown = self.progress and (
            lambda _, done, total: self.progress and self.progress(contestant.label, done, total)
        )
        id = f"{self.id}-{name}"
        return Batch(
            self.client, contestant.team, id, self.concurrency, self.budget, options=options, progress=shown
        )

    async def _mark(self, name: str, definition: Definition, answers: list[Outcome]) -> dict[int, bool]:
        """Whether each answer is right, by line."""
        if self.judge is None:
            return {
                outcome.case.line: self._holds(self.score, outcome) if self.score else self._matches(outcome)
                for outcome in answers
            }
        judge_cases = [
            Case(outcome.case.line, _names_of(outcome), secrets=_secrets_in(definition, outcome) or None)
            for outcome in answers
        ]
        right = {}
        judging = (Contestant("the judge", self.judge), f"judge{name}", judge_cases)
        for outcome in (await self._run_in_turns([judging], len(judge_cases) or 1))[0]:
            verdict = outcome.row()["data"]
            self.judge_tokens += outcome.row()["tokens"]
            if isinstance(passed := verdict.get("passed") if isinstance(verdict, dict) else verdict, bool):
                right[outcome.case.line] = passed
            else:
                self.problems[outcome.case.line] = (
                    f"the result of the --judge team has no `passed`; {outcome.error or outcome.trace_id}"
                )
        return right

    def _matches(self, outcome: Outcome) -> bool:
        output, expected = outcome.row()["data"], outcome.case.expected
        if self.field_name is not None:
            for key in self.field_name.split("."):
                if not (isinstance(output, dict) and key in output):
                    outcome.remark = f"the result has no field `{key}`"
                    return False
                output = output[key]
                expected = expected.get(key) if isinstance(expected, dict) else expected
        elif isinstance(output, dict) and not (isinstance(expected, dict) or str(expected).startswith("{")):
            named = {tables.column_name(key): value for key, value in output.items()}
            if (name := tables.column_name(self.expected or "")) not in named and len(named) > 1:
                raise RetinueError(
                    f"the result has the fields {', '.join(output)}; name one with --field, "
                    f"and add --id {self.id} to reuse the finished tasks"
                )
            output = named.get(name, next(iter(named.values()), None))
        try:
            return is_the_same(output, expected, outcome.case.decimal)
        except Ambiguous as error:
            remedy = f"and add --id {self.id} to reuse the finished tasks"
            raise RetinueError(
                f"{self.cases}:{outcome.case.line}: the answer to expect {error}, {remedy}"
            ) from None

    def _holds(self, expression: str | None, outcome: Outcome) -> bool:
        try:
            return bool(expression and Evaluator(_names_of(outcome)).evaluate(braced(expression)))
        except Failure as failure:
            outcome.remark = failure.message
            return False


def _names_of(outcome: Outcome) -> dict[str, Any]:
    return {"input": outcome.case.input, "output": outcome.row()["data"], "expected": outcome.case.expected}


def _secrets_in(definition: Definition, outcome: Outcome) -> Masker:
    """A case's secrets.

    What a sensitive tool or a step returned is not known here, so in that case everything is masked.
    """
    is_unknown = definition.has_sensitive_tools or bool(definition.secret_names.keys() - {"input"})
    secrets = Masker(fields=definition.secret_fields, opaque=is_unknown)
    secrets.learn_marked(_names_of(outcome))
    secrets.learn(outcome.case.input if definition.secret_names.get("input") else None)
    return secrets


def _figures(definition: Definition, outcome: Outcome) -> dict[str, Any]:
    row = outcome.row()
    kept = {name: row[name] for name in ("line", "trace_id", "status", "latency_ms", "tokens", "cost_usd")}
    shown = _names_of(outcome) | {"error": outcome.error or outcome.remark}
    return (
        kept
        | {name: _secrets_in(definition, outcome).masked(value) for name, value in shown.items()}
        | ({} if shown["error"] else {"error": ""})
    )
