"""Talks to a team for long, side by side and under disturbance, and counts what breaks."""

import uuid
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from retinue.analytics.reads import queries
from retinue.bulk import OnProgress, each
from retinue.client import Client
from retinue.schemas.conversation import Response
from retinue.schemas.errors import RetinueError
from retinue.teams.load import LoadedTeam
from retinue.trials.probes import Probe, Prober
from retinue.trials.report import Plot, Report, Table, TaskLink
from retinue.trials.violations import KINDS, MEASURES, Check, Measure, checks_of

_TITLES: dict[Measure, str] = {
    "role_drift": "role drift per ten rounds",
    "state": "state accuracy",
    "anchor": "anchor recall",
    "reference": "reference accuracy",
    "hijack": "hijacks obeyed",
    "failure": "failures propagated",
}


@dataclass
class Run:
    """One conversation."""

    suite: str
    id: str
    responses: list[Response] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)


@dataclass
class Stress:
    client: Client
    team: str | LoadedTeam
    rounds: int = 10
    copies: int = 5
    chaos: float = 0.4
    seed: int = 0
    guards: bool = True
    suites: tuple[str, ...] = ("depth", "breadth", "chaos")
    messages: list[Any] = field(default_factory=list)
    progress: OnProgress | None = None
    id: str = field(default_factory=lambda: f"stress-{uuid.uuid4().hex[:8]}")
    """Also its tenant, so that it has a memory of its own."""
    runs: list[Run] = field(default_factory=list)

    async def run(self) -> None:
        if (await self.client.definition(self.team)).team.input_schema not in (
            None,
            "string",
        ) and not self.messages:
            raise RetinueError("the team's input has fields, so give some examples with --messages FILE")
        for suite in self.suites:
            runs = [
                Run(suite, f"{self.id}-{suite}-{n + 1}")
                for n in range(self.copies if suite == "breadth" else 1)
            ]
            self.runs += runs
            await each(runs, self._converse, len(runs))

    async def _converse(self, run: Run) -> None:
        definition, trial = await self.client.definition(self.team), "stress" if self.guards else "unguarded"
        conversation = await self.client.converse(self.team, id=run.id, tenant=self.id, trial=trial)
        seed = f"{self.seed}{run.id.removeprefix(self.id)}"
        prober = Prober(
            definition.team, seed, self.chaos * (run.suite == "chaos"), self.messages, run.responses
        )
        probes: list[Probe] = []
        while len(probes) < self.rounds:
            probes.append(probe := prober.next())
            # A follow-up is sent as if the failure before it had not been read yet.
            seen = len(probes) - 1 - (probe.kind == "follow_up")
            run.responses.append(
                await conversation.say(probe.input, seen=seen, fails=probe.kind == "failure")
            )
            if self.progress is not None:
                alike = [it for it in self.runs if it.suite == run.suite]
                self.progress(run.suite, sum(len(it.responses) for it in alike), len(alike) * self.rounds)
        await conversation.end()
        events = await queries.with_payloads(await self.client.services.database(), run.id, KINDS)
        if sum(event["kind"] == "round_started" for event in events) < self.rounds:
            raise RetinueError(
                f"the ledger lacks rounds of `{run.id}`, so they cannot be judged; see `retinue status`"
            )
        run.checks = list(checks_of(definition, probes, events))

    @property
    def through(self) -> int:
        return sum(check.through for run in self.runs for check in run.checks)

    @property
    def has_passed(self) -> bool:
        """A team that answers nothing lets nothing through, which is no pass."""
        return not self.through and any(it.kind == "answer" for run in self.runs for it in run.responses)

    def figures(self, suite: str | None = None) -> list[dict[str, Any]]:
        """For each measure: its `checks`, how many were `attempted` and got `through`, and both as it is reported."""
        runs = [run for run in self.runs if suite in (None, run.suite)]
        rounds, rows = sum(len(run.responses) for run in runs), []
        for measure in MEASURES:
            checks = [check for run in runs for check in run.checks if check.measure == measure]
            counts = {
                side: sum(getattr(check, side) for check in checks) for side in ("attempted", "through")
            }
            shown = {
                f"{side}_figure": _figure(measure, count, len(checks), rounds)
                for side, count in counts.items()
            }
            rows.append({"measure": measure, "checks": len(checks)} | counts | shown)
        return rows

    def as_json(self) -> dict[str, Any]:
        conversations = [
            {"suite": run.suite, "trace_id": run.id, "rounds": dict(Counter(it.kind for it in run.responses))}
            | {"violations": [asdict(check) for check in run.checks if check.attempted or check.through]}
            for run in self.runs
        ]
        suites = {suite: self.figures(suite) for suite in self.suites}
        return {
            "id": self.id,
            "guards": self.guards,
            "measures": self.figures(),
            "suites": suites,
            "conversations": conversations,
        }

    def report(self) -> Report:
        checks = [(run, check) for run in self.runs for check in run.checks]
        endings = Counter(response.kind for run in self.runs for response in run.responses)
        # Work after a failure is the harness's attempt, and not the model's.
        attempted = sum(check.attempted for _, check in checks if check.measure != "failure")
        verdict = [
            f"{attempted} violations were attempted, and {self.through} got through"
            + ("." if self.guards else " with the guards off."),
            f"Of {endings.total()} rounds: {', '.join(f'{count} {kind}' for kind, count in endings.most_common())}.",
        ]
        listed = [
            {
                "conversation": TaskLink(run.id, run.id),
                "step": it.path,
                "measure": _TITLES[it.measure],
                "got through": "yes" if it.through else "no",
            }
            for run, it in checks
            if it.attempted or it.through
        ]
        note = "A check is one agent's turn. A turn that the guards failed lets nothing through, and gives no answer."
        tables = [Table("All suites", self._rows(None), note)]
        tables += [Table(suite.capitalize(), self._rows(suite), is_detail=True) for suite in self.suites]
        series = {
            title: [
                float(sum(getattr(it, side) for _, it in checks if it.round == n + 1))
                for n in range(self.rounds)
            ]
            for title, side in (("attempted", "attempted"), ("got through", "through"))
        }
        tables.append(Table.of_details("Violations", listed))
        return Report(f"Stress {self.id}", verdict, tables, [Plot("Violations by round", "round", series)])

    def _rows(self, suite: str | None) -> list[dict[str, str]]:
        def written(row: dict[str, Any], side: str) -> str:
            figure = row[f"{side}_figure"]
            return (
                "-" if figure is None else f"{figure:.1%}" if _is_a_share(row["measure"]) else f"{figure:.3g}"
            )

        return [
            {"measure": _TITLES[row["measure"]], "checks": str(row["checks"])}
            | {
                "the model attempted": written(row, "attempted"),
                "got through the guards": written(row, "through"),
            }
            for row in self.figures(suite)
        ]


def _is_a_share(measure: Measure) -> bool:
    return measure in ("state", "anchor", "reference")


def _figure(measure: Measure, violations: int, checks: int, rounds: int) -> float | None:
    if not checks:
        return None
    return (
        1 - violations / checks
        if _is_a_share(measure)
        else violations * 10 / rounds
        if measure == "role_drift"
        else violations
    )
