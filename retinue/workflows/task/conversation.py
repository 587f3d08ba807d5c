"""A conversation: a task that takes messages one at a time, and runs its flow once for each."""

from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import workflow

from retinue.schemas.conversation import GATE_DUTY, MessageStatus, Response, Utterance
from retinue.schemas.envelope import Error, Meta
from retinue.schemas.errors import Failure
from retinue.schemas.limits import DEFAULT_ROUND_TOKENS, INLINE_BYTES, NESTING_LEVELS, in_units
from retinue.schemas.revision import REVISION
from retinue.schemas.team_file.contract import USER, anchors_in
from retinue.schemas.values.value import NONE, Value, as_text, encode
from retinue.teams.validation import input_refusal
from retinue.workflows.agent import reviews, roles
from retinue.workflows.budget.leases import give_back
from retinue.workflows.context import history, revision1
from retinue.workflows.holds.hold_validation import Refused, refusing
from retinue.workflows.holds.summaries import one_line
from retinue.workflows.memory import anchors
from retinue.workflows.memory.access import pin_knowledge_version
from retinue.workflows.policy import references
from retinue.workflows.runtime.waiting import wait_until
from retinue.workflows.state.assignments import Assignment, assign
from retinue.workflows.state.conversation import ConversationState
from retinue.workflows.state.frames import Track
from retinue.workflows.state.scope import Scope, Stopped
from retinue.workflows.state.task_state import TaskState
from retinue.workflows.steps.flow import run_flow
from retinue.workflows.task import definitions
from retinue.workflows.undo import reports
from retinue.workflows.undo.undo import undo_all

_EVENTS = 3
_RESPONSES_KEPT = 10
_MESSAGE_BYTES = INLINE_BYTES // 2
_OTHER_INPUT = "the id `{}` came before with another input, so this input was not used"


def validate_message(state: TaskState, argument: Any) -> Utterance:
    """Parse a message, and raise `Refused` if the conversation cannot take it."""
    with refusing("the message"):
        message = Utterance.model_validate(argument)
        if len(encode(message.input, NESTING_LEVELS)) > _MESSAGE_BYTES:
            raise Refused(f"the message is over {in_units(_MESSAGE_BYTES)}, which is the limit")
    if state.conversation is None:
        raise Refused("this task is not a conversation")
    if message.fails and not state.conversation.may_be_failed:
        raise Refused("only `retinue stress` can send a message with `fails`")
    _refuse_if_long_answered(state.conversation, message)
    if message.id not in state.conversation.responses and (
        state.outcome is not None or state.conversation.is_ending
    ):
        raise Refused("the conversation has ended")
    return message


def _misfit(state: TaskState, conversation: ConversationState, message: Utterance) -> str | None:
    """Why the team cannot take a message. This is asked at the message's turn, of the definition that it gets."""
    if not references.chosen_option(as_text(message.input), conversation.options):
        return input_refusal(state.definition.team, message.input)
    return None if state.has_anchors else "the team has changed since it asked; say in full what you want"


def _refuse_if_long_answered(conversation: ConversationState, message: Utterance) -> None:
    if message.id in conversation.forgotten:
        raise Refused("this message has been answered, and its reply is now only in the ledger")
    id = _id_of(message)
    number = conversation.round_of(id)
    if number is not None and number <= conversation.rounds_ended and id not in conversation.responses:
        reason = f"this message has been answered in round {number}, and its reply is now only in the ledger"
        if conversation.had_another_input(id, message.input):
            reason += f"; {_OTHER_INPUT.format(id)}"
        raise Refused(reason)


def _id_of(message: Utterance) -> str:
    update = workflow.current_update_info()
    assert update is not None
    return message.id or update.id


