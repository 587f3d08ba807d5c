"""One server on loopback that stands in for each provider's host, and refuses what that host refuses.

The rules come from the providers' references and from their recorded errors. No real host has confirmed them.
"""

import json
import re
from dataclasses import dataclass, field, replace
from itertools import pairwise

from aiohttp import web
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from retinue.testing import HttpReply, replies, wire

KEY, TOKEN = "made-up-key", "eyJ.made-up.token"
AWS = Credentials("AKIAMADEUP", "made-up-secret")
NAME = r"[A-Za-z0-9_-]{1,64}"

_CHAT_FIELDS = {"model", "messages", "tools", "tool_choice", "stream", "stream_options", "response_format"}
_CHAT_FIELDS |= {"temperature", "top_p", "reasoning_effort"}
_FURTHER_FIELDS = {
    "openai": {"max_completion_tokens", "seed", "prompt_cache_options"},
    "azure": {"max_completion_tokens", "seed", "prompt_cache_options"},
    "groq": {"max_tokens", "max_completion_tokens", "seed"},
    "mistral": {"max_tokens", "random_seed"},
}
_RESPONSES_FIELDS = {
    "model",
    "input",
    "instructions",
    "tools",
    "tool_choice",
    "stream",
    "store",
    "include",
    "text",
}
_RESPONSES_FIELDS |= {"reasoning", "max_output_tokens", "prompt_cache_options"}


class Refusal(Exception):
    pass


def require(condition, why):
    if not condition:
        raise Refusal(why)


@dataclass
class Seen:
    url: str
    headers: dict
    body: dict


@dataclass
class Host:
    """`script` has the replies in order. `vendor` says whose rules apply."""

    vendor: str = ""
    script: list = field(default_factory=list)
    seen: list = field(default_factory=list)
    refusals: list = field(default_factory=list)
    url: str = ""

    def app(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._answer)
        return app

    async def _answer(self, http):
        if http.path == "/token":
            expiry = {
                "expires_in": 3600,
                "expires_on": "4102444800",
                "resource": "any",
                "token_type": "Bearer",
            }
            return web.json_response({"access_token": TOKEN} | expiry)
        body = await http.json()
        self.seen.append(
            Seen(str(http.rel_url), {name.lower(): it for name, it in http.headers.items()}, body)
        )
        try:
            api = next((api for api in _APIS if re.search(api.path, http.path)), None)
            require(api, f"no such path: {http.path}")
            await self._authenticate(http)
            api.check(self.vendor, body)
        except Refusal as refusal:
            self.refusals.append(str(refusal))
            return web.json_response(
                {"error": {"message": str(refusal)}, "message": str(refusal)}, status=400
            )
        reply = replies.reply_to(replies.Request("", body, {}), self.script.pop(0))
        if isinstance(reply, HttpReply):
            if isinstance(reply.body, str):
                return web.Response(text=reply.body, status=reply.status, content_type="text/event-stream")
            return web.json_response(reply.body, status=reply.status, headers=reply.headers)
        written = api.write(self.vendor, replace(reply, tokens=(100, 10)), body, len(self.seen))
        return _as_chat_stream(written) if body.get("stream") else web.json_response(written)

    async def _authenticate(self, http):
        bearer, vendor = http.headers.get("Authorization"), self.vendor
        if vendor == "azure":
            require((http.headers.get("api-key"), bearer) in [(KEY, None), (None, f"Bearer {TOKEN}")], "401")
            is_v1 = http.path.startswith("/openai/v1/")
            is_dated = (
                re.match("/openai/(deployments/[^/]+/(chat|embeddings)|responses)", http.path)
                and "api-version" in http.query
            )
            require(is_v1 or is_dated, "resource not found")
        elif vendor == "bedrock" and bearer != f"Bearer {KEY}":
            signed = re.search("SignedHeaders=([^,]+), Signature=(.+)", bearer or "")
            require(signed, "missing authentication token")
            headers = {name: http.headers[name] for name in signed[1].split(";")}
            request = AWSRequest("POST", f"{self.url}{http.raw_path}", headers, await http.read())
            request.context["timestamp"] = http.headers["X-Amz-Date"]
            signer = SigV4Auth(AWS, "bedrock", "eu-west-1")
            text = signer.string_to_sign(request, signer.canonical_request(request))
            require(signer.signature(text, request) == signed[2], "the signature does not match")
        elif vendor == "google-cloud" and "/projects/" in http.path:
            require(bearer == f"Bearer {TOKEN}", "401")
        elif vendor:
            keys = [bearer, *(f"Bearer {http.headers.get(name)}" for name in ("x-api-key", "x-goog-api-key"))]
            require(f"Bearer {KEY}" in keys, "401")


