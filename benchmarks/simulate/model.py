"""A model inside the simulation: it fails one request in eight, and keeps its own log and bill."""

import asyncio
import json
import random
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import PartStartEvent, TextPart

from benchmarks.simulate.agents import REF, Sight, reply_to
from retinue.activities.models.drafts import Draft
from retinue.activities.models.prompts import FullPrompt
from retinue.activities.models.providers import Providers
from retinue.endpoints import Endpoint
from retinue.schemas.payloads.calls import ModelCall, ModelReply, Usage
from retinue.schemas.payloads.functions import RelayedCall
from retinue.schemas.payloads.transcript import RequestedCall
from retinue.schemas.team_file.definition import Model
from retinue.testing import Reply, replies
from retinue.testing.wire import openai_body

_ENDPOINT = Endpoint("simulated", "openai", "", "http://simulator", "m")
_NO_REQUEST = replies.Request("", {}, {})


@dataclass
class ModelLog:
    requests: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By task and the request's id."""
    billed: Counter[str] = field(default_factory=Counter)
    """Tokens, by task."""
    editions: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """Those of the instructions that each task, or each message of a conversation, was run with."""
    asked: set[tuple[str, str]] = field(default_factory=set)
    """The calls that agents have asked for, by tool and reference."""
    offered: set[tuple[str, str]] = field(default_factory=set)
    """Those of them whose tool was on offer."""


class SimulatedModel(Providers):
    def __init__(self, seed: str, log: ModelLog, dice: random.Random) -> None:
        self._seed, self._log, self._dice = seed, log, dice

    async def prepare(self, model: Model, *, streams: bool = False) -> Endpoint:
        return _ENDPOINT

    async def close(self) -> None:
        pass

    def note_failure(self, model: Model) -> None:
        pass

    async def ask(
        self, endpoint: Endpoint, request: ModelCall, prompt: FullPrompt, draft: Draft | None = None
    ) -> ModelReply:
        sight, log = _sight_of(request, prompt), self._log
        work = re.findall(r"task-\d+(?:-m\d)?", sight.input)[-1]
        log.editions[work].update(re.findall(r"Edition (\d+)", sight.instructions))
        fault, usage = self._bill(request, sight.input, prompt.text_bytes)
        reply: Any = replies.reply_to(_NO_REQUEST, reply_to(self._seed, sight))
        assert isinstance(reply, Reply)
        if draft is not None:
            draft.take(PartStartEvent(index=0, part=TextPart("Void" if fault else reply.text[:3])))
        await self._write(fault)
        calls = [
            RequestedCall(id=f"c{n}", name=it.tool, arguments=it.arguments)
            for n, it in enumerate(reply.calls)
        ]
        asked = {(it.name, ref) for it in calls for ref in REF.findall(it.arguments)}
        log.asked |= asked
        log.offered |= {it for it in asked if any(tool.name == it[0] for tool in prompt.head.tools)}
        return ModelReply(message={"parts": []}, text=reply.text, calls=calls, usage=usage)

    async def relay(
        self, endpoint: Endpoint, request: RelayedCall, parts: list[Any]
    ) -> tuple[ModelReply, str]:
        fault, usage = self._bill(request, text := parts[-1]["content"], len(text))
        await self._write(fault)
        body = openai_body(Reply("So be it.", tokens=(usage.input_tokens, usage.output_tokens)), "m", 1)
        return ModelReply(text="So be it.", usage=usage), json.dumps(body)

    def _bill(self, request: ModelCall, input: str, prompt_bytes: int) -> tuple[str, Usage]:
        """Log a request, and refuse or bill it. Returns the fault that is still to strike it, if any."""
        log, dice, [task] = self._log, self._dice, re.findall(r"task-\d+", input)[:1]
        log.requests[task, request.request_id] += 1
        fault = dice.choices(["", "429", "529", "500", "hang", "cut"], [87, 2, 2, 4, 2, 3])[0]
        if fault in ("429", "529", "500"):
            raise ModelHTTPError(int(fault), "m", {"message": "not now"})
        usage = Usage(
            input_tokens=prompt_bytes // 3, output_tokens=dice.randint(5, request.model.max_tokens or 5)
        )
        log.billed[task] += usage.input_tokens + usage.output_tokens
        return fault, usage

    async def _write(self, fault: str) -> None:
        await asyncio.sleep(3600 if fault == "hang" else self._dice.random() * 0.9)
        if fault == "cut":
            raise ConnectionError("the connection broke")


def _sight_of(request: ModelCall, prompt: FullPrompt) -> Sight:
    replies_before, given, after = prompt.earlier_replies, [], list[str]()
    for message in prompt.messages:
        if replies_before:
            replies_before -= message.role == "assistant"
        elif after or message.role == "assistant":
            after.append(message.role if message.role in ("assistant", "tool") else "user")
        else:
            given.append(message.text)
    is_summary = getattr(request, "compaction", None) is not None
    return Sight(request.agent, prompt.head.instructions, "\n\n".join(given), after, is_summary)
