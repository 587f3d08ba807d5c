"""Checks the promises that hold for every kind of task, against the logs of the model server and the tools."""

from collections import Counter
from collections.abc import Iterable

from benchmarks.chaos.person import writes_in
from benchmarks.chaos.scene import Scene, Violations


async def violations(scene: Scene, tasks: Iterable[str]) -> Violations:
    client, model, endings = scene.client, scene.model, scene.endings
    made = Counter((it.tool, it.task) for it in writes_in(scene.person.writes))
    doubled = await doubled_writes(scene)
    calls = await client.sql("SELECT request_id, trace_id, count() AS rows FROM model_calls GROUP BY ALL")
    recorded = {row["request_id"]: (row["trace_id"], row["rows"]) for row in calls}
    rows = await client.sql("SELECT trace_id, status, input_tokens + output_tokens AS tokens FROM tasks")
    in_sql = {row["trace_id"]: (row["status"], row["tokens"]) for row in rows}

    def is_recorded_once(request: str, times: int) -> bool:
        task, rows = recorded.get(request, ("", 0))
        # A request that was open at the point of a reset has a row on each branch, and may be sent for each.
        return times <= rows <= (2 if task in scene.reset_tasks else 1)

    def agrees_with_sql(task: str) -> bool:
        ending = endings[task]
        status, tokens = in_sql.get(ending.trace_id, (None, 0))
        if task in scene.reset_tasks:
            # The result lacks what the abandoned run spent, and has all that was lent to a cancelled sub-team.
            return status == ending.status and tokens >= model.billed[task]
        return status == ending.status and tokens == ending.meta.tokens >= model.billed[task]

    return {
        "no task is lost or stuck": [
            f"{task}: {scene.errors.get(task, 'stuck')}" for task in tasks if task not in endings
        ],
        "no write is repeated silently": [
            f"{tool} {task}" for (tool, task), times in made.items() if times > 1 + doubled[tool, task]
        ],
        "every request is in the ledger once": [
            request for request, times in model.requests.items() if not is_recorded_once(request, times)
        ],
        "result and SQL agree, and cover the server's bill": [
            task for task in endings if not agrees_with_sql(task)
        ],
        "every chain verifies": [
            f"{it.trace_id}: {it.problem}: {it.detail}" for it in (await client.verify()).findings
        ],
    }


async def doubled_writes(scene: Scene) -> Counter[tuple[str, str]]:
    """By tool and task, the writes that a paused worker went on with after a retry, and then reported."""
    rows = await scene.client.sql(
        "SELECT trace_id, extract(facts, '`(\\\\w+)`') AS tool FROM events "
        "WHERE kind = 'warning' AND position(facts, 'may have been made twice') > 0"
    )
    return Counter((row["tool"], scene.person.subjects[row["trace_id"]]) for row in rows)
