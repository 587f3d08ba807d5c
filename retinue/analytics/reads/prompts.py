"""Rebuilds from the ledger the prompt and the reply of each of a task's model calls."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from retinue.analytics.database import Database
from retinue.analytics.reads import queries
from retinue.schemas.ledger.event import EVENT_NAME_LENGTH, name_of
from retinue.schemas.payloads.history import Entry
from retinue.schemas.payloads.transcript import Compaction, Message, View
from retinue.schemas.secrets import MASKED
from retinue.schemas.values.value import as_text
from retinue.transcripts import views, wording

EXPIRED = "[expired]"

_KINDS = ["round_started", "round_ended", "step_started", "tool_call", "model_call"]
_EXPIRED_MESSAGE = Message(role="user", text=EXPIRED)


async def prompts(
    database: Database, trace_id: str, step: str | None = None, *, event_name: str = ""
) -> list[dict[str, Any]]:
    """A row for each request, in order. `step` is an id or a path, and `event_name` picks one call."""
    events = await queries.with_payloads(database, trace_id, _KINDS)
    reader = _Reader(events)
    rows = []
    for event in (event for event in events if event["kind"] == "model_call"):
        reader.add_call(event)
        if step in (None, event["step"], event["path"]) and event["hash"].startswith(event_name):
            prompt = reader.prompt_of(event)
            rows.append(
                {name: event[name] for name in ("path", "agent", "at")}
                | {name: event["facts"].get(name) for name in ("attempt", "model", "outcome", "error")}
                | {"prompt": prompt, "reply": reader.reply_of(event["payload"])}
                | {"secrets_sent": _sent_secrets(event, prompt)}
            )
    return rows


def _sent_secrets(call: dict[str, Any], prompt: list[dict[str, str]]) -> bool:
    """Revision 1 has no fact for this, so there the masks in the prompt have to tell."""
    if isinstance(call["payload"].get("prompt"), list):
        return any(MASKED in message["text"] for message in prompt)
    return bool(call["facts"].get("secrets_sent"))


class _Reader:
    """Follows the references by which an event avoids repeating the texts of others."""

    def __init__(self, events: list[dict[str, Any]]) -> None:
        self._by_name = {event["hash"][:EVENT_NAME_LENGTH]: event["payload"] for event in events}
        self._by_path = {(event["kind"], event["path"]): event["payload"] for event in events}
        self._texts: dict[str, str] = {
            name_of(text): text
            for event in events
            if event["kind"] == "model_call"
            for text in [*event["payload"].get("texts", ()), event["payload"].get("text", "")]
        }
        self._logs: dict[tuple[str, str], list[Message]] = {}
        self._written: dict[tuple[str, str], list[tuple[str, str]]] = {}
        """The prompts that functions have written, by the step's path and the call's key."""

    def add_call(self, call: dict[str, Any]) -> None:
        """Read a call's messages.

        Calls must be added in order, since each refers to the messages of the one before.
        """
        if isinstance(prompt := call["payload"].get("prompt"), dict) and (written := prompt.get("written")):
            step, kept = call["path"].rpartition("[")[0], written.get("kept", 0)
            earlier = self._written.get((step, written.get("extends", ""))) or [("user", EXPIRED)] * kept
            own = [(role, self._text(name)) for role, name in written["messages"]]
            self._written[step, written["key"]] = earlier[:kept] + own
        elif isinstance(prompt, dict):
            for log in ("earlier", "own"):
                messages = [
                    message for listing in prompt.get(log, ()) for message in self._resolve_listing(listing)
                ]
                self._logs[call["hash"][:EVENT_NAME_LENGTH], log] = messages

    def reply_of(self, payload: dict[str, Any]) -> str:
        said = [payload.get("text"), *map(self._text, payload.get("said", ()))]
        return "\n".join(filter(None, said)) if payload else EXPIRED

    def prompt_of(self, call: dict[str, Any]) -> list[dict[str, str]]:
        if not isinstance(prompt := call["payload"].get("prompt", []), dict):
            return self._of_revision_1(call["path"], prompt)
        if written := prompt.get("written"):
            messages_sent = self._written[call["path"].rpartition("[")[0], written["key"]]
            return [{"role": role, "text": text} for role, text in messages_sent]
        name, view = call["hash"][:EVENT_NAME_LENGTH], View(**prompt.get("view", {}))
        messages = [*self._logs[name, "earlier"], *self._logs[name, "own"]][view.people_from :]
        messages = views.without_withheld(messages, view.people_from, view)
        summary = self._text(prompt["summary"]) if "summary" in prompt else ""
        turns = [("system", self._text(prompt["system"]))]
        turns += [("tools", "\n".join(map(self._text, prompt["tools"])))] if "tools" in prompt else []
        if "compaction" in prompt:
            turns.append(
                ("user", views.material(messages, view, summary, Compaction(**prompt["compaction"])))
            )
        else:
            for is_gone, run in groupby(
                views.shown(messages, view, summary), lambda item: item.message is _EXPIRED_MESSAGE
            ):
                turns += (
                    [("user", EXPIRED)]
                    if is_gone
                    else [(_role_of(item.message), item.text()) for item in run]
                )
        return [{"role": role, "text": text} for role, text in turns]

    def _of_revision_1(self, path: str, prompt: list[list[str]]) -> list[dict[str, str]]:
        return [
            {"role": "user", "text": self._input_of(path)}
            if role == "input"
            else {"role": role, "text": "\n".join(map(self._text, names))}
            for role, *names in prompt
        ]

    def _resolve_listing(self, listing: dict[str, Any]) -> Iterator[Message]:
        match listing:
            case {"event": name, "log": log, "count": count}:
                yield from self._logs.get((name, log)) or [_EXPIRED_MESSAGE] * count
            case {"first": first, "last": last}:
                for number in range(first, last + 1):
                    started = self._by_path.get(("round_started", f"round[{number}]"))
                    ended = self._by_path.get(("round_ended", f"round[{number}]"))
                    yield (
                        wording.round_message(ended["kind"], started["input"])
                        if started and ended
                        else _EXPIRED_MESSAGE
                    )
                    yield self._answer_of(number)
            case _:
                yield self._message_of(Entry(**listing))

    def _message_of(self, entry: Entry) -> Message:
        if entry.answer_of:
            return self._answer_of(entry.answer_of)
        text, payload = entry.text, self._by_name.get(entry.event, {})
        if entry.input_of:
            text = self._input_of(entry.input_of)
        elif entry.event:
            text = as_text(payload["result"]) if "result" in payload else self.reply_of(payload)
        return Message(text=text, **entry.model_dump(exclude={"text", "event", "input_of"}))

    def _answer_of(self, number: int) -> Message:
        ended = self._by_path.get(("round_ended", f"round[{number}]"))
        return wording.round_answer(ended["kind"], ended["data"]) if ended else _EXPIRED_MESSAGE

    def _input_of(self, path: str) -> str:
        return as_text(self._by_path.get(("step_started", path), {}).get("input", EXPIRED))

    def _text(self, name: str) -> str:
        return self._texts.get(name, EXPIRED)


def _role_of(message: Message) -> str:
    return message.role if message.role in ("assistant", "tool") else "user"
