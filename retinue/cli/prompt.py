"""Asks the person at the terminal about a hold, while the task's other branches go on."""

import asyncio
import getpass
import os
import sys
import termios
from typing import Any

from rich.text import Text

from retinue.cli.commands.holds import describe_hold
from retinue.cli.inputs import read_data
from retinue.cli.output import complain, err, say
from retinue.client import Client, TaskHandle
from retinue.schemas.errors import RetinueError
from retinue.schemas.hold import Decision, Hold

_YES_OR_NO: dict[str, Decision] = {"y": "approve", "yes": "approve", "n": "reject", "no": "reject"}


class Later(Exception):
    """The person leaves the hold open."""


def at_a_terminal() -> bool:
    return os.isatty(0) and os.isatty(2)


async def ask_about(client: Client, task: TaskHandle, hold: Hold) -> None:
    """Ask about a hold, and return once it is closed, by this person or by anything else."""
    asking = asyncio.create_task(_ask(client, hold.hold_id))
    try:
        while not (await asyncio.wait([asking], timeout=0.5))[0]:
            if all(other.hold_id != hold.hold_id for other in await task.holds()):
                if not (await asyncio.wait([asking], timeout=1))[0]:
                    say("\nThe hold has been closed.", "yellow")
                return
        asking.result()
    finally:
        asking.cancel()


async def _ask(client: Client, hold_id: str) -> None:
    try:
        hold = await client.hold(hold_id)
    except RetinueError:
        return
    # Discard what was typed before the summary appeared, since it cannot be an answer to it.
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    say(f"\n{describe_hold(hold)}\n", "")
    while True:
        try:
            decision = await _decision(hold)
            await client.answer(hold_id, decision, by=getpass.getuser(), **await _details(hold, decision))
        except RetinueError as refusal:
            complain(str(refusal))
        else:
            return


async def _decision(hold: Hold) -> Decision:
    choices: list[Any] = [*hold.decisions, "later"]
    typed = (await _line(f"{', '.join(choices[:-1])} or later? ")).lower()
    # "No" to a write in doubt could mean that it did not act, so only an approval takes yes and no.
    typed = _YES_OR_NO.get(typed, typed) if "approve" in choices else typed
    meant: list[Any] = [choice for choice in choices if choice.startswith(typed)]
    if len(meant) != 1:
        raise RetinueError(f"type one of {', '.join(choices)}")
    if meant == ["later"]:
        raise Later
    decision: Decision = meant[0]
    return decision


async def _details(hold: Hold, decision: Decision) -> dict[str, Any]:
    if decision == "resolve" and hold.needs_data:
        typed = await _line("Your answer: " if hold.kind == "question" else "The result, as JSON or text: ")
        if typed in ("", "-"):
            raise RetinueError("`resolve` needs data")
        return {"data": read_data(typed, hold)}
    if decision == "approve":
        return {unit: await _line(f"Add {unit} (at least {least}): ") for unit, least in hold.top_up.items()}
    return {}


async def _line(question: str) -> str:
    err.print(Text(question, "bold"), end="")
    loop, typed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(0, typed.set)
    try:
        await typed.wait()
    finally:
        loop.remove_reader(0)
    if not (line := os.read(0, 65536)):
        raise Later
    return line.decode(errors="replace").strip()
