"""What many tasks that wait for a signal cost a worker that has nothing else to do."""

import asyncio
import time

import psutil
import typer

from benchmarks.stage import staged

_TEAM = """
team: waiting
agents: []
flow:
  - {wait_for: shipped, timeout: 3d}
"""
_AT_ONCE = 200


async def measure(tasks: int, seconds: int) -> None:
    async with staged() as stage:
        (file := stage.folder / "team.yaml").write_text(_TEAM)
        worker = psutil.Process((await stage.serve("retinue", "worker", file)).pid)
        client, room = stage.client, asyncio.Semaphore(_AT_ONCE)

        async def report(waiting: int) -> None:
            began, before = time.monotonic(), sum(worker.cpu_times()[:2])
            await asyncio.sleep(seconds)
            share = (sum(worker.cpu_times()[:2]) - before) / (time.monotonic() - began)
            mebibytes = worker.memory_info().rss / 2**20
            print(f"{waiting:,} waiting tasks: {share:.1%} of a core, and {mebibytes:.0f} MiB", flush=True)

        async def start(number: int) -> str:
            async with room:
                return (await client.start("waiting", number)).id

        await report(0)
        ids = await asyncio.gather(*map(start, range(tasks)))
        query = "SELECT count() AS waiting FROM event_log WHERE kind = 'waiting'"
        while (await client.sql(query))[0]["waiting"] < tasks:  # noqa: ASYNC110
            await asyncio.sleep(5)
        await report(tasks)
        oldest, began = await client.task(ids[0]), time.monotonic()
        await oldest.signal("shipped", "done")
        assert (await oldest.result()).data == "done"
        print(f"The oldest ended {time.monotonic() - began:.2f} s after its signal was sent.")


def main(tasks: int = 10_000, seconds: int = 30) -> None:
    asyncio.run(measure(tasks, seconds))


if __name__ == "__main__":
    typer.run(main)
