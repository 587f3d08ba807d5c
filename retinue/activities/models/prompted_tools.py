"""Tool calls for a local model that was never trained to make them.

Its server is told to produce JSON that is either one call or the answer. Such models call the same
tool again and again if they can, so each tool is on offer only until it has run, and the answer only
once the required tools have.
"""

from typing import Any

import orjson
from pydantic_ai import messages as ai

from retinue.activities.models.messages import opening
from retinue.schemas.calls import ModelReply, ModelRequest, RequestedCall
from retinue.schemas.fields import JsonSchema, allowing
from retinue.schemas.value import as_text


def messages_of(request: ModelRequest, step_input: Any) -> list[ai.ModelMessage]:
    listed = "\n".join(
        f"- {tool.name}: {tool.description} {as_text(tool.parameters)}" for tool in request.tools
    )
    how = (
        'Reply with {"tool": name, "arguments": {...}} to call a tool, or {"answer": ...}. Tools:\n' + listed
    )
    story = [opening(request, step_input)]
    for exchange in request.rounds:
        pairs = zip(exchange.calls, exchange.results, strict=True)
        story += [f"You called {call.name}({call.arguments}), which gave: {result}" for call, result in pairs]
        story += filter(None, [exchange.refusal])
    parts: list[ai.ModelRequestPart] = [
        ai.SystemPromptPart(f"{request.instructions}\n\n{how}"),
        ai.UserPromptPart("\n\n".join([*story, request.reminder]).strip()),
    ]
    return [ai.ModelRequest(parts)]


def schema_of(request: ModelRequest) -> JsonSchema:
    offered = [tool for tool in request.tools if tool.name not in request.ran]
    options = [
        _object(tool=allowing([tool.name]), arguments=_without_definitions(tool.parameters))
        for tool in offered
    ]
    if not request.still_required:
        options.append(_object(answer=request.output_schema or {"type": "string"}))
    definitions = {name: part for tool in offered for name, part in tool.parameters.get("$defs", {}).items()}
    return {"anyOf": options} | ({"$defs": definitions} if definitions else {})


def unwrapped(reply: ModelReply) -> ModelReply:
    try:
        chosen = orjson.loads(reply.text)
    except orjson.JSONDecodeError:
        return reply
    match chosen:
        case {"tool": str() as name, "arguments": arguments}:
            call = RequestedCall(id="call", name=name, arguments=as_text(arguments))
            return reply.model_copy(update={"text": "", "calls": [call], "finish": "complete"})
        case {"answer": answer}:
            return reply.model_copy(update={"text": as_text(answer), "finish": "complete"})
    return reply


def _object(**fields: JsonSchema) -> JsonSchema:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _without_definitions(schema: JsonSchema) -> JsonSchema:
    return {key: part for key, part in schema.items() if key != "$defs"}
