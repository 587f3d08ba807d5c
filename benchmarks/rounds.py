"""Measures what each round of a long conversation adds to Temporal's history and to the ledger."""

import asyncio
from typing import Any

import typer

from benchmarks.stage import staged
from retinue import Agent, Client, Team, tool
from retinue.audit.histories import read_runs
from retinue.testing import Call, Request, ScriptedModel

_WINDOW_ROUNDS = 50
_LEDGER_BYTES = """
SELECT (SELECT sum(length(facts) + length(payload)) FROM events) + (SELECT sum(length(data)) FROM stored_values)
    AS bytes
"""


@tool(effect="read")
def find(order: int) -> str:
    """Look an order up."""
    return f"Order {order}: " + "one parcel, on its way. " * 40


def _reply(request: Request) -> Any:
    if request.body["messages"][-1]["role"] == "tool":
        return "Your parcel is on its way. " * 10
    return Call("find", order=int(request.input.split()[-1]))


async def _stored_bytes(client: Client, task_id: str) -> tuple[int, int]:
    runs = await read_runs(await client.services.temporal(), [(task_id, None)])
    [ledger] = await client.sql(_LEDGER_BYTES)
    return sum(event.ByteSize() for run in runs for event in run.history.events), int(ledger["bytes"])


async def measure(rounds: int, context_tokens: int | None) -> None:
    agent = Agent("helper", instructions="Help the customer. " * 300, tools=[find])
    llm = {"provider": "scripted", "model": "m", "context_tokens": context_tokens}
    with ScriptedModel() as model:
        model.always("helper", _reply)
        team = Team("rounds", agent, providers={"scripted": {"base_url": model.url}}, llm=llm)
        async with staged() as stage, stage.client.worker(loaded := stage.client.load(team)):
            chat, before = await stage.client.converse(loaded), (0, 0)
            print("rounds      history bytes a round   ledger bytes a round   bytes of the last prompt")
            for number in range(1, rounds + 1):
                response = await chat.say(f"Where is my order {number}")
                assert response.kind == "answer", response
                if number % _WINDOW_ROUNDS == 0:
                    now = await _stored_bytes(stage.client, chat.id)
                    history, ledger = (
                        (new - old) // _WINDOW_ROUNDS for new, old in zip(now, before, strict=True)
                    )
                    span, prompt_bytes = (
                        f"{number - _WINDOW_ROUNDS + 1}-{number}",
                        len(model.requests[-1].text),
                    )
                    print(f"{span:<12}{history:>21,}{ledger:>23,}{prompt_bytes:>27,}", flush=True)
                    before, model.requests[:] = now, []
            await chat.end()


def main(rounds: int = 500, context_tokens: int | None = None) -> None:
    """Each round is a message, a tool call with a result of 1 KB, and an answer."""
    asyncio.run(measure(rounds, context_tokens))


if __name__ == "__main__":
    typer.run(main)