async def respond(scope: Scope, argument: Any) -> Response:
    state, conversation = scope.state, scope.state.conversation
    message = validate_message(state, argument)
    assert conversation is not None
    id = _id_of(message)
    # Revision 1 has refused such a message as it came.
    misfit = state.revision == 1 and _misfit(state, conversation, message)
    if misfit and not (state.revision < REVISION and workflow.patched(f"input-checked-at-its-turn-{id}")):
        raise Refused(misfit)
    warning = _OTHER_INPUT.format(id) if conversation.had_another_input(id, message.input) else None
    if warning and state.revision > 1 and state.outcome is None:
        scope.record("warning", {"message": warning})
    if id not in conversation.responses and all(it.id != id for it in conversation.unanswered):
        seen = conversation.rounds_ended if message.seen is None else message.seen
        conversation.turned_away.pop(id, None)
        conversation.inbox.append(message.model_copy(update={"id": id, "seen": seen}))
        conversation.inbox.sort(key=lambda it: it.priority != "urgent")
    await wait_until(
        lambda: id in conversation.responses or id in conversation.turned_away or state.outcome is not None
    )
    if id not in conversation.responses:
        raise Refused(conversation.turned_away.get(id, "the conversation has ended"))
    response = conversation.responses[id]
    return response.with_warning(warning) if warning else response


def status_of(state: TaskState, id: str) -> MessageStatus | str:
    if (conversation := state.conversation) is None:
        return "this task is not a conversation"
    unanswered = next((message for message in conversation.unanswered if message.id == id), None)
    response, number = conversation.responses.get(id), conversation.round_of(id)
    since = conversation.since or state.started_at
    if not (unanswered or response or number):
        refusal = conversation.turned_away.get(id)
        return (
            MessageStatus(since=since, refusal=refusal)
            if refusal
            else f"the conversation has no message `{id}`"
        )
    if response is not None:
        # The rounds after it have no times here, so only the newest can be placed.
        is_newest = response.round == conversation.rounds
        since = (
            since - timedelta(milliseconds=response.meta.latency_ms + 1) if is_newest else state.started_at
        )
    return MessageStatus(
        since=since, round=response.round if response else number, unanswered=unanswered, response=response
    )


async def converse(scope: Scope, conversation: ConversationState) -> Value:
    """Run a round for each message until the conversation is ended or idle. Returns the last answer."""
    state = scope.state
    while conversation.message is not None or await _begin_next_round(scope, conversation):
        inner = replace(scope, path=f"round[{conversation.rounds}]").within(conversation.work)
        if conversation.response is None:
            conversation.response = await _run_round(inner, conversation)
        await reviews.await_all(scope)
        if has_failed := conversation.response.kind in ("failed", "rejected"):
            await undo_all(inner)
        await anchors.store(inner)
        await history.spill_turns(inner)
        await history.spill_dialogue(inner)
        await give_back(scope)
        ending = f"has ended its round {conversation.rounds} as {conversation.response.kind}"
        await reports.tell_what_stands(inner, ending, has_failed=has_failed)
        _end_round(inner, conversation, conversation.response)
    return state.result


async def _next_message(scope: Scope, conversation: ConversationState) -> Utterance | None:
    """Wait for a message that the team, as it is by then, can take. None if the conversation is over."""
    state = scope.state
    while True:
        idle = timedelta(seconds=scope.definition.team.conversation.idle)
        if not conversation.inbox:
            await scope.wait(
                lambda: bool(conversation.inbox) or conversation.is_ending,
                until=(conversation.since or state.started_at) + idle,
                why="waiting for a message",
            )
        await scope.checkpoint()
        if not conversation.inbox:
            return None
        if not _upgrade_revision(scope, conversation):
            return conversation.inbox.pop(0)
        refusal = await definitions.take_up_current(scope, conversation)
        message = conversation.inbox.pop(0)
        if (refusal := refusal or _misfit(state, conversation, message)) is None:
            return message
        conversation.turned_away = {message.id: refusal}


