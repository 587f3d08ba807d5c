"""An agent's context during one turn: what goes into its transcript, and the request that is made of it."""

from dataclasses import dataclass
from typing import Any, Protocol

from retinue.schemas.limits import LONG_PROMPT_BYTES
from retinue.schemas.payloads.calls import ModelCall, ModelReply, Round
from retinue.schemas.payloads.history import Entry, Transcript
from retinue.schemas.payloads.transcript import Message, RequestedCall, Role, ToolOffer
from retinue.schemas.secrets import MASKED
from retinue.schemas.team_file.agent import Agent
from retinue.schemas.team_file.contract import unsigned
from retinue.schemas.values.document import Attachment, attachments_in
from retinue.schemas.values.image import images_in
from retinue.schemas.values.value import NONE, Value, as_text, digest
from retinue.transcripts import wording
from retinue.transcripts.views import START_BYTES, start_of
from retinue.workflows.calls.prompt_log import is_sensitive
from retinue.workflows.context import history
from retinue.workflows.context.instructions import Paragraph, join_paragraphs
from retinue.workflows.context.model_requests import ModelRequester
from retinue.workflows.context.spilling import spill
from retinue.workflows.policy.output_parsing import visible_text
from retinue.workflows.state.assignments import Assignment
from retinue.workflows.state.frames import Frame, Turn
from retinue.workflows.state.scope import Scope


@dataclass(frozen=True)
class ToolFeedback:
    """What an agent is told of one call."""

    text: str
    """The text for the agent. For a large result, it is only the start."""
    result: Value | None = None
    """The tool's whole result, if the task has it."""
    label: str = ""
    event: str = ""
    """The name of the `tool_call` event that holds `result`."""
    did_nothing: bool = False
    in_ledger: str | None = None
    """What the ledger is to show in place of `text`."""


class Context(Protocol):
    """The agent loop's interface to its transcript. Each engine revision has an implementation."""

    @property
    def remembers(self) -> bool:
        """Whether the agent is shown earlier rounds of a conversation."""

    @property
    def summarised(self) -> int:
        """How many messages a summary stands for."""

    def tell(self, text: str) -> None:
        """Add what a person has said."""

    async def ask(self, call: ModelCall) -> ModelReply | None:
        """The model's next reply. None if something had to be done first, so the caller asks again."""

    def begin_round(self, reply: ModelReply) -> None: ...

    async def add_result(self, current: Round, told: ToolFeedback) -> None: ...

    def end_round(self, current: Round) -> None: ...

    def add_answer(self, reply: ModelReply, refusal: str | None = None) -> None: ...

    def is_read_again(self, call: RequestedCall) -> bool: ...

    async def read_again(self, arguments: dict[str, Any]) -> ToolFeedback: ...


