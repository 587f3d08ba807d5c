"""Puts each request's prompt into the ledger, with every text in it only once.

A prompt is a list of roles, each with the names of its texts. An event carries only the texts that the
task has not recorded yet. The step's input is in the step's own first event.
"""

from typing import Any

from retinue.schemas.calls import ModelReply, ModelRequest, RequestedCall
from retinue.schemas.errors import clip
from retinue.schemas.event import name_of
from retinue.schemas.limits import INLINE_BYTES, KIB
from retinue.schemas.secrets import MASKED
from retinue.schemas.value import as_text
from retinue.workflows.answers import json_within
from retinue.workflows.scope import Scope

_REMEMBERED = 400
_NEW_BYTES = 256 * KIB
_MOST_CALLS = 100


def exchange(scope: Scope, request: ModelRequest, reply: ModelReply) -> dict[str, Any]:
    """The payload of a `model_call`."""
    secrets, known = scope.state.chain.secrets, scope.state.recorded_texts
    if secrets or scope.definition.has_secrets:
        _learn_from(scope, reply)
    texts: list[str] = []
    room = _NEW_BYTES

    def named(text: str, *, is_new: bool = True) -> str:
        nonlocal room
        shown = clip(secrets.text(text), max(min(INLINE_BYTES, room), 200))
        if known.pop(name := name_of(shown), None) is None and is_new:
            texts.append(shown)
            room -= len(shown.encode())
        known[name] = True
        return name

    parts = [
        ("system", [request.instructions]),
        ("tools", [as_text(it.model_dump()) for it in request.tools]),
    ]
    parts += [
        ("user", request.anchors.splitlines()),
        ("input", []),
        ("user", request.earlier.split("\n") if request.earlier else []),
    ]
    for it in request.rounds:
        said = [part["content"] for part in it.message.get("parts", ()) if part.get("part_kind") == "text"]
        calls = [f"{call.name}({_arguments_of(scope, call)})" for call in it.calls[:_MOST_CALLS]]
        results = [
            MASKED if _is_sensitive(scope, call) else told
            for call, told in zip(it.calls, it.results, strict=True)
        ]
        parts += [
            ("assistant", said + calls),
            ("tool", results[:_MOST_CALLS]),
            ("user", [it.refusal] if it.refusal else []),
        ]
    parts.append(("user", request.reminder.splitlines()))
    prompt = [[role, *map(named, listed)] for role, listed in parts if listed or role == "input"]
    payload: dict[str, Any] = {"prompt": prompt, "texts": texts}
    if reply.fault is None:
        calls_made = reply.calls[:_MOST_CALLS]
        payload |= {
            "text": clip(secrets.text(reply.text), INLINE_BYTES),
            "calls": [it.name for it in calls_made],
        }
        payload["said"] = [named(f"{it.name}({_arguments_of(scope, it)})") for it in calls_made]
        known[name_of(payload["text"])] = True
    while len(known) > _REMEMBERED:
        del known[next(iter(known))]
    return payload


def _learn_from(scope: Scope, reply: ModelReply) -> None:
    """A reply is recorded before it is read, so this is the last moment to find its secrets."""
    secrets = scope.state.chain.secrets
    for call in (call for call in reply.calls if _is_sensitive(scope, call)):
        secrets.learn(list(json_within(call.arguments)))
    is_whole, found = scope.definition.secret_names.get(scope.step), list(json_within(reply.text))
    # In prose, nothing shows which part is the marked field.
    if is_whole or (is_whole is not None and not found):
        secrets.learn([reply.text, found])
    if secrets.fields:
        secrets.learn_marked(
            [it for text in (reply.text, *(it.arguments for it in reply.calls)) for it in json_within(text)]
        )


def _is_sensitive(scope: Scope, call: RequestedCall) -> bool:
    return bool((spec := scope.definition.tool_called(call.name)) and spec.sensitive)


def _arguments_of(scope: Scope, call: RequestedCall) -> str:
    return MASKED if _is_sensitive(scope, call) else call.arguments
