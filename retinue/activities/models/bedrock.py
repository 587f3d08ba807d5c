"""Connects to Bedrock's Converse API. Its SDK is synchronous, and has an HTTP stack of its own."""

import asyncio
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError
from pydantic_ai.models.bedrock import BedrockConverseModel
from pydantic_ai.providers.bedrock import BedrockProvider

from retinue.activities.models.connections import Parts
from retinue.endpoints import Endpoint
from retinue.http_limits import BodyTooLarge
from retinue.schemas.errors import RetinueError
from retinue.schemas.team_file.definition import Model

CALLS_AT_ONCE = 1000

_REGION = re.compile(r"bedrock-runtime(?:-fips)?\.([a-z0-9-]+)\.")


def connect_to_bedrock(endpoint: Endpoint, model: Model, limit_bytes: int) -> Parts:
    """With no key, requests are signed with the machine's IAM credentials."""
    config = Config(
        retries={"total_max_attempts": 1},
        connect_timeout=5,
        # The activity's own timeout comes first. This one only ends the thread that it leaves behind.
        read_timeout=3600,
        max_pool_connections=CALLS_AT_ONCE,
        **{"signature_version": UNSIGNED} if endpoint.api_key else {},
    )
    named = _REGION.search(endpoint.base_url)
    try:
        client = boto3.Session().client(
            "bedrock-runtime",
            endpoint_url=endpoint.base_url,
            region_name=named[1] if named else os.environ.get("AWS_REGION"),
            config=config,
        )
    except BotoCoreError as error:
        raise RetinueError(f"the provider `{endpoint.provider_name}` cannot be used: {error}") from None
    bearer = {"authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}

    def complete(params: dict[str, Any], **_: Any) -> None:
        params["headers"].update(bearer | dict(endpoint.headers))
        params["url"] += f"?{urlencode(endpoint.query)}" if endpoint.query else ""

    async def close() -> None:
        await asyncio.to_thread(client.close)

    client.meta.events.register("before-call.bedrock-runtime", complete)
    _limit_bodies(client._endpoint.http_session, limit_bytes)
    return BedrockConverseModel, BedrockProvider(bedrock_client=client), None, close


def _limit_bodies(session: Any, limit_bytes: int) -> None:
    """Cut a reply off as it arrives. botocore has no hook between a reply's headers and its body."""
    send = session.send

    def send_limited(request: Any) -> Any:
        request.stream_output = True
        response = send(request)
        read = response.raw.stream

        def chunks(*arguments: Any, **options: Any) -> Iterator[bytes]:
            size_bytes = 0
            for chunk in read(*arguments, **options):
                if (size_bytes := size_bytes + len(chunk)) > limit_bytes:
                    response.raw.close()
                    raise BodyTooLarge(limit_bytes)
                yield chunk

        response.raw.stream = chunks
        return response

    session.send = send_limited