class WholeContext:
    """The context from revision 2 on, in which the transcript is only appended to.

    Each request therefore begins with the previous one, which lets providers cache the prefix.
    """

    def __init__(
        self,
        scope: Scope,
        step: Assignment,
        frame: Frame,
        turn: Turn,
        paragraphs: list[Paragraph],
        tools: list[ToolOffer],
    ) -> None:
        self._scope, self._turn = scope, turn
        self._agent: Agent = scope.definition.agents[step.agent]
        if turn.transcript is None:
            turn.transcript = history.begin_transcript(scope, step, frame, turn)
        assert isinstance(turn.transcript, Transcript)
        self._transcript = turn.transcript
        # An agent with a history gets what varies with the turn's input, at the end of its prompt.
        brief = [it for it in paragraphs if it.varies and turn.has_history]
        if not self._transcript.own.extent.count:
            self._open(join_paragraphs(brief), frame.args, step.note)
        system = join_paragraphs([it for it in paragraphs if it not in brief])
        self._requester = ModelRequester(scope, turn, self._transcript, system, tools)

    @property
    def remembers(self) -> bool:
        return self._transcript.earlier.extent.count > 0

    @property
    def summarised(self) -> int:
        return self._transcript.view.summarised

    def tell(self, text: str) -> None:
        self._transcript.from_people = True
        self._append("user", text)

    async def ask(self, call: ModelCall) -> ModelReply | None:
        self._repeat_anchors()
        return await self._requester.ask(call)

    def begin_round(self, reply: ModelReply) -> None:
        message = Message(
            role="assistant",
            text=visible_text(reply.text),
            calls=reply.calls,
            original=reply.message if _has_reasoning(reply) else None,
        )
        # A reply from the cache of answers has no `model_call`.
        entry = Entry(role="assistant", event=self._transcript.last_call) if reply.message else None
        self._transcript.own.append(message, entry)

    async def add_result(self, current: Round, told: ToolFeedback) -> None:
        current.results.append(self._append_result(current.calls[len(current.results)], told))
        await spill(self._scope, self._transcript.own)

    def end_round(self, current: Round) -> None:
        pass

    def add_answer(self, reply: ModelReply, refusal: str | None = None) -> None:
        self.begin_round(reply)
        for call in reply.calls:
            self._append_result(call, ToolFeedback(wording.NOT_RUN, did_nothing=True))
        if refusal is not None:
            self._append("refusal", refusal)

    def is_read_again(self, call: RequestedCall) -> bool:
        return call.name == wording.READ_RESULT.name

    async def read_again(self, arguments: dict[str, Any]) -> ToolFeedback:
        id, offset = arguments.get("id"), arguments.get("offset") or 0
        if not (isinstance(id, str) and as_text(offset).isdecimal()):
            return ToolFeedback("Error: give the result's `id`, and as `offset` a whole number")
        page = await self._requester.read_result(id[:100], int(offset))
        # A page may begin in the middle of a secret, where masking would miss it.
        return ToolFeedback(
            page, in_ledger=f"[{len(page):,} characters, read again from the result {id[:100]}]"
        )

    def _open(self, brief: str, args: Value, note: str) -> None:
        turn, own = self._turn, self._transcript.own
        if brief := "\n\n".join(filter(None, [brief, self._anchors])):
            self._append("brief", brief)
        if turn.follows_others:
            self._append("note", wording.NOW_THE_MESSAGE)
        message = Message(
            role="user",
            text="" if args == NONE else as_text(args.shown),
            stored=args if args.ref else None,
            images=turn.images if self._agent.vision else [],
            documents=self._given(turn.documents),
        )
        turn.documents = []
        own.append(message, Entry(role="user", input_of=self._scope.path))
        self._transcript.anchors_at_bytes = own.extent.size_bytes - message.size_bytes
        if note:
            self.tell(note)

    @property
    def _anchors(self) -> str:
        """The turn's anchors, with signatures removed if the agent takes only signed instructions.

        Anchors quote other parties and go into a brief, from which the worker removes no signature.
        """
        is_signed = self._agent.accepts_from and self._scope.state.mode.is_guarded
        return unsigned(self._turn.anchors) if is_signed else self._turn.anchors

    def _repeat_anchors(self) -> None:
        """Repeat the anchors in a long transcript, since a model attends least to the middle of a prompt."""
        transcript, anchors = self._transcript, self._turn.anchors
        since_bytes = transcript.own.extent.size_bytes - transcript.anchors_at_bytes
        if anchors and since_bytes > max(LONG_PROMPT_BYTES, 4 * len(anchors.encode())):
            self._append("note", anchors)
            transcript.anchors_at_bytes = transcript.own.extent.size_bytes

    def _given(self, documents: list[Attachment]) -> list[Attachment]:
        """Note that the agent has been given these documents, and warn of one that it cannot read."""
        self._turn.images = list(
            dict.fromkeys([*self._turn.images, *(it.reference.stored for it in documents)])
        )
        if any(it.reference.pages and not (it.reference.text_bytes or it.as_file) for it in documents):
            self._scope.warn(
                f"`{self._agent.name}` was given a PDF that has no text, and cannot read it without `vision: true`"
            )
        return documents

    def _append(self, role: Role, text: str) -> None:
        self._transcript.own.append(Message(role=role, text=text))

    def _append_result(self, call: RequestedCall, told: ToolFeedback) -> str:
        """Append a tool's result to the transcript, and return the result's id."""
        scope, turn, own, result = self._scope, self._turn, self._transcript.own, told.result
        is_stored = result is not None and result.ref is not None
        text = told.text if result is None or is_stored else as_text(result.data)
        images = images_in(text) if self._agent.deals_in_images else []
        turn.images = list(dict.fromkeys([*turn.images, *images]))
        result_id = digest(scope.path, own.extent.count)[:8]
        message = Message(
            role="tool",
            text=start_of(text, START_BYTES) if is_stored else text,
            stored=result if is_stored else None,
            images=images if self._agent.vision else [],
            documents=self._given(attachments_in(text, has_vision=self._agent.vision)),
            call_id=call.id,
            tool=call.name,
            result_id=result_id,
            label=told.label,
            did_nothing=told.did_nothing,
            is_sensitive=is_sensitive(scope, call),
        )
        quoted = "" if told.event else MASKED if message.is_sensitive else told.in_ledger or text
        facts = message.model_dump(include={"role", "label", "tool", "did_nothing", "result_id"})
        own.append(message, Entry(text=quoted, event=told.event, **facts))
        self._transcript.new_result_bytes += message.size_bytes
        self._transcript.has_results = True
        return result_id


def _has_reasoning(reply: ModelReply) -> bool:
    """Whether the reply has parts that its text and calls cannot rebuild, such as reasoning or a signature."""
    parts = reply.message.get("parts", ())
    is_plain = all(
        it["part_kind"] in ("text", "tool-call") and not it.get("provider_details") for it in parts
    )
    return bool(parts) and not (is_plain and visible_text(reply.text) == reply.text)