def _check_calls(calls, ids):
    """Each call is its id, its name and its arguments."""
    require(len({id for id, *_ in calls}) == len(calls), "ids of tool calls must be unique")
    for id, name, arguments in calls:
        require(re.fullmatch(ids, id), f"invalid id of a tool call: {id}")
        require(re.fullmatch(NAME, name), f"invalid name of a tool: {name}")
        require(isinstance(arguments, dict), "arguments must be an object")


def _alternate(roles):
    require(roles[0] == "user" == roles[-1], "a conversation must begin and end with the user")
    require(all(first != second for first, second in pairwise(roles)), "roles must alternate")


class Chat:
    path = "/chat/completions$"

    @staticmethod
    def check(vendor, body):
        messages, roles = body["messages"], [it["role"] for it in body["messages"]]
        if vendor in _FURTHER_FIELDS:
            unknown = body.keys() - _CHAT_FIELDS - _FURTHER_FIELDS[vendor]
            require(not unknown, f"unsupported parameters: {unknown}")
        require(not (fault := wire.ordering_fault(messages)), fault)
        require(roles[1] == "user" and roles[-1] != "assistant", "the user must speak first and last")
        require(all(one != other or one == "tool" for one, other in pairwise(roles)), "roles must alternate")
        calls = [call for it in messages for call in it.get("tool_calls", ())]
        ids = {"mistral": "[A-Za-z0-9]{9}", "openai": ".{1,40}", "azure": ".{1,40}"}.get(vendor, ".+")
        _check_calls(
            [(it["id"], it["function"]["name"], json.loads(it["function"]["arguments"])) for it in calls], ids
        )
        for message in (it for it in messages if it["role"] == "assistant"):
            require(message.get("content") or message.get("tool_calls"), "an assistant's message is empty")
            if vendor in ("groq", "mistral", "openai", "azure"):
                require("reasoning_content" not in message, "`reasoning_content` is unsupported")
        if "gpt-oss" in body["model"]:
            require(body.get("reasoning_effort", "low") in ("low", "medium", "high"), "no such effort")
        if vendor == "mistral":
            require(("tool", "user") not in pairwise(roles), "unexpected role `user` after role `tool`")
        if vendor in ("alibaba", "deepseek", "moonshotai", "zai"):
            require("response_format" not in body, "this type of `response_format` is unavailable")
        if vendor == "alibaba":
            require(body.get("stream"), "this model only supports stream mode")
            cap = body.get("max_completion_tokens")
            require(
                not cap or cap > body.get("thinking_budget", 0), "the cap must be above `thinking_budget`"
            )
        if vendor == "openai" and body["model"].startswith("gpt-6") and "tools" in body:
            require(body.get("reasoning_effort") == "none", "tools with reasoning need the Responses API")

    @staticmethod
    def write(vendor, reply, body, number):
        written = wire.openai_body(reply, body["model"], number) | {"provider": "Upstream"}
        message = written["choices"][0]["message"]
        thought = message.pop("reasoning_content", None)
        if vendor == "xai":
            usage = written["usage"]
            usage["completion_tokens"] -= usage["completion_tokens_details"]["reasoning_tokens"]
        if thought and vendor == "openrouter":
            message["reasoning_details"] = [
                {"type": "reasoning.text", "text": thought, "signature": "signed"}
            ]
        elif thought and vendor == "mistral":
            message["content"] = [{"type": "thinking", "thinking": [{"type": "text", "text": thought}]}]
        elif thought and vendor not in ("openai", "azure"):
            message["reasoning" if vendor in ("groq", "cerebras") else "reasoning_content"] = thought
        return written


