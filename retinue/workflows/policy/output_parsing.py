"""Extracts the answer from a model's reply, ignoring the reasoning in its `<think>` tags."""

import json
import re
from collections.abc import Iterator
from typing import Any

import orjson

from retinue.schemas.errors import clip
from retinue.schemas.payloads.calls import ModelReply
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values import exact_json
from retinue.schemas.values.value import as_text, leaves_in
from retinue.teams import patterns

_THOUGHT_ENDS = re.compile(r"</think(?:ing)?>", re.IGNORECASE)
_THOUGHT_BEGINS = re.compile(r"<think(?:ing)?>", re.IGNORECASE)
_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)
_JSON_BEGINS = re.compile(r'\{\s*["}]|\[')
_LONG_NUMBER = re.compile(r"-?[\d.]{18,}(?:[eE][-+]?\d+)?")
_FALSE_STARTS = 200
_DECODER = json.JSONDecoder()
_NOT_JSON: Any = object()


class Refusal(Exception):
    """The model's answer is refused. The message tells the model why."""


def parse_output(reply: str, schema: JsonSchema | None) -> Any:
    """The answer's text or, given a schema, its data. The caller checks the data against the schema."""
    text = visible_text(reply, is_prose=schema is None).strip()
    if not text:
        raise Refusal("the reply holds no answer")
    if schema is None:
        return text
    if schema.get("type") == "string":
        return quoted if isinstance(quoted := _parse_json(text), str) else text
    if (data := _parse_json(text)) is not _NOT_JSON:
        return data
    wanted = list if schema.get("type") == "array" else dict
    found = [data for data in json_within(text) if isinstance(data, wanted)]
    if found:
        # Prose may quote other JSON, and a model that corrects itself means its last word.
        fields = schema.get("properties", {}).keys()
        return ([data for data in found if isinstance(data, dict) and data.keys() & fields] or found)[-1]
    if schema.get("type") in ("object", "array"):
        raise Refusal(f"the reply holds no valid JSON {schema['type']}")
    return text


def refuse_inexact(reply: str, output: Any) -> None:
    """Refuse an answer if it holds a number that the reply gave with more digits than were kept."""
    rounded = {}
    for digits in _LONG_NUMBER.findall(reply):
        try:
            exact_json.loads(digits)
        except exact_json.Inexact:
            rounded[float(digits)] = digits
        except ValueError:
            continue
    floats = (it for it in leaves_in(output) if isinstance(it, float))
    if rounded and (digits := next((rounded[it] for it in floats if it in rounded), None)):
        raise Refusal(
            f"the number {clip(digits, 40)} has too many digits to keep; round it, or give it as text"
        )


def visible_text(reply: str, *, is_prose: bool = True) -> str:
    """The reply without its `<think>` sections. A reply that has none is returned unchanged."""
    if not (_THOUGHT_BEGINS.search(reply) or _THOUGHT_ENDS.search(reply)):
        return reply
    # A reply that is JSON from end to end holds no thought, whatever tags its strings hold.
    is_whole = _parse_json(reply) is not _NOT_JSON or (is_prose and _only_mentions_tags(reply))
    return reply if is_whole else without_thoughts(reply)


def is_all_reasoning(reply: ModelReply) -> bool:
    """Whether the reply was cut off before any of its answer or its calls."""
    return reply.finish == "cut_off" and not (reply.calls or visible_text(reply.text).strip())


def forbidden_by(forbid: list[str], output: Any) -> str | None:
    """The first pattern that appears anywhere in the output."""
    text = "\n".join(texts_in(output))
    return next((pattern for pattern in forbid if patterns.find(pattern, text) is not None), None)


def texts_in(data: Any) -> Iterator[str]:
    return map(as_text, leaves_in(data))


def _only_mentions_tags(reply: str) -> bool:
    """Whether the reply only mentions a `<think>` tag.

    Reasoning comes before the answer, so a tag that first opens in the middle of the text is part of it.
    """
    before, *after = _THOUGHT_BEGINS.split(reply, maxsplit=1)
    return bool(after and before.strip()) and not _THOUGHT_ENDS.search(before)


def without_thoughts(reply: str) -> str:
    """Strip the reasoning from a reply, even if one of its tags is missing.

    Some servers drop the opening tag, and a reply that is cut short lacks the closing one.
    """
    return _THOUGHT_BEGINS.split(_THOUGHT_ENDS.split(reply)[-1])[0].strip()


def _parse_json(text: str) -> Any:
    fenced = _FENCED.fullmatch(text.strip())
    try:
        return orjson.loads(fenced[1] if fenced else text)
    except orjson.JSONDecodeError:
        return _NOT_JSON


def json_within(text: str) -> Iterator[Any]:
    """Yield the outermost JSON objects and lists that are embedded in prose."""
    position = false_starts = 0
    while false_starts < _FALSE_STARTS and (start := _JSON_BEGINS.search(text, position)):
        try:
            position = _DECODER.raw_decode(text, start.start())[1]
        except json.JSONDecodeError as error:
            position = max(error.pos, start.start() + 1)
            false_starts += 1
        except (RecursionError, ValueError):
            return
        else:
            # Python's decoder also takes NaN and half a character, which no value may hold.
            if (data := _parse_json(text[start.start() : position])) is not _NOT_JSON:
                yield data
