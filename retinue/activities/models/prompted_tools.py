"""Tool calls for a local model that was never trained to make them.

Its server is told to produce JSON that is either one call or the answer. Such models call the same
tool again and again if they can, so each tool is on offer only until it has run, and the answer only
once the required tools have.
"""

from pydantic_ai import messages as ai

from retinue.activities.models.messages import join_texts
from retinue.activities.models.prompts import FullPrompt
from retinue.schemas.payloads.calls import ModelCall, ModelReply
from retinue.schemas.payloads.transcript import RequestedCall, ToolOffer
from retinue.schemas.team_file.fields import JsonSchema, allowing
from retinue.schemas.values import exact_json
from retinue.schemas.values.value import as_text


def messages_of(prompt: FullPrompt) -> list[ai.ModelMessage]:
    listed = "\n".join(
        f"- {tool.name}: {tool.description} {as_text(tool.parameters)}" for tool in prompt.head.tools
    )
    tool_instructions = (
        'Reply with {"tool": name, "arguments": {...}} to call a tool, or {"answer": ...}. Tools:\n' + listed
    )
    lines, calls = [], iter([call for message in prompt.messages for call in message.calls])
    for message in prompt.messages:
        if message.role == "tool":
            lines.append(f"You called {message.tool}({next(calls).arguments}), which gave: {message.text}")
        elif message.text:
            lines.append(f"You answered: {message.text}" if message.role == "assistant" else message.text)
    parts: list[ai.ModelRequestPart] = [
        ai.SystemPromptPart(f"{prompt.head.instructions}\n\n{tool_instructions}"),
        ai.UserPromptPart(join_texts(lines)),
    ]
    return [ai.ModelRequest(parts)]


def schema_of(request: ModelCall, tools: list[ToolOffer]) -> JsonSchema:
    offered = [tool for tool in tools if tool.name not in request.ran]
    options = [
        _object(tool=allowing([tool.name]), arguments=_without_definitions(tool.parameters))
        for tool in offered
    ]
    if not request.still_required:
        options.append(_object(answer=request.output_schema or {"type": "string"}))
    definitions = {name: part for tool in offered for name, part in tool.parameters.get("$defs", {}).items()}
    return {"anyOf": options} | ({"$defs": definitions} if definitions else {})


def unwrap_reply(reply: ModelReply) -> ModelReply:
    try:
        chosen = exact_json.loads_strictly(reply.text)
    except ValueError:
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
