"""A provider's server with the environment filled in, and the HTTP clients that reach it."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from retinue.schemas.errors import RetinueError
from retinue.schemas.team_file.definition import Model
from retinue.schemas.team_file.llm import Api, Provider
from retinue.teams.providers import vendor_of
from retinue.teams.variables import filled, variables

if TYPE_CHECKING:
    import httpx2
    import openai

# The others ignore `response_format`, refuse it, or take it only for some models or schemas.
_OBEY_SCHEMAS = (
    "",
    "openai",
    "azure",
    "google",
    "google-cloud",
    "cerebras",
    "fireworks",
    "mistral",
    "ollama",
    "openrouter",
    "together",
    "vllm",
    "xai",
)
# Providers' consoles show the URL of one operation, and people paste that.
_OPERATION = re.compile(r"/(chat/completions|responses|embeddings)$")
_DEPLOYMENT = re.compile(r"/deployments/([^/]+)$")
# Long enough for a worker that starts a thousand calls at once.
_CONNECT_SECONDS = 30
_ENTRA_SCOPE = "https://cognitiveservices.azure.com/.default"


class SignInError(Exception):
    """The cloud's own credentials are missing or refused, so no request was sent."""


@dataclass(frozen=True)
class Endpoint:
    provider_name: str
    api: Api
    vendor: str
    """The well-known provider whose ways the server has, or ""."""
    base_url: str = field(repr=False)
    """Without its query."""
    model: str
    query: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    api_key: str | None = field(default=None, repr=False)
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """The values that must not appear in an error message."""
    obeys_schema: bool = True
    calls_tools: bool = True
    streams: bool = False

    @classmethod
    def of_model(cls, model: Model) -> "Endpoint":
        assert model.provider is not None
        return cls.of(
            f"the provider `{model.provider_name}`", model.provider, model.name, model.provider_name
        )

    @classmethod
    def of(cls, owner: str, provider: Provider, model: str, provider_name: str = "") -> "Endpoint":
        """Raises if this machine lacks a variable or an SDK. `owner` names the provider in that error."""
        values = variables(provider.variables(), owner)
        url = urlsplit(filled(provider.base_url, values))
        if url.scheme not in ("http", "https"):
            raise RetinueError(f"the `base_url` of {owner} does not start with http:// or https://")
        if unfit := [name for name in provider.header_variables() if not _fits_a_header(values[name])]:
            raise RetinueError(f"{owner} cannot send the variable {unfit[0]}, which is not one line of ASCII")
        vendor = vendor_of(provider.api, url.geturl())
        path, query = _OPERATION.sub("", url.path.rstrip("/")), url.query
        if vendor == "azure" and (deployment := _DEPLOYMENT.search(path)):
            if unquote(deployment[1]) != model:
                problem = f"the URL of {owner} is that of another deployment than `{model}`"
                raise RetinueError(
                    f"{problem}; end the URL at the host, and name the deployment as the model"
                )
            if provider.api.endswith("-responses"):
                # That API has no path under a deployment, and the URL's `api-version` is another API's.
                path, query = path[: deployment.start()], ""
        endpoint = cls(
            provider_name=provider_name,
            api=provider.api,
            vendor=vendor,
            base_url=f"{url.scheme}://{url.netloc}{path}",
            model=model,
            query=tuple(parse_qsl(query, keep_blank_values=True)),
            api_key=provider.api_key_env and values[provider.api_key_env],
            headers=tuple(
                (name.lower(), filled(text, values).strip()) for name, text in provider.headers.items()
            ),
            secrets=tuple(
                text for name, text in values.items() if not name.endswith(("_REGION", "_LOCATION"))
            ),
            obeys_schema=provider.response_format and vendor in _OBEY_SCHEMAS,
            # Some of DashScope's models only stream, and all of them can.
            streams=vendor == "alibaba" if provider.stream is None else provider.stream,
        )
        if (extra := endpoint._missing_extra) is not None:
            raise RetinueError(f"{owner} needs an SDK; install it with: pip install 'retinue[{extra}]'")
        return endpoint

    def http_client(self, limit_bytes: int) -> "httpx2.AsyncClient":
        """A client that adds the query and the headers to whatever an SDK sends, and limits the reply."""
        import httpx2

        from retinue.http_limits import limited

        async def complete(request: httpx2.Request) -> None:
            if self.query:
                request.url = request.url.copy_merge_params(self.query)
            # Azure takes a key in a header of its own, and only an Entra token, which is a JWT, as a bearer.
            if self.vendor == "azure" and not (self._uses_entra or (self.api_key or "").startswith("eyJ")):
                request.headers.pop("authorization", None)
                request.headers.update({"api-key": self.api_key} if self.api_key else {})
            request.headers.update(self.headers)
            # An SDK applies a request's own long timeout to connecting too.
            request.extensions["timeout"] = request.extensions["timeout"] | {"connect": _CONNECT_SECONDS}

        client = httpx2.AsyncClient(
            timeout=600,
            limits=httpx2.Limits(max_connections=1000, max_keepalive_connections=100),
            event_hooks={"request": [complete]},
        )
        return limited(client, limit_bytes)

    def openai_client(self, limit_bytes: int, operation: str) -> "openai.AsyncOpenAI":
        """`operation` is `chat`, `responses` or `embeddings`. The client makes no retries."""
        import openai

        return openai.AsyncOpenAI(
            base_url=self.base_url + self._path_for(operation),
            # Given no key, the SDK would look for one in the environment and send it to this server.
            api_key=_entra_tokens() if self._uses_entra else self.api_key or "none",
            http_client=self.http_client(limit_bytes),
            max_retries=0,
        )

    def _path_for(self, operation: str) -> str:
        """What OpenAI's APIs add to a URL that names only a resource of Azure, or Gemini's own API."""
        path = urlsplit(self.base_url).path
        if self.vendor == "google":
            return "/openai" if path.endswith("/v1beta") else "/v1beta/openai"
        if self.vendor != "azure" or path not in ("", "/openai"):
            return ""
        prefix = "" if path else "/openai"
        if not re.match(r"\d{4}-", dict(self.query).get("api-version", "")):
            return f"{prefix}/v1"
        return prefix if operation == "responses" else f"{prefix}/deployments/{quote(self.model, safe='')}"

    @property
    def _uses_entra(self) -> bool:
        has_own = any(re.search("authorization|key", name) for name, _ in self.headers)
        return self.api.startswith("azure") and not (self.api_key or has_own)

    @property
    def _missing_extra(self) -> str | None:
        if self.api.startswith("google"):
            extra, module = "google", "google.genai"
        elif self.api == "bedrock":
            extra, module = "bedrock", "boto3"
        elif self._uses_entra:
            extra, module = "azure", "azure.identity"
        else:
            return None
        return None if find_spec(module.partition(".")[0]) and find_spec(module) else extra


def _fits_a_header(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _entra_tokens() -> Callable[[], Awaitable[str]]:
    from azure.core.exceptions import AzureError
    from azure.identity import DefaultAzureCredential, get_bearer_token_provider

    current_token = get_bearer_token_provider(DefaultAzureCredential(), _ENTRA_SCOPE)

    async def token() -> str:
        try:
            return await asyncio.to_thread(current_token)
        except AzureError as error:
            raise SignInError(f"Entra ID gave no token: {error}") from None

    return token
