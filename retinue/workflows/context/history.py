"""What the agents of a conversation remember from round to round.

A turn starts from its agent's transcript as the last round left it. So the turns of one round are as
independent as those of any task, and may run side by side. They join the transcript when the round ends.
"""

from typing import Any

from retinue.schemas.envelope import EarlierMessage
from retinue.schemas.limits import INLINE_BYTES
from retinue.schemas.payloads.history import (
    AgentHistory,
    Entry,
    History,
    Log,
    Rounds,
    RoundTurns,
    Transcript,
)
from retinue.schemas.payloads.transcript import Message, Part
from retinue.schemas.secrets import MASKED
from retinue.schemas.team_file.definition import Definition
from retinue.schemas.values.document import attachments_in
from retinue.schemas.values.image import images_in
from retinue.schemas.values.value import Value, digest
from retinue.teams.expressions.syntax import quotes_whole
from retinue.transcripts import wording
from retinue.workflows.context.spilling import spill
from retinue.workflows.state.assignments import Assignment
from retinue.workflows.state.frames import Frame, Turn
from retinue.workflows.state.scope import Scope

_REFERABLE = 200


def of_earlier_messages(messages: list[EarlierMessage], definition: Definition) -> History:
    """The history of a task whose caller keeps the chat, and sends all of it each time."""
    has_vision = _has_vision(definition)
    given = [
        wording.from_the_application(it.text)
        if it.role == "application"
        else _with_attachments(Message(role=it.role, text=it.text), has_vision=has_vision)
        for it in messages
    ]
    # Some providers refuse a transcript that the model begins.
    opening = [Message(role="note", text=wording.CHAT_BEGINS)] if given[0].role == "assistant" else []
    return History(given=[*opening, *given], is_secret=definition.has_secrets)


def is_given_the_message(scope: Scope, step: Assignment, frame: Frame) -> bool:
    """Whether the step is given the user's whole message.

    A part is not enough, since whatever the step leaves out might be in the earlier messages too.
    """
    is_quoted = scope.names["input"].is_message and quotes_whole(step.input, "input")
    return is_quoted or step.visible.get("args", frame.args).is_message


