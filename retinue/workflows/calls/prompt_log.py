"""Puts each request's prompt into the ledger, so that an event grows only with what is new in its call.

An event names the texts of the prompt's head, and carries those that the task has not recorded yet. It
lists the messages that are new, and refers to the event before it for the others.
"""

from typing import Any

from retinue.schemas.errors import clip
from retinue.schemas.ledger.event import name_of
from retinue.schemas.ledger.facts import ModelCalled
from retinue.schemas.limits import INLINE_BYTES, KIB
from retinue.schemas.payloads.calls import ModelReply, ModelRequest
from retinue.schemas.payloads.history import Entry, Listed, Listing, Log, Transcript
from retinue.schemas.payloads.transcript import Head, Message, RequestedCall, after
from retinue.schemas.secrets import MASKED
from retinue.schemas.values.value import as_text
from retinue.workflows.policy.masking import Masker
from retinue.workflows.policy.output_parsing import json_within
from retinue.workflows.state.scope import Scope

MOST_CALLS = 100

_REMEMBERED = 400
_NEW_BYTES = 256 * KIB


def record_call(
    scope: Scope,
    transcript: Transcript,
    request: ModelRequest,
    head: Head,
    reply: ModelReply,
    facts: ModelCalled,
) -> None:
    texts, logs, summary = PromptTexts(scope, reply), transcript.logs(), head.summary
    # A summary may quote a secret that was cut in two, which masking would not know.
    if scope.state.chain.secrets:
        summary = summary and MASKED
        texts = PromptTexts(scope, reply.model_copy(update={"text": MASKED})) if request.compaction else texts
    prompt: dict[str, Any] = {
        "system": texts.named(head.instructions),
        "tools": [texts.named(as_text(it.model_dump())) for it in head.tools],
        "summary": summary and texts.named(summary),
        "view": request.messages.view.model_dump(),
        "compaction": request.compaction and request.compaction.model_dump(),
        **{name: [texts.listed(it) for it in log.listing] for name, log in logs.items()},
    }
    if request.compaction:
        facts = facts | {"purpose": "summary"}
    if (secrets := scope.state.chain.secrets) or scope.definition.has_secrets:
        transcript.has_secrets = transcript.has_secrets or any(
            _adds_a_secret(log, secrets) for log in logs.values()
        )
        if transcript.has_secrets or secrets.is_in(head.instructions):
            facts = facts | {"secrets_sent": True}
    event = scope.record("model_call", facts, texts.payload({k: v for k, v in prompt.items() if v}))
    transcript.last_call = event.name
    for name, log in logs.items():
        log.listing = [Listed(event=event.name, log=name, count=log.extent.count)] if log.extent.count else []


def _adds_a_secret(log: Log, secrets: Masker) -> bool:
    """Whether a message that no earlier request had has a secret. One that is stored already is taken to."""
    sent = log.listing[0].count if log.listing and isinstance(log.listing[0], Listed) else 0
    return any(
        part.is_sensitive or any(map(secrets.is_in, [part.text, *(call.arguments for call in part.calls)]))
        if isinstance(part, Message)
        else bool(secrets)
        for part in after(log.parts, sent)
    )


class PromptTexts:
    """The texts of one `model_call`: masked, and together within a limit."""

    def __init__(self, scope: Scope, reply: ModelReply) -> None:
        self._scope, self._reply = scope, reply
        self._secrets, self._known = scope.state.chain.secrets, scope.state.recorded_texts
        self._new: list[str] = []
        self._room_bytes = _NEW_BYTES
        if self._secrets or scope.definition.has_secrets:
            _learn_secrets(scope, reply)

    def named(self, text: str) -> str:
        shown = self._shown(text)
        if self._known.pop(name := name_of(shown), None) is None:
            self._new.append(shown)
            self._room_bytes -= len(shown.encode())
        self._known[name] = True
        return name

    def listed(self, listing: Listing) -> dict[str, Any]:
        if isinstance(listing, Entry) and listing.text:
            listing = listing.model_copy(update={"text": self._shown(listing.text)})
            self._room_bytes -= len(listing.text.encode())
        return listing.model_dump()

    def payload(self, prompt: Any) -> dict[str, Any]:
        reply, known = self._reply, self._known
        payload: dict[str, Any] = {"prompt": prompt, "texts": self._new}
        if reply.fault is None:
            payload |= {
                "text": clip(self._secrets.text(reply.text), INLINE_BYTES),
                "calls": [it.name for it in reply.calls[:MOST_CALLS]],
                "said": [self.named(it) for it in format_calls(self._scope, reply.calls)],
            }
            known[name_of(payload["text"])] = True
        while len(known) > _REMEMBERED:
            del known[next(iter(known))]
        return payload

    def _shown(self, text: str) -> str:
        return clip(self._secrets.text(text), max(min(INLINE_BYTES, self._room_bytes), 200))


def _learn_secrets(scope: Scope, reply: ModelReply) -> None:
    """Collect the secrets in a reply. It is recorded before it is parsed, so this is the last chance."""
    secrets = scope.state.chain.secrets
    for call in (call for call in reply.calls if is_sensitive(scope, call)):
        secrets.learn(list(json_within(call.arguments)))
    is_whole, found = scope.definition.secret_names.get(scope.step), list(json_within(reply.text))
    # In prose, nothing shows which part is the marked field.
    if is_whole or (is_whole is not None and not found):
        secrets.learn([reply.text, found])
    if secrets.fields:
        secrets.learn_marked(
            [it for text in (reply.text, *(it.arguments for it in reply.calls)) for it in json_within(text)]
        )


def is_sensitive(scope: Scope, call: RequestedCall) -> bool:
    return bool((spec := scope.definition.tool_called(call.name)) and spec.sensitive)


def format_calls(scope: Scope, calls: list[RequestedCall]) -> list[str]:
    return [f"{it.name}({MASKED if is_sensitive(scope, it) else it.arguments})" for it in calls[:MOST_CALLS]]
