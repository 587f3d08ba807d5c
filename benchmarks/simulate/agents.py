"""What each agent replies. That depends only on the seed and on what the agent is shown."""

import random
import re
from dataclasses import dataclass
from typing import Any

from retinue.testing import Call

REF = re.compile(r"task-\d+[\w/-]*")


@dataclass(frozen=True)
class Sight:
    agent: str
    instructions: str
    input: str
    after_input: list[str]
    """The role of each later message: `assistant`, `tool`, or `user` for a refusal."""
    is_summary: bool


def reply_to(seed: str, sight: Sight, *, reads_twice: bool = True) -> Any:
    """With `reads_twice`, some reads come in pairs. Which of a pair ends first is a race."""
    ref = REF.findall(sight.input)[0 if sight.is_summary else -1]
    attempt = sight.after_input.count("user")
    dice = random.Random(f"{seed} {sight.agent} {ref} {attempt}")
    if sight.is_summary:
        return f"Some work on {REF.findall(sight.input)[-1]}."
    if sight.agent == "teller":
        return f"All done for {ref}."
    if sight.agent.startswith("judge"):
        return {"passed": dice.random() < 0.7, "reason": "So it seems."}
    if sight.agent.startswith("boss"):
        return "Merged." if '"results"' in sight.input else _plan(sight, ref)
    # A careless model: told to answer again, it makes all its calls again.
    made = len("".join(it[0] for it in sight.after_input).rpartition("u")[2].replace("a", ""))
    calls = _calls(seed, ref, reads_twice)
    if made < len(calls):
        return calls[made:] if dice.random() < 0.5 else calls[made]
    if (peer := re.search(r"Your peers:\n- (\w+)", sight.instructions)) and '"handoffs"' not in sight.input:
        return {"handoff": peer[1]}
    return "Let me think." if dice.random() < 0.12 else {"ok": True}


def _calls(seed: str, ref: str, reads_twice: bool) -> list[Call]:
    """Whoever takes a piece of work over wants the same calls, granted or not."""
    dice = random.Random(f"{seed} {ref}")
    calls = []
    for tool in dice.sample(["look", "pay", "ship", "refund"], dice.choice([0, 1, 1, 2, 3])):
        calls.append(Call(tool, ref=ref))
        if tool == "look" and reads_twice and dice.random() < 0.5:
            calls.append(Call(tool, ref=f"{ref}/more"))
    return calls


def _plan(sight: Sight, ref: str) -> dict[str, Any]:
    [worker] = re.findall(r"- (worker\d+)", sight.instructions + sight.input)[:1]
    return {"subtasks": [{"id": f"t{n}", "worker": worker, "input": f"{ref}/t{n}"} for n in range(2)]}