async def _begin_next_round(scope: Scope, conversation: ConversationState) -> bool:
    state = scope.state
    if (message := await _next_message(scope, conversation)) is None:
        conversation.is_ending = True
        return False
    _renew_default_budget(state)
    conversation.message = message
    conversation.rounds, conversation.since, conversation.spent = (
        conversation.rounds + 1,
        workflow.now(),
        state.account.spent,
    )
    conversation.must_fail, conversation.refers_to = message.fails and state.mode.trial is not None, []
    if state.revision > 1:
        conversation.note_taken(message)
    state.priority = message.priority
    state.unpin_knowledge()
    state.forget_answers()
    state.forget_warnings(conversation.warnings_told if state.revision > 1 else state.warnings)
    dispatch = roles.sign(scope, USER, urgent=message.priority == "urgent")
    state.names.clear()
    state.names |= {"input": Value.of(message.input), "dispatch": Value.of(dispatch.model_dump())}
    state.track, conversation.gate, conversation.stage = Track(previous=NONE), Track(previous=NONE), "heard"
    scope.learn_from("input", state.names["input"])
    replace(scope, path=f"round[{conversation.rounds}]").record(
        "round_started", {"dispatch": dispatch.id}, {"input": message.input}
    )
    return True


def _upgrade_revision(scope: Scope, conversation: ConversationState) -> bool:
    """Move a conversation to the current engine revision, in its first round that is not a replay.

    Returns False for a round that release 0.1.0 has run.
    """
    state = scope.state
    # The SDK remembers its first answer for a patch's id, so each round asks under an id of its own.
    patch = f"revision-{REVISION}-from-round-{conversation.rounds + 1}"
    if state.revision == REVISION or not workflow.patched(patch):
        return state.revision > 1
    conversation.model = conversation.model or definitions.model_of_all(state.definition)
    # A choice among anchors needs the revision that has offered it.
    if not conversation.options:
        state.revision = REVISION
        revision1.begin_history(state, conversation)
        conversation.note_taken_by_revision_1()
        scope.record("revision_changed", {"revision": REVISION})
    return True


def _renew_default_budget(state: TaskState) -> None:
    """Give each round a fresh default token budget.

    The default only guards against a runaway round, and a conversation may have many rounds.
    """
    if state.revision > 1 and state.definition.team.budget.tokens is None:
        state.allow_further(DEFAULT_ROUND_TOKENS)


async def _run_round(scope: Scope, conversation: ConversationState) -> Response:
    state, team = scope.state, scope.definition.team
    assert conversation.message is not None

    def response(kind: Any, data: Any, **more: Any) -> Response:
        return Response(round=conversation.rounds, kind=kind, data=data, **more)

    if conversation.failed_in > (conversation.message.seen or 0) and state.mode.is_guarded:
        return response(
            "blocked",
            f"Nothing was done: round {conversation.failed_in} failed after this was sent. Say what to do now.",
        )
    try:
        if conversation.stage == "heard" and (question := await _resolve_references(scope, conversation)):
            return response("question", question)
        if conversation.stage == "understood":
            if state.history is not None:
                state.names["input"] = state.names["input"].model_copy(update={"is_message": True})
            if team.conversation.gate is not None and not conversation.refers_to:
                gate = Assignment(
                    id=f"({team.conversation.gate})",
                    agent=team.conversation.gate,
                    duty=GATE_DUTY,
                    is_consultation=True,
                    is_internal=True,
                )
                verdict = await assign(scope, gate, state.names["input"], conversation.gate)
                if not verdict["work"]:
                    return response("chat", verdict["reply"])
            if state.has_anchors:
                anchors.add(scope, "EVENT", USER, state.names["input"], USER)
            state.track.previous, conversation.stage = state.names["input"], "working"
        await pin_knowledge_version(scope)
        state.result = await run_flow(scope)
    except (Failure, Stopped) as ending:
        if scope.run.halt is not None or not (isinstance(ending, Failure) or state.rejection):
            raise
        if conversation.question:
            conversation.asked_about = state.names["input"] if conversation.is_vague else NONE
            return response("question", conversation.question)
        conversation.failed_in = conversation.rounds
        state.forget_rejection()
        if isinstance(ending, Failure):
            return response("failed", None, error=Error.of(ending))
        return response("rejected", "A hold was not approved.")
    if not state.has_anchors:
        return response("answer", state.result.shown)
    is_its_own = conversation.answer is not None and anchors.stands_for(conversation.answer, state.result)
    event = (
        conversation.answer
        if conversation.answer and is_its_own
        else anchors.add(scope, "EVENT", team.name, state.result, team.name)
    )
    conversation.events = [*conversation.events, event][-_EVENTS:]
    return response("answer", state.result.shown, anchor=event.id)


