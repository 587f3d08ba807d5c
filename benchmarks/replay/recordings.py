"""Loads recorded conversations, and splits each into rounds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from benchmarks.replay.messages import Message, calls_of, pairing_error, text_of

# After a tool's result every system asks the model again, even where the recording has ended.
CLOSING_REPLY: Message = {"role": "assistant", "content": "Goodbye."}


class BadData(Exception):
    """The recordings cannot be replayed as they are."""


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    result: str


@dataclass(frozen=True)
class Reply:
    position: int
    """Its index in the recording's messages."""
    message: Message
    calls: list[Call]


@dataclass(frozen=True)
class Round:
    """A user's message and the model's replies to it. The last reply is the answer."""

    said: str
    replies: list[Reply]

    @property
    def answer(self) -> str:
        return text_of(self.replies[-1].message)


@dataclass(frozen=True)
class Recording:
    name: str
    policy: str
    messages: list[Message]
    rounds: list[Round]

    @property
    def replies(self) -> list[Reply]:
        return [reply for round in self.rounds for reply in round.replies]


def load(path: Path) -> list[Recording]:
    """From a JSON Lines file, or each one in a folder. A line is a list of messages, or has them as `messages`."""
    recordings = []
    for file in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
        for number, line in enumerate(file.read_bytes().splitlines(), 1):
            if not line.strip():
                continue
            name = f"{file.name}:{number}"
            try:
                data = orjson.loads(line)
                recordings.append(recording_of(name, data["messages"] if isinstance(data, dict) else data))
            except KeyError as error:
                raise BadData(f"{name}: the field {error} is missing") from None
            except (ValueError, TypeError, AttributeError) as error:
                raise BadData(f"{name}: {error}") from None
    if not recordings:
        raise BadData(f"{path} has no conversation: give a .jsonl file, or a folder of them")
    return recordings


def recording_of(name: str, messages: list[Message]) -> Recording:
    messages = _ending_in_an_answer(messages)
    if error := pairing_error(messages):
        raise ValueError(error)
    policy, rounds, expected = "", list[Round](), "user"
    for position, message in enumerate(messages):
        role = message["role"]
        if position == 0 and role in ("system", "developer"):
            policy = text_of(message)
        elif role == expected == "user":
            rounds.append(Round(text_of(message), []))
            expected = "assistant"
        elif role == expected == "assistant":
            rounds[-1].replies.append(Reply(position, message, _calls_at(messages, position)))
            expected = "assistant" if calls_of(message) else "user"
        elif role != "tool":
            raise ValueError(f"messages[{position}] has the role `{role}`, where `{expected}` is expected")
    if not rounds:
        raise ValueError("no message has a reply")
    return Recording(name, policy, messages, rounds)


def _ending_in_an_answer(messages: list[Message]) -> list[Message]:
    if messages and (messages[-1]["role"] == "user" or calls_of(messages[-1])):
        return _ending_in_an_answer(messages[:-1])
    return [*messages, CLOSING_REPLY] if messages and messages[-1]["role"] == "tool" else messages


def _calls_at(messages: list[Message], position: int) -> list[Call]:
    """Call ids can repeat within a conversation, so a result is looked for only right after its call."""
    requested = calls_of(messages[position])
    results = messages[position + 1 : position + 1 + len(requested)]
    calls = []
    for call in requested:
        results.remove(result := next(it for it in results if it["tool_call_id"] == call["id"]))
        name, arguments = call["function"]["name"], orjson.loads(call["function"]["arguments"] or "{}")
        if not isinstance(arguments, dict):
            raise ValueError(f"the arguments of `{name}` in messages[{position}] are not an object")
        calls.append(Call(name, arguments, text_of(result)))
    return calls
