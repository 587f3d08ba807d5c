"""Engine revision 1, for the tasks that release 0.1.0 started.

An agent sees its last three rounds whole, and remembers nothing of a conversation but its anchors.
Nothing here may change, since those tasks' histories have to replay with the same events.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from retinue.schemas.errors import clip
from retinue.schemas.ledger.facts import ModelCalled
from retinue.schemas.limits import EXCERPT_BYTES, KIB, MIB
from retinue.schemas.payloads.calls import ModelCall, ModelReply, Round
from retinue.schemas.payloads.history import History
from retinue.schemas.payloads.revision1 import ShortRequest, ShortTranscript
from retinue.schemas.payloads.transcript import IMAGE_TOKENS, MESSAGE_TOKENS, RequestedCall, ToolOffer
from retinue.schemas.secrets import MASKED
from retinue.schemas.team_file.definition import Definition
from retinue.schemas.values.value import as_text, encode
from retinue.workflows.calls import prompt_log
from retinue.workflows.calls.model_calls import Prompt, call_model
from retinue.workflows.context.instructions import Paragraph, join_paragraphs
from retinue.workflows.context.turn_context import ToolFeedback
from retinue.workflows.policy.budget import TOKENS_FOR_TOOL_USE
from retinue.workflows.state.assignments import Assignment
from retinue.workflows.state.conversation import ConversationState
from retinue.workflows.state.frames import Frame, Turn
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.task_state import TaskState

STATE_BYTES = 12 * MIB

_MAX_TURNS = 10
_REFUSALS = 2
_IMAGES_PER_REQUEST = 8
_RESULT_BYTES_PER_ROUND = 128 * KIB


def apply_defaults(definition: Definition) -> Definition:
    """Fill in revision 1's defaults. A pinned definition omits default values, and two have since changed."""
    agents = [
        agent.model_copy(
            update={
                "max_turns": agent.max_turns or _MAX_TURNS,
                "breaker": agent.breaker.model_copy(update={"refusals": agent.breaker.refusals or _REFUSALS}),
            }
        )
        for agent in definition.team.agents
    ]
    teams = {path: apply_defaults(below) for path, below in definition.teams.items()}
    return definition.with_team(definition.team.model_copy(update={"agents": agents}), teams=teams)


def begin_history(state: TaskState, conversation: ConversationState) -> None:
    """Give a history to a conversation that leaves revision 1, which kept only its newest anchors."""
    answers = {it.anchor for it in conversation.responses.values()}
    said = [it.text for it in state.anchors.recent if it.id.startswith("EVENT-USER-") or it.id in answers]
    prelude = "\n".join(["The last messages of this conversation, shortened:", *said]) if said else ""
    state.history = History(prelude=prelude, last_round=conversation.rounds)


@dataclass(frozen=True)
class ShortContext:
    scope: Scope
    step: Assignment
    frame: Frame
    turn: Turn
    paragraphs: list[Paragraph]
    tools: list[ToolOffer]
    remembers = False
    summarised = 0

    def __post_init__(self) -> None:
        if self.turn.transcript is None:
            self.turn.transcript = ShortTranscript()
            if self.step.note:
                self.tell(self.step.note)

    @property
    def _transcript(self) -> ShortTranscript:
        assert isinstance(self.turn.transcript, ShortTranscript)
        return self.turn.transcript

    def tell(self, text: str) -> None:
        self._transcript.tell(text)

    async def ask(self, call: ModelCall) -> ModelReply | None:
        has_vision = self.scope.definition.agents[call.agent].vision
        request = ShortRequest(
            **dict(call),
            instructions=join_paragraphs(self.paragraphs),
            input=self.frame.args,
            anchors=self.turn.anchors,
            images=self.turn.images[-_IMAGES_PER_REQUEST:] if has_vision else [],
            earlier=self._transcript.earlier,
            rounds=self._transcript.rounds,
            tools=self.tools,
        )
        record = partial(_record_call, self.scope, request)
        return await call_model(self.scope, self.turn, Prompt(request, _most_input_tokens(request), record))

    def begin_round(self, reply: ModelReply) -> None:
        pass

    async def add_result(self, current: Round, told: ToolFeedback) -> None:
        share = min(EXCERPT_BYTES, _RESULT_BYTES_PER_ROUND // len(current.calls))
        current.results.append(clip(told.label + told.text, max(share, 64)))

    def end_round(self, current: Round) -> None:
        self._transcript.add(current)

    def add_answer(self, reply: ModelReply, refusal: str | None = None) -> None:
        if refusal is not None:
            not_run = ["Not run."] * len(reply.calls)
            self.end_round(Round(message=reply.message, calls=reply.calls, results=not_run, refusal=refusal))

    def is_read_again(self, call: RequestedCall) -> bool:
        return False

    async def read_again(self, arguments: dict[str, Any]) -> ToolFeedback:
        raise NotImplementedError("revision 1 offers no such tool")


def _most_input_tokens(request: ShortRequest) -> int:
    texts = [request.instructions, request.earlier + request.anchors, *filter(None, [request.reminder])]
    for exchange in request.rounds:
        texts += [encode(exchange.message).decode(), *exchange.results, *filter(None, [exchange.refusal])]
    texts += [tool.model_dump_json() for tool in request.tools]
    tokens = sum(len(text.encode()) + MESSAGE_TOKENS for text in texts) + request.input.size_bytes
    if request.output_schema is not None:
        tokens += len(encode(request.output_schema))
    tokens += len(request.images) * IMAGE_TOKENS
    return tokens + (TOKENS_FOR_TOOL_USE if request.tools else 0)


def _record_call(scope: Scope, request: ShortRequest, reply: ModelReply, facts: ModelCalled) -> None:
    """Record a `model_call` in revision 1's format: a list of roles, each with the names of its texts."""
    texts = prompt_log.PromptTexts(scope, reply)
    parts = [
        ("system", [request.instructions]),
        ("tools", [as_text(it.model_dump()) for it in request.tools]),
        ("user", request.anchors.splitlines()),
        ("input", []),
        ("user", request.earlier.split("\n") if request.earlier else []),
    ]
    for it in request.rounds:
        said = [part["content"] for part in it.message.get("parts", ()) if part.get("part_kind") == "text"]
        results = [
            MASKED if prompt_log.is_sensitive(scope, call) else told
            for call, told in zip(it.calls, it.results, strict=True)
        ]
        parts += [
            ("assistant", said + prompt_log.format_calls(scope, it.calls)),
            ("tool", results[: prompt_log.MOST_CALLS]),
            ("user", [it.refusal] if it.refusal else []),
        ]
    parts.append(("user", request.reminder.splitlines()))
    prompt = [[role, *map(texts.named, listed)] for role, listed in parts if listed or role == "input"]
    scope.record("model_call", facts, texts.payload(prompt))