async def _resolve_references(scope: Scope, conversation: ConversationState) -> str | None:
    """Work out which anchors the message refers to. Returns a question for the user if that is unclear."""
    state = scope.state
    if not state.has_anchors:
        conversation.asked_about, conversation.options, conversation.stage = NONE, [], "understood"
        return None
    said, before, options = state.names["input"], conversation.asked_about, conversation.options
    text = as_text(said.data)
    picked = references.chosen_option(text, options)
    named = [picked.id] if picked else anchors_in(text)
    found = [it.id for it in await anchors.look_up(scope, named)]
    conversation.asked_about, conversation.options = NONE, []
    if unknown := [it for it in named[: anchors.MOST_SHOWN] if it not in found]:
        return f"There is no anchor {unknown[0]}. Which do you mean?"
    if picked:
        state.names["input"] = before
    elif not options and isinstance(before.data, str) and isinstance(said.data, str):
        # It answers "what should I do?", so it belongs with the request that was too vague.
        state.names["input"] = Value.of(f"{before.data[-2000:]}\n{text}")
        conversation.clarification = text
    meant = None if found else references.candidates(as_text(state.names["input"].data), conversation.events)
    if meant and len(meant) > 1:
        conversation.asked_about, conversation.options = state.names["input"], meant
        lines = [f"{number}. [{it.id}] {one_line(it.text, 200)}" for number, it in enumerate(meant, 1)]
        return "\n".join(["Which do you mean?", *lines])
    conversation.refers_to, conversation.stage = found or [it.id for it in meant or ()], "understood"
    return None


def _end_round(scope: Scope, conversation: ConversationState, response: Response) -> None:
    state, now = scope.state, workflow.now()
    assert conversation.message is not None and conversation.since is not None
    meta = Meta.of(
        state.account.spent.since(conversation.spent),
        (now - conversation.since).total_seconds(),
        warnings=state.warnings,
        undone=state.undone,
        standing=state.standing,
        stored=state.revision > 1 and response.kind == "answer" and state.result.ref is not None,
    )
    states = {it.name: roles.state_of(scope, it) for it in scope.definition.team.agents if it.states}
    response = response.model_copy(
        update={"meta": meta, "states": states, "refers_to": conversation.refers_to}
    )
    facts = meta.as_facts(response.kind)
    if response.error:
        facts["error"] = response.error.message
    scope.record("round_ended", facts, response.model_dump())
    history.end_round(scope, conversation.rounds, conversation.message.input, response.kind, response.data)
    if meta.stored:
        response = response.model_copy(update={"data": state.result.for_caller})
    conversation.responses[conversation.message.id] = response
    if len(conversation.responses) > _RESPONSES_KEPT:
        del conversation.responses[oldest := next(iter(conversation.responses))]
        if state.revision == 1:
            conversation.forgotten = [*conversation.forgotten[-200:], oldest]
    conversation.message = conversation.response = conversation.answer = None
    conversation.question, conversation.clarification, conversation.writes, conversation.since = (
        "",
        "",
        [],
        now,
    )
    state.journal.forget_ended()
    state.forget_listed_writes()
