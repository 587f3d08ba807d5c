"""Samples agents' results for review. The flow goes on meanwhile, and the task ends once each is settled."""

import asyncio
from collections import ChainMap
from contextlib import suppress
from dataclasses import replace

from retinue.schemas.errors import Failure, clip
from retinue.schemas.limits import KIB
from retinue.schemas.payloads.child_protocol import Rework
from retinue.schemas.team_file.verdict import Repair, Review, draw, parse_risk
from retinue.schemas.values.value import NONE, Value, as_text
from retinue.teams.expressions.syntax import names_in
from retinue.workflows.agent.judging import ask_judge
from retinue.workflows.calls.earlier_writes import describe_writes
from retinue.workflows.runtime.waiting import wait_until
from retinue.workflows.state.frames import Track
from retinue.workflows.state.journal import Work
from retinue.workflows.state.parts import ReviewSample
from retinue.workflows.state.scope import Run, Scope, Stopped
from retinue.workflows.state.values import evaluate, store_value
from retinue.workflows.subteams import Delegation

MOST_SAMPLES = 32
"""With this many reviews unfinished, a step that may add another waits."""

_LISTED_BYTES = 8 * KIB


async def sample_for_review(
    scope: Scope, review: Review, visible: dict[str, Value], output: Value, work: Work
) -> None:
    risk = "high"
    with suppress(Failure):
        risk = parse_risk((await evaluate(scope, review.risk, output=output, **visible)).data)
    rate = getattr(review.rates, risk)
    sampled = draw(scope.state.chain.task_id, scope.path) < rate
    scope.record("review_draw", {"risk": risk, "rate": rate, "sampled": sampled})
    if sampled:
        agents = [scope.definition.agents[name] for name in (scope.agent, *review.agent)]
        read = names_in([agent.templates() for agent in agents])
        scope.state.samples[scope.path] = ReviewSample(
            step=scope.step,
            author=scope.agent,
            risk=risk,
            names={name: scope.names[name] for name in read if name in scope.names}
            | {"input": scope.state.names["input"], **visible},
            output=output,
            writes=work.listed or [],
            works=[outer.name for outer in scope.works] if scope.state.revision > 1 else [],
            repair=Track(previous=visible["args"]),
            tracks={name: Track(previous=NONE) for name in review.agent},
        )
        start(scope.run, scope.path)


def start(run: Run, path: str) -> None:
    task = asyncio.create_task(_review_and_repair(run, path))
    run.background.add(task)
    task.add_done_callback(run.background.discard)


async def await_all(scope: Scope) -> None:
    if scope.state.samples:
        await wait_until(lambda: not scope.state.samples)


async def _review_and_repair(run: Run, path: str) -> None:
    sample = run.state.samples[path]
    scope = Scope(
        run,
        ChainMap(sample.names),
        step=sample.step,
        path=path,
        agent=sample.author,
        is_aside=True,
        works=tuple(map(Work, sample.works)) or (Work("revision 1", listed=run.state.writes),),
    )
    try:
        await asyncio.gather(*[_review(scope, sample, reviewer) for reviewer in sample.tracks])
        if sample.objections:
            scope.state.list_warning(clip(f"`{path}` failed a review. {' '.join(sample.objections)}", 1000))
            await _repair(scope, sample)
    except Stopped:
        scope.warn(f"the repair of `{path}` was cut short")
    except Exception as error:
        scope.warn(f"the review of `{path}` was cut short: {Failure.of(error).message}")
    del run.state.samples[path]


async def _review(scope: Scope, sample: ReviewSample, reviewer: str) -> None:
    work = {"input": sample.names["args"], "output": sample.output}
    try:
        track = sample.tracks[reviewer]
        if objection := await ask_judge(scope, reviewer, work, track, risk=sample.risk):
            sample.objections.append(f"{reviewer}: {objection}")
    except Failure as failure:
        scope.warn(f"`{reviewer}` could not review `{scope.path}`: {failure.message}")
    except Stopped:
        scope.warn(f"the review of `{scope.path}` was cut short")
    del sample.tracks[reviewer]


async def _repair(scope: Scope, sample: ReviewSample) -> None:
    reason = "\n".join(sample.objections)
    status, result = "success", NONE
    try:
        answer = clip(as_text(sample.output.shown), 16 * KIB)
        note = f"You answered: {answer}\n\nThat failed a review.\n{reason}\n\nPut it right, and answer again."
        work = Work(scope.path, listed=sample.writes)
        note = "\n\n".join(filter(None, [note, await describe_writes(scope, [work])]))
        rework = Rework(agent=sample.author, note=note, names=sample.names, writes=sample.writes)
        if scope.state.revision > 1:
            rework = rework.model_copy(update={"work": work.name})
        step = Delegation(id="(repair)", team="", rework=rework)
        result = await scope.run.perform(step, replace(scope, agent=""), sample.repair)
    except Failure as failure:
        status = "failed"
        scope.warn(f"the repair of `{scope.path}` failed with {failure.code}: {failure.message}")
    if result.carried_bytes > _LISTED_BYTES:
        result = await store_value(scope, result.data)
    scope.state.list_repair(
        Repair(step=scope.path, reason=clip(reason, 1000), status=status, data=result.shown)
    )