def _as_chat_stream(written):
    [choice], usage = written.pop("choices"), written.pop("usage")
    message = choice["message"]
    message["tool_calls"] = [it | {"index": n} for n, it in enumerate(message.get("tool_calls", ()))] or None
    chunks = [
        {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
        {"choices": [], "usage": usage},
    ]
    events = [json.dumps(written | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    text = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
    return web.Response(text=text, content_type="text/event-stream")


class Responses:
    path = "/responses$"

    @staticmethod
    def check(vendor, body):
        require(not (unknown := body.keys() - _RESPONSES_FIELDS), f"unsupported parameters: {unknown}")
        require(body["max_output_tokens"] >= 16, "`max_output_tokens` is below the minimum")
        require(not (body["model"].startswith("gpt-4") and "reasoning" in body), "`reasoning` is unsupported")
        items = body["input"]
        calls = [it for it in items if it.get("type") == "function_call"]
        _check_calls([(it["call_id"], it["name"], json.loads(it["arguments"])) for it in calls], ".{1,64}")
        outputs = [it["call_id"] for it in items if it.get("type") == "function_call_output"]
        require(outputs == [it["call_id"] for it in calls], "no tool output found for a call")
        thoughts = {it.get("id") for it in items if it.get("type") == "reasoning"}
        for item, following in pairwise([*items, {}]):
            if item.get("type") == "reasoning":
                require(item["encrypted_content"], "items are not persisted when `store` is false")
                require(following.get("id"), "reasoning was provided without its required following item")
            if reasoned := re.fullmatch(r"(?:fc|msg)_(\d+)_after_reasoning.*", item.get("id", "")):
                require(
                    f"rs_{reasoned[1]}" in thoughts, "an item was provided without its required reasoning"
                )

    @staticmethod
    def write(vendor, reply, body, number):
        output, id = [], f"{number}{'_after_reasoning' if reply.reasoning else ''}"
        if reply.reasoning:
            is_asked_for = "reasoning.encrypted_content" in body.get("include", ())
            sealed = reply.reasoning if is_asked_for else None
            output.append(
                {"type": "reasoning", "id": f"rs_{number}", "summary": [], "encrypted_content": sealed}
            )
        if reply.text:
            content = [{"type": "output_text", "text": reply.text, "annotations": []}]
            output.append(
                {
                    "type": "message",
                    "id": f"msg_{id}",
                    "role": "assistant",
                    "status": "completed",
                    "content": content,
                }
            )
        output += [
            {
                "type": "function_call",
                "id": f"fc_{id}_{n}",
                "call_id": f"call_{n}",
                "name": it.tool,
                "arguments": it.arguments,
            }
            for n, it in enumerate(reply.calls)
        ]
        usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
        usage |= {
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        ending = cut if reply.finish == "cut_off" else {"status": "completed"}
        about = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": body["model"]}
        return about | ending | {"output": output, "usage": usage}


class Messages:
    path = "^/v1/messages$"

    @staticmethod
    def check(vendor, body):
        require(not (fault := wire.ordering_fault(body["messages"])), fault)
        _alternate([it["role"] for it in body["messages"]])
        blocks = [block for it in body["messages"] for block in it["content"]]
        _check_calls(
            [(it["id"], it["name"], it["input"]) for it in blocks if it["type"] == "tool_use"], r"[\w-]+"
        )
        require(all(it["text"].strip() for it in blocks if it["type"] == "text"), "a text block is blank")
        thoughts = [it["signature"] for it in blocks if it["type"] == "thinking"]
        require(all(it.startswith("signature_") for it in thoughts), "invalid signature in a thinking block")
        budget = body.get("thinking", {}).get("budget_tokens", 0)
        require(budget < body["max_tokens"], "`max_tokens` must be greater than `thinking.budget_tokens`")

    @staticmethod
    def write(vendor, reply, body, number):
        return wire.anthropic_body(reply, body["model"], number)


class Gemini:
    path = r"^/v1\w*/(projects/[^/]+/locations/[^/]+/)?(publishers/google/)?models/[^/]+:generateContent$"

    @staticmethod
    def check(vendor, body):
        contents = body["contents"]
        require(all(it["parts"] for it in contents), "parts must not be empty")
        require(
            contents[0]["role"] == "user" == contents[-1]["role"], "a conversation must end with the user"
        )
        for content, following in pairwise(contents):
            calls = [it for it in content["parts"] if "functionCall" in it]
            results = [
                it["functionResponse"]["name"] for it in following["parts"] if "functionResponse" in it
            ]
            require(results == [it["functionCall"]["name"] for it in calls], "each call needs its response")
            require(not calls or calls[0].get("thoughtSignature"), "a function call is missing its signature")

    @staticmethod
    def write(vendor, reply, body, number):
        parts = [{"text": reply.text}] if reply.text else []
        parts += [{"functionCall": {"name": it.tool, "args": json.loads(it.arguments)}} for it in reply.calls]
        if reply.reasoning and parts:
            parts[-len(reply.calls)]["thoughtSignature"] = "c2lnbmVk"
        finish = "MAX_TOKENS" if reply.finish == "cut_off" else "STOP"
        usage = {
            "promptTokenCount": 100,
            "candidatesTokenCount": 4,
            "thoughtsTokenCount": 6,
            "totalTokenCount": 110,
        }
        candidate = {"content": {"role": "model", "parts": parts}, "finishReason": finish}
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "gemini"}


class Converse:
    path = "^/model/.+/converse$"

    @staticmethod
    def check(vendor, body):
        messages = body["messages"]
        _alternate([it["role"] for it in messages])
        blocks = [block for it in messages for block in it["content"]]
        calls = [it["toolUse"] for it in blocks if "toolUse" in it]
        _check_calls([(it["toolUseId"], it["name"], it["input"]) for it in calls], r"[\w-]{1,64}")
        require(not calls or "toolConfig" in body, "`toolConfig` must be defined with `toolUse` blocks")
        for message, following in pairwise(messages):
            asked = [it["toolUse"]["toolUseId"] for it in message["content"] if "toolUse" in it]
            given = [it["toolResult"]["toolUseId"] for it in following["content"] if "toolResult" in it]
            require(asked == given, "expected `toolResult` blocks")
        require(all(it["text"].strip() for it in blocks if "text" in it), "the text of a block is blank")
        thinking = body.get("additionalModelRequestFields", {}).get("thinking", {})
        require(
            thinking.get("budget_tokens", 0) < body["inferenceConfig"]["maxTokens"], "the budget is too large"
        )

    @staticmethod
    def write(vendor, reply, body, number):
        thought = {"reasoningText": {"text": reply.reasoning, "signature": "signed"}}
        content = [{"reasoningContent": thought}] if reply.reasoning else []
        content += [{"text": reply.text}] if reply.text else []
        content += [
            {
                "toolUse": {
                    "toolUseId": f"tooluse_{number}_{n}",
                    "name": it.tool,
                    "input": json.loads(it.arguments),
                }
            }
            for n, it in enumerate(reply.calls)
        ]
        finish = "max_tokens" if reply.finish == "cut_off" else "tool_use" if reply.calls else "end_turn"
        usage = {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110}
        output = {"message": {"role": "assistant", "content": content}}
        return {"output": output, "stopReason": finish, "usage": usage, "metrics": {"latencyMs": 1}}


class Embeddings:
    path = "^(/v1beta/openai|/compatible-mode/v1|/v1|/openai/v1|/openai/deployments/[^/]+)/embeddings$"

    @staticmethod
    def check(vendor, body):
        require(vendor != "alibaba" or len(body["input"]) <= 10, "the batch must not be larger than 10")

    @staticmethod
    def write(vendor, reply, body, number):
        data = [
            {"object": "embedding", "embedding": [len(it), 1], "index": n}
            for n, it in enumerate(body["input"])
        ]
        if vendor == "google":
            del data[0]["index"]
        return {"object": "list", "model": body["model"], "data": data[::-1]}


_APIS = (Chat, Responses, Messages, Gemini, Converse, Embeddings)
