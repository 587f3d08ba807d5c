import asyncio
import json
import os
import re
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import typer
from aiohttp import web
from pydantic_ai.exceptions import DeprecatedModelWarning

from benchmarks.recordings.raw import Said, said_in
from retinue.activities.models.faults import fault_of
from retinue.activities.models.prompts import FullPrompt
from retinue.activities.models.providers import Providers
from retinue.endpoints import Endpoint
from retinue.schemas.payloads.calls import ModelCall, ModelReply
from retinue.schemas.payloads.transcript import Head, Message
from retinue.schemas.team_file.definition import Model
from retinue.schemas.team_file.llm import Provider

_APIS = {"chat": "openai", "responses": "openai-responses", "anthropic": "anthropic", "converse": "bedrock"}
_PROMPT = FullPrompt(Head(instructions="Help."), [Message(role="user", text="Hello.")], {})
_KEY = "RECORDINGS_KEY"


def main(
    data: Annotated[Path, typer.Argument(help="JSON Lines of `api`, `host`, `stream`, `status` and `body`.")],
) -> None:
    """Exits 1 if a reply was misread."""
    recordings = [json.loads(line) for line in data.read_text(encoding="utf-8").splitlines() if line.strip()]
    os.environ.update({_KEY: "made-up", "AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"})
    warnings.simplefilter("ignore", DeprecatedModelWarning)
    verdicts = asyncio.run(replay(recordings))
    for (api, is_right), count in sorted(verdicts.items()):
        print(f"{api}: {count} {'read rightly' if is_right else 'MISREAD'}")
    right = sum(count for (_, is_right), count in verdicts.items() if is_right)
    print(f"{right} of {len(recordings)} were read rightly.")
    raise typer.Exit(right < len(recordings))


async def replay(recordings: list[Any]) -> Counter[tuple[str, bool]]:
    async def answer(request: web.Request) -> web.Response:
        recording = recordings[int(request.headers["X-Retinue-Request"])]
        text = body if isinstance(body := recording["body"], str) else json.dumps(body)
        kind = "text/event-stream" if recording["stream"] else "application/json"
        return web.Response(text=text, status=recording["status"], content_type=kind)

    app = web.Application()
    app.router.add_post("/{path:.*}", answer)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url, verdicts = f"http://127.0.0.1:{runner.addresses[0][1]}", Counter[tuple[str, bool]]()
    for number, recording in enumerate(recordings):
        expected = said_in(recording["api"], recording["status"], recording["body"], recording["stream"])
        got = _said_in_reply(await _ask(url, number, recording))
        is_right = expected.error in got.error if expected.error else got == expected
        verdicts[recording["api"], is_right] += 1
        if not is_right:
            print(f"MISREAD  line {number + 1}, from {recording['host']}")
            for key, value in vars(expected).items():
                if value != (other := getattr(got, key)):
                    print(f"  {key}: {str(other)[:300]!r}, and the body has {str(value)[:300]!r}")
    await runner.cleanup()
    return verdicts


async def _ask(url: str, number: int, recording: dict[str, Any]) -> ModelReply:
    """As a worker asks the recording's own host, but on loopback."""
    host = {"azure": "shop.openai.azure.com"}.get(recording["host"], recording["host"])
    api: Any = _APIS.get(recording["api"]) or ("google-cloud" if "aiplatform" in host else "google")
    provider = Provider(api=api, base_url=f"https://{host}", api_key_env=_KEY, stream=recording["stream"])
    named = re.search(r'"model(?:Version)?\\?": ?\\?"([^"\\]+)', json.dumps(recording["body"]))
    model = Model(
        provider_name="recorded", provider=provider, name=named[1] if named else "some/model", max_tokens=1000
    )
    request = ModelCall(agent="a", model=model, tenant="t", caller="c", timeout=30, request_id=str(number))
    providers, endpoint = Providers(None), replace(Endpoint.of_model(model), base_url=url)  # type: ignore[arg-type]
    try:
        with patch.object(Endpoint, "of_model", lambda _: endpoint):
            return await providers.ask(await providers.prepare(model), request, _PROMPT)
    except Exception as error:
        return ModelReply(fault=fault_of(error, endpoint.vendor))
    finally:
        await providers.close()


def _said_in_reply(reply: ModelReply) -> Said:
    usage = reply.usage
    return Said(
        text=reply.text,
        calls=[(call.name, json.loads(call.arguments or "{}")) for call in reply.calls],
        finish=reply.finish,
        usage=usage
        and (usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.cache_write_tokens),
        cost_usd=usage and usage.cost_usd,
        error=reply.fault.message if reply.fault else "",
    )


if __name__ == "__main__":
    typer.run(main)
