"""Builds a model request from a transcript, compacting the transcript first if it does not fit."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from retinue.schemas.ledger.facts import CompactionFacts
from retinue.schemas.limits import IMAGES_PER_REQUEST, INLINE_BYTES, KIB
from retinue.schemas.payloads.calls import Fault, Messages, ModelCall, ModelReply, ModelRequest
from retinue.schemas.payloads.computations import PlanCompaction, ReadResult
from retinue.schemas.payloads.history import Compacted, KnownHead, TokenCount, Transcript
from retinue.schemas.payloads.transcript import MESSAGE_TOKENS, Compaction, Head, ToolOffer
from retinue.schemas.team_file.definition import Model
from retinue.schemas.values.value import Value, digest, encode
from retinue.transcripts import wording
from retinue.workflows.calls import prompt_log
from retinue.workflows.calls.model_calls import AttemptsSpent, Prompt, call_model
from retinue.workflows.context.spilling import spill
from retinue.workflows.context.window import Window
from retinue.workflows.policy.budget import TOKENS_FOR_TOOL_USE
from retinue.workflows.policy.output_parsing import is_all_reasoning, visible_text
from retinue.workflows.state.frames import Turn
from retinue.workflows.state.parts import ServerLimits
from retinue.workflows.state.scope import Scope

# Less than this costs less to send again than to store.
_STORED_FROM_BYTES = 4 * KIB
_OVERFLOWS = 12


@dataclass(frozen=True)
class ModelRequester:
    scope: Scope
    turn: Turn
    transcript: Transcript
    instructions: str
    tools: list[ToolOffer]

    async def ask(self, call: ModelCall) -> ModelReply | None:
        """Plan a compaction, have its summary written, or ask the agent. Only the last returns a reply."""
        transcript, window = self.transcript, self._window(call.model)
        head = self._head()
        for log in transcript.logs().values():
            await spill(self.scope, log)
        self._limit_images()
        if transcript.compaction is not None:
            await self._summarise(call, window, transcript.compaction)
        elif (room_bytes := window.room_bytes) and transcript.size_bytes != transcript.smallest_bytes:
            await self._plan(window, room_bytes)
        else:
            return await self._ask_agent(call, window, head)
        return None

    async def read_result(self, result_id: str, offset: int) -> str:
        window = self._window(self.scope.definition.models[self.scope.agent][self.turn.model_index])
        limit_bytes = min(int(window.room_tokens * window.bytes_per_token / 3), INLINE_BYTES)
        request = ReadResult(
            messages=self._messages, result_id=result_id, offset=offset, limit_bytes=limit_bytes
        )
        page: str = await self.scope.compute(request, str, "read a shortened result")
        return page

    @property
    def _messages(self) -> Messages:
        transcript = self.transcript
        return Messages(earlier=transcript.earlier.parts, own=transcript.own.parts, view=transcript.view)

    def _window(self, model: Model) -> Window:
        state = self.scope.state
        limits = state.server_limits.setdefault(str(model), ServerLimits())
        return Window(model, state.smallest_budget(self.scope.agent), limits, self.transcript)

    def _head(self) -> Head:
        """Build the prompt's head (instructions, tools and summary), and update the transcript's record of it."""
        transcript, view, tools = self.transcript, self.transcript.view, self.tools
        if transcript.has_results and (view.shortened or view.cut):
            tools = list({it.name: it for it in [wording.READ_RESULT, *tools]}.values())
        head = Head(instructions=self.instructions, tools=tools, summary=transcript.summary)
        known = transcript.head
        if (name := digest(head.model_dump())[:16]) != known.digest:
            texts = [head.instructions, *(it.model_dump_json() for it in tools)]
            texts += [wording.summary_note(head.summary)] if head.summary else []
            size_bytes = sum(len(text.encode()) + MESSAGE_TOKENS for text in texts)
            transcript.head = KnownHead(digest=name, size_bytes=size_bytes)
            if known.digest:
                transcript.drop_reasoning()
            if (counted := transcript.counted) is not None:
                # All of the new head counts as added.
                size_bytes = counted.size_bytes - known.size_bytes
                transcript.counted = counted.model_copy(update={"size_bytes": size_bytes})
        return head

    def _limit_images(self) -> None:
        """Hide the oldest images once there are too many.

        They go down to half the limit at once, since each edit of the prompt loses the provider's cache.
        """
        transcript = self.transcript
        shown = transcript.extent.images - transcript.hidden_images
        if shown > IMAGES_PER_REQUEST and self.scope.definition.agents[self.scope.agent].vision:
            transcript.hidden_images += (hidden := shown - IMAGES_PER_REQUEST // 2)
            transcript.drop_reasoning()
            self.scope.record("compaction", {"images_hidden": hidden})

    async def _ask_agent(self, call: ModelCall, window: Window, head: Head) -> ModelReply | None:
        scope, transcript = self.scope, self.transcript
        if (transcript.size_bytes, window.max_tokens) in transcript.overflows:
            raise self._cannot_fit(call)
        has_vision = scope.definition.agents[call.agent].vision
        request = ModelRequest(
            **dict(call) | {"model": _capped(window), "ran": [*call.ran, wording.READ_RESULT.name]},
            head=transcript.head.stored or Value.of(head.model_dump()),
            messages=self._messages,
            images=transcript.extent.images - transcript.hidden_images if has_vision else 0,
            has_vision=has_vision,
            will_continue=bool(head.tools) or self.turn.has_history,
            store=self._worth_storing(),
        )
        # Some servers show the schema to the model again, and explain tool use in a prompt of their own.
        added = len(encode(call.output_schema)) if call.output_schema else 0
        added += TOKENS_FOR_TOOL_USE if head.tools else 0
        if (reply := await self._send(request, head, window, window.most_tokens + added)) is None:
            return None
        transcript.was_refused = reply.finish == "declined"
        transcript.accepted = transcript.accepted if transcript.was_refused else transcript.extent.count
        # A server that trims the prompt counts less than it may count the next time.
        if reply.usage is not None and not reply.warning:
            transcript.counted = TokenCount(
                model=str(call.model), tokens=reply.usage.input_tokens, size_bytes=transcript.size_bytes
            )
        transcript.requests, transcript.new_result_bytes, transcript.overflows = (
            transcript.requests + 1,
            0,
            [],
        )
        if (stored := reply.stored.get("head")) is not None:
            transcript.head = transcript.head.model_copy(update={"stored": stored})
        for name, log in transcript.logs().items():
            if name in reply.stored:
                log.note_stored(log.parts, reply.stored[name])
        return reply

    def _worth_storing(self) -> list[Any]:
        """Name the parts of the prompt that the worker should store.

        Nothing is stored for the first two requests, so most turns never need ClickHouse.
        """
        transcript = self.transcript
        if transcript.requests < 2:
            return []
        sizes: dict[str, int] = {"head": 0 if transcript.head.stored else transcript.head.size_bytes}
        sizes |= {name: log.carried_bytes for name, log in transcript.logs().items()}
        return [name for name, size_bytes in sizes.items() if size_bytes > _STORED_FROM_BYTES]

    async def _send(
        self, request: ModelRequest, head: Head, window: Window, most_tokens: int
    ) -> ModelReply | None:
        record = partial(prompt_log.record_call, self.scope, self.transcript, request, head)
        return await call_model(
            self.scope, self.turn, Prompt(request, most_tokens, record, partial(self._adapt, window))
        )

    def _adapt(self, window: Window, fault: Fault) -> bool:
        transcript = self.transcript
        transcript.was_refused = fault.refused is not None
        if len(transcript.overflows) >= _OVERFLOWS:
            return False
        refused = (0 if transcript.compaction else transcript.size_bytes, window.max_tokens)
        if not window.learn_from(fault):
            return False
        transcript.overflows.append(refused)
        transcript.was_refused = False
        transcript.compaction, transcript.smallest_bytes, transcript.overflow_said = None, 0, fault.message
        return True

    def _cannot_fit(self, call: ModelCall) -> AttemptsSpent:
        transcript = self.transcript
        # Whatever was guessed from a request that could never fit says nothing of the window.
        transcript.overflows, transcript.window_guesses, transcript.was_refused = [], {}, True
        message = (
            f"the instructions, tools and input of `{call.agent}` do not fit the window of `{call.model}`, "
            f"and compaction keeps those: {transcript.overflow_said}"
        )
        return AttemptsSpent("model_error", message, "beyond_model")

    async def _plan(self, window: Window, room_bytes: int) -> None:
        transcript = self.transcript
        request = PlanCompaction(
            messages=self._messages,
            room_bytes=max(room_bytes - transcript.head.size_bytes, room_bytes // 4),
            material_bytes=room_bytes * 2 // 3 - len(transcript.summary.encode()),
        )
        await self.scope.checkpoint()
        plan: Compaction = await self.scope.compute(request, Compaction, "plan a compaction")
        if plan.material_bytes:
            transcript.compaction = plan
        elif plan.size_bytes < transcript.size_bytes - transcript.head.size_bytes:
            self._apply(plan, window, transcript.summary)
        else:
            # The estimate may be too high, or the window a matter of choice. So the server decides.
            transcript.smallest_bytes = transcript.size_bytes

    async def _summarise(self, call: ModelCall, window: Window, plan: Compaction) -> None:
        scope, turn, transcript = self.scope, self.turn, self.transcript
        words = max(min(window.room_tokens // 16, window.max_tokens // 4), 30)
        head = Head(instructions=wording.summary_instructions(call.agent, words), summary=transcript.summary)
        request = ModelRequest(
            **dict(call) | {"model": _capped(window), "output_schema": None, "streaming": None},
            head=Value.of(head.model_dump()),
            messages=self._messages,
            compaction=plan,
        )
        most_tokens = request.head.size_bytes + plan.material_bytes + 4 * MESSAGE_TOKENS
        if (reply := await self._send(request, head, window, most_tokens)) is None:
            return
        if reply.finish != "declined" and (summary := visible_text(reply.text).strip()):
            if reply.finish == "cut_off":
                scope.warn(f"the summary of the transcript of `{call.agent}` was cut off at `max_tokens`")
            turn.attempts.succeeded()
            self._apply(plan, window, summary)
            return
        turn.attempts.note("it gave no summary of its transcript")
        retries = 0 if is_all_reasoning(reply) else scope.definition.agents[call.agent].retries
        if not turn.attempts.retry_after_refusal(retries):
            scope.warn(
                f"`{call.model}` wrote no summary, so `{call.agent}` goes on without its oldest messages"
            )
            turn.attempts = turn.attempts.renewed()
            self._apply(plan, window, wording.without_summary(transcript.summary))

    def _apply(self, plan: Compaction, window: Window, summary: str) -> None:
        transcript, before = self.transcript, self.transcript.view
        if self.turn.model_index and transcript.before_fallback is None:
            transcript.before_fallback = Compacted(
                view=before, summary=transcript.summary, hidden_bytes=transcript.hidden_bytes
            )
        facts = CompactionFacts(window=window.tokens, tokens_before=window.likely_tokens)
        transcript.bytes_per_token, transcript.counted = window.bytes_per_token, None
        transcript.view, transcript.hidden_bytes = plan.view, transcript.extent.size_bytes - plan.size_bytes
        transcript.compaction, transcript.summary = None, summary
        self._head()
        facts |= {
            "tokens_after": window.likely_tokens,
            "results_shortened": plan.results_shortened,
            "messages_summarised": plan.view.summarised - before.summarised,
        }
        self.scope.record("compaction", facts)
        if plan.view.people_from > before.people_from:
            self.scope.warn(
                f"what people have said to `{self.scope.agent}` no longer fits its window, "
                "so the oldest of it was summarised"
            )


def _capped(window: Window) -> Model:
    return window.model.model_copy(update={"max_tokens": window.max_tokens})
