"""Accepts or refuses the signals that are sent to a task, and keeps each until a step takes it."""

from collections.abc import Sequence
from typing import Any

from temporalio.common import RawValue

from retinue.schemas.errors import suggest
from retinue.schemas.signal import Pending, Signal, SignalReceipt, Wait
from retinue.schemas.values import exact_json
from retinue.schemas.values.value import Value, digest
from retinue.teams.validation import signal_refusal
from retinue.workflows.holds.hold_validation import Refused, refusing
from retinue.workflows.state.scope import Run, Scope
from retinue.workflows.state.task_state import TaskState

_MOST_PENDING = 100
_MOST_REMEMBERED = 10_000


def validate_signal(state: TaskState, argument: Any) -> Signal:
    """Parse a signal, and raise `Refused` if the task cannot accept it."""
    with refusing("the signal"):
        signal = Signal.model_validate(argument).within_limits()
    definition, name = state.definition, signal.name
    if name not in definition.signal_schemas and not definition.lets_agents_wait:
        remedy = (
            suggest(name, definition.signal_schemas) if definition.signal_schemas else "it waits for none"
        )
        raise Refused(f"the team `{state.chain.team}` waits for no signal `{name}`; {remedy}")
    if signal.key is not None and not (
        definition.lets_agents_wait or any(it.key for it in definition.wait_steps[name])
    ):
        raise Refused(f"no step that waits for `{name}` has a `key`; send the signal without one")
    schemas = definition.signal_schemas.get(name, [])
    if reason := signal_refusal(name, signal.data, schemas, quotes=not definition.has_secrets):
        raise Refused(reason)
    earlier = state.signals_seen.get(signal.identity)
    if earlier not in (None, _fingerprint(signal)):
        raise Refused(f"the id `{signal.id}` came before with other data; give this signal an id of its own")
    if earlier is None and len(state.signals) >= _MOST_PENDING:
        raise Refused(f"the task has {_MOST_PENDING} signals that no step has taken, which is the limit")
    return signal


def accept_signal(scope: Scope, argument: Any) -> SignalReceipt:
    state = scope.state
    signal = validate_signal(state, argument)
    if signal.identity in state.signals_seen:
        return SignalReceipt(duplicate=True)
    if scope.run.has_ended:
        raise Refused("the task has ended")
    state.signals_seen[signal.identity] = _fingerprint(signal)
    if len(state.signals_seen) > _MOST_REMEMBERED:
        del state.signals_seen[next(iter(state.signals_seen))]
    state.signals.append(Pending(signal=signal))
    if signal.secrets:
        state.chain.secrets.adopt(signal.secrets)
    # Which parts are secret depends on the step that takes the data, and that step's own event has it.
    payload = None if scope.definition.has_secrets else {"data": signal.data}
    id, key = (scope.masked(it or "") for it in (signal.id, signal.key))
    scope.record("signal", {"name": signal.name, "id": id, "key": key}, payload)
    return SignalReceipt()


def accept_or_warn(scope: Scope, argument: Any) -> None:
    """Accept a signal whose sender gets no reply."""
    try:
        accept_signal(scope, argument)
    except Refused as refused:
        _warn(scope, refused.message)


def accept_by_name(scope: Scope, name: str, arguments: Sequence[RawValue]) -> None:
    try:
        # The SDK sends None as no bytes.
        given = [exact_json.loads_strictly(it.payload.data or b"null") for it in arguments]
    except ValueError as error:
        _warn(scope, f"the data of `{name}` is not usable JSON ({error})")
    else:
        accept_or_warn(scope, {"name": name, "data": given if len(given) > 1 else next(iter(given), None)})


def _warn(scope: Scope, reason: str) -> None:
    if scope.state.revision > 1 and not scope.run.has_ended:
        scope.warn(f"a signal was refused: {reason}")


def has_had(state: TaskState, signal: Signal) -> bool:
    return state.signals_seen.get(signal.identity) == _fingerprint(signal)


def pending_for(run: Run, wait: Wait) -> Pending | None:
    """The oldest signal that this wait may take. One that was set aside for a wait that has ended is free."""
    candidates = [pending for pending in run.state.signals if wait.takes(pending.signal)]
    others = {other.wait_id for other in run.open_waits} - {wait.wait_id} if candidates else set()
    return next((pending for pending in candidates if pending.for_wait not in others), None)


def take(scope: Scope, pending: Pending) -> Value:
    """Take a signal's data for a step. A signal with no data gives `true`, since none means a timeout."""
    scope.state.signals.remove(pending)
    note_taken(scope.state, [pending])
    return Value.of(True if pending.signal.data is None else pending.signal.data)


def note_taken(state: TaskState, taken: Sequence[Pending]) -> None:
    state.signals_taken += [pending.signal.identity for pending in taken if pending.is_relayed]


def warn_of_unused(scope: Scope) -> None:
    """A sub-team leaves out those that its parent has passed down, since the parent takes them back."""
    for name in dict.fromkeys(it.signal.name for it in scope.state.signals if not it.is_relayed):
        scope.warn(f"the signal `{name}` came, and no step took it")


def _fingerprint(signal: Signal) -> str:
    return digest(signal.data)[:8]