def begin_transcript(scope: Scope, step: Assignment, frame: Frame, turn: Turn) -> Transcript:
    """The transcript with which a turn begins."""
    history, saw_message = scope.state.history, is_given_the_message(scope, step, frame)
    is_a_judge = scope.is_aside or (step.is_consultation and not saw_message)
    if history is None or is_a_judge or scope.is_item or not scope.definition.agents[step.agent].history:
        return Transcript(revision=2)
    known = history.agents.get(_key(scope))
    own = known.model_copy(deep=True) if known else AgentHistory()
    turn.has_history, turn.saw_message = True, saw_message
    turn.earlier_images, turn.earlier_anchors = own.images, own.anchors
    earlier = own.transcript.earlier
    if saw_message and known is None and history.prelude:
        earlier.append(Message(role="note", text=history.prelude))
    for message in history.given if saw_message and known is None else ():
        earlier.append(message, Entry(role=message.role, text=MASKED) if history.is_secret else None)
    if saw_message and (missed := (history.dialogue.extent.count - own.dialogue_from.count) // 2):
        rounds = Rounds(first=history.last_round - missed + 1, last=history.last_round)
        earlier.extend(history.dialogue.since(own.dialogue_from, [rounds]))
    is_news = earlier.extent != (known or AgentHistory()).transcript.extent
    ends_in_a_reply = bool(history.given) and history.given[-1].role == "assistant"
    turn.follows_others = own.ends_in_a_note or (is_news and not ends_in_a_reply)
    turn.earlier_images = [*turn.earlier_images, *(ref for it in history.given for ref in it.images)]
    return own.transcript


def end_turn(scope: Scope, turn: Turn, result: Value | None) -> None:
    """Add a finished turn to the round's history. `result` is None if the turn has failed."""
    history, transcript = scope.state.history, turn.transcript
    if history is None or not turn.has_history:
        return
    assert isinstance(transcript, Transcript)
    kept = transcript.for_next_turn()
    if result is None:
        if transcript.was_refused:
            kept.withhold(transcript.accepted, transcript.extent.count)
            scope.warn(f"`{scope.agent}` will not be shown again what its model's provider has refused")
        _close_unanswered(kept.own, turn)
    finished = AgentHistory(
        transcript=kept,
        images=[*turn.earlier_images, *turn.images],
        anchors=[*turn.earlier_anchors, *turn.shown],
    )
    answer = "" if result is None else digest(result.shown)
    add_turns(
        history, {_key(scope): RoundTurns(history=finished, saw_message=turn.saw_message, answer=answer)}
    )


def _close_unanswered(own: Log, turn: Turn) -> None:
    """Complete a failed turn's messages with the missing results and a last assistant message.

    Providers refuse a call without a result, and some refuse two user messages in a row.
    """
    unanswered = turn.round.calls[len(turn.round.results) :] if turn.round else []
    for index, call in enumerate(unanswered):
        has_begun = index == 0 and turn.call is not None and turn.call.attempts.made > 0
        text = wording.OUTCOME_UNKNOWN if has_begun else wording.NOT_RUN
        own.append(Message(role="tool", text=text, call_id=call.id, tool=call.name))
    own.append(Message(role="assistant", text=wording.NO_ANSWER))


def add_turns(history: History, finished: dict[str, RoundTurns]) -> None:
    for key, later in finished.items():
        if (first := history.turns.setdefault(key, later)) is not later:
            transcript, added = first.history.transcript, later.history.transcript
            turn_start = added.earlier.extent.count
            shift = transcript.extent.count - turn_start
            for start, end in (it for it in added.view.withheld if it[1] > turn_start):
                transcript.withhold(max(start, turn_start) + shift, end + shift)
            transcript.own.extend(added.own)
            transcript.drop_reasoning()
            first.history.images = _newest([*first.history.images, *later.history.images])
            first.history.anchors = _newest([*first.history.anchors, *later.history.anchors])
            first.saw_message, first.answer = first.saw_message or later.saw_message, later.answer


async def spill_turns(scope: Scope) -> None:
    """Store the round's turns if they have grown large. In a `repeat`, one agent may have many."""
    for turns in list(scope.state.history.turns.values()) if scope.state.history else ():
        await spill(scope, turns.history.transcript.own, INLINE_BYTES)


async def spill_dialogue(scope: Scope) -> None:
    if scope.state.history is not None:
        await spill(scope, scope.state.history.dialogue, INLINE_BYTES)
        await spill(scope, scope.state.history.chat or Log(), INLINE_BYTES)


def chat_of(scope: Scope) -> list[Part]:
    """The earlier messages, for a code step's function."""
    history = scope.state.history
    return [] if history is None else [*history.given, *(history.chat or Log()).parts]


def end_round(scope: Scope, number: int, message: Any, kind: str, data: Any) -> None:
    """Merge the round's turns into the agents' histories. `kind` and `data` come from its response."""
    if (history := scope.state.history) is None:
        return
    said, answered = (
        wording.round_message(kind, message),
        wording.round_answer(kind, data, scope.state.undone),
    )
    if scope.definition.has_code_steps:
        history.chat = history.chat or Log()
        for it in wording.round_as_a_chat(kind, message, data, scope.state.undone):
            history.chat.append(it)
        history.chat.listing.clear()
    if history.turns.keys() >= _keys(scope.definition):
        history.dialogue = Log()
        # An agent that a deploy has removed may come back.
        for own in history.agents.values():
            own.dialogue_from = history.dialogue.extent
    else:
        for it in (said, answered):
            history.dialogue.append(_with_attachments(it, has_vision=_has_vision(scope.definition)))
        # Whoever is shown these lists them by their rounds.
        history.dialogue.listing.clear()
    for key, turns in history.turns.items():
        own, transcript = turns.history, turns.history.transcript
        own.ends_in_a_note = turns.saw_message and (kind, digest(data)) != ("answer", turns.answer)
        if own.ends_in_a_note:
            transcript.own.append(answered, Entry(role="note", answer_of=number))
        transcript.earlier.extend(transcript.own)
        transcript.own, own.dialogue_from = Log(), history.dialogue.extent
        own.images, own.anchors = _newest(own.images), _newest(own.anchors)
        history.agents[key] = own
    history.turns, history.last_round = {}, number


def warn_of_newcomers(scope: Scope, new: Definition) -> None:
    """Warn of each agent that a new definition adds, unless the dialogue has all rounds to show it."""
    history = scope.state.history
    if history is None or history.dialogue.extent.count // 2 == history.last_round:
        return
    for key in sorted(_keys(new) - _keys(scope.definition) - history.agents.keys()):
        scope.warn(f"`{key}` is new to this conversation, and is not shown all of its earlier rounds")


def for_sub_team(scope: Scope, below: Definition) -> History | None:
    if (history := scope.state.history) is None or scope.is_aside or scope.is_item:
        return None
    agents = {key: history.agents[key] for key in sorted(_keys(below) & history.agents.keys())}
    return history.model_copy(update={"agents": agents, "turns": {}})


def _has_vision(top: Definition) -> bool:
    return any(agent.vision for team in top.family() for agent in team.team.agents)


def _with_attachments(message: Message, *, has_vision: bool) -> Message:
    if message.role == "assistant":
        return message
    images, documents = images_in(message.text), attachments_in(message.text, has_vision=has_vision)
    return message.model_copy(update={"images": images if has_vision else [], "documents": documents})


def _key(scope: Scope) -> str:
    return f"{scope.definition.team.name}/{scope.agent}"


def _keys(top: Definition) -> set[str]:
    """The history keys of the agents that can have a history, in a team and its sub-teams."""
    return {
        f"{it.team.name}/{name}"
        for it in top.family()
        for name in [*(name for _, name in it.team.workers()), it.team.conversation.gate]
        if name is not None and it.agents[name].history
    }


def _newest(names: list[str]) -> list[str]:
    return list(dict.fromkeys(names))[-_REFERABLE:]
