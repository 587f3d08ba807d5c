import asyncio
import json
import re
import threading
from dataclasses import replace
from functools import cache

import pytest
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from hosts import AWS, KEY, Host

from retinue.endpoints import Endpoint
from retinue.teams.providers import WELL_KNOWN


@cache
def private_key():
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return rsa.generate_private_key(65537, 2048).private_bytes(*form).decode()


def made_up_credentials(url, folder):
    """With these, no cloud's SDK looks for this machine's own, or asks any server but the stand-in."""
    account = {"type": "service_account", "client_email": "team@example.com", "project_id": "shop"}
    account |= {"private_key": private_key(), "token_uri": f"{url}/token"}
    (folder / "account.json").write_text(json.dumps(account))
    return {it.api_key_env: KEY for it in WELL_KNOWN.values() if it.api_key_env} | {
        "KEY": KEY,
        "GOOGLE_APPLICATION_CREDENTIALS": str(folder / "account.json"),
        "GOOGLE_CLOUD_PROJECT": "shop",
        "GOOGLE_CLOUD_LOCATION": "europe-west4",
        "AWS_ACCESS_KEY_ID": AWS.access_key,
        "AWS_SECRET_ACCESS_KEY": AWS.secret_key,
        "AWS_REGION": "eu-west-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(folder / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "none"),
        "AZURE_OPENAI_ENDPOINT": "https://shop.openai.azure.com/",
        "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
        "IDENTITY_ENDPOINT": f"{url}/token",
        "IDENTITY_HEADER": "made-up",
    }


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Each https:// URL of a provider leads to this stand-in, and the request is built as for the real host."""
    host, loop = Host(), asyncio.SelectorEventLoop()
    runner = web.AppRunner(host.app(), access_log=None, shutdown_timeout=0.1)
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    asyncio.run_coroutine_threadsafe(runner.setup(), loop).result()
    asyncio.run_coroutine_threadsafe(web.TCPSite(runner, "127.0.0.1", 0).start(), loop).result()
    host.url = f"http://127.0.0.1:{runner.addresses[0][1]}"

    def redirected(*arguments, of=Endpoint.of):
        if not (endpoint := of(*arguments)).base_url.startswith("https://"):
            return endpoint
        host.vendor = endpoint.vendor
        return replace(endpoint, base_url=re.sub("^https://[^/]+", host.url, endpoint.base_url))

    monkeypatch.setattr(Endpoint, "of", redirected)
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_BEARER_TOKEN_BEDROCK", "GOOGLE_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    for name, text in made_up_credentials(host.url, tmp_path).items():
        monkeypatch.setenv(name, text)
    yield host
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
    assert (host.refusals, host.script) == ([], [])
