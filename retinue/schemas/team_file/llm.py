"""The settings of models: providers, sampling and prices."""

import operator
import re
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from retinue.schemas.base import (
    VARIABLE,
    Mistake,
    Seconds,
    Section,
    Shorthand,
    VariableName,
    omitted,
)

Api = Literal[
    "openai",
    "openai-responses",
    "alibaba",
    "anthropic",
    "azure",
    "azure-responses",
    "bedrock",
    "cerebras",
    "deepseek",
    "fireworks",
    "google",
    "google-cloud",
    "groq",
    "minimax",
    "mistral",
    "moonshotai",
    "ollama",
    "openrouter",
    "together",
    "vllm",
    "xai",
    "zai",
]

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

EXAMPLE_MODEL = "openai:gpt-6.1-terra"

Rate = Annotated[float, Field(ge=0)]


_SECRET_HEADER = re.compile("(auth|authorization|key|token|secret|password|cookie)$", re.IGNORECASE)


def _base_url(url: str) -> str:
    if url and not url.startswith(("http://", "https://", "${")):
        raise Mistake("`base_url` is not a URL", "start it with http://, https:// or a ${VARIABLE}")
    return url


def _headers(headers: dict[str, str]) -> dict[str, str]:
    for name, text in headers.items():
        if not (re.fullmatch(r"[\w-]+", name, re.ASCII) and text.isascii() and text.isprintable()):
            raise Mistake(f"the header `{name}` cannot be sent", "write its name and value in plain ASCII")
        if _SECRET_HEADER.search(name) and not VARIABLE.search(text):
            problem = f"the header `{name}` looks like a secret, and every task's history would keep it"
            raise Mistake(problem, "write its value as a ${VARIABLE}")
    return headers


class Provider(Section):
    """A server that answers model requests."""

    api: Api = "openai"
    """The API dialect that the server speaks."""
    base_url: Annotated[str, AfterValidator(_base_url)] = ""
    """The server's URL. An entry that only adds settings to a well-known provider may leave it out."""
    api_key_env: VariableName | None = None
    """The name of the environment variable that holds the key."""
    headers: Annotated[dict[str, str], AfterValidator(_headers)] = omitted({})
    """HTTP headers to send with each request. A value may hold ${VARIABLES}."""
    stream: bool | None = omitted(None)
    """True for a server that only streams, or that drops a silent connection. False for one that must not stream."""
    response_format: bool = True
    """False for a server that refuses JSON schemas."""
    requests_per_minute: int | None = Field(None, ge=1)
    """The most requests to send in a minute, over all of the team's workers."""
    concurrency: int | None = Field(None, ge=1)
    """The most requests in flight at once, over all of the team's workers."""

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    def variables(self) -> list[str]:
        """The environment variables that a worker needs in order to call the provider."""
        return [*VARIABLE.findall(self.base_url), *self.header_variables()]

    def header_variables(self, *, only_secrets: bool = False) -> list[str]:
        texts = [
            text for name, text in self.headers.items() if not only_secrets or _SECRET_HEADER.search(name)
        ]
        return [*filter(None, [self.api_key_env]), *VARIABLE.findall(" ".join(texts))]


class Price(Section):
    """USD per million tokens. Cache reads and writes cost the same as input, unless given."""

    input: Rate
    """USD per million input tokens."""
    output: Rate
    """USD per million output tokens."""
    cache_read: Rate | None = None
    """USD per million tokens read from the prompt cache. By default, the price of input."""
    cache_write: Rate | None = None
    """USD per million tokens written to the prompt cache. By default, the price of input."""


def _expand_model_name(llm: Any) -> Any:
    if not isinstance(llm, str):
        return llm
    provider, _, model = llm.partition(":")
    if not (provider and model):
        raise Mistake(f"`{llm}` does not name a model", f"write provider:name, such as {EXAMPLE_MODEL}")
    return {"provider": provider, "model": model}


class Llm(Section):
    """Model settings. An agent takes those that it leaves out from the team."""

    provider: str | None = None
    """A well-known provider, or an entry of `providers`."""
    model: str | None = None
    """The provider's name for the model."""
    base_model: str | None = omitted(None)
    """The model behind a deployment or an alias. Its price, window and settings apply."""
    reasoning: Effort | None = omitted(None)
    """How hard the model reasons. By default, the provider decides."""
    max_tokens: int | None = Field(None, ge=1)
    """The cap on one reply, reasoning included. By default 8,192, or less under a small budget or window."""
    context_tokens: int | None = Field(None, ge=512, exclude_if=partial(operator.is_, None))
    """The window that a prompt and its reply have to fit. By default, the model's own."""
    prompt_cache: bool | None = omitted(None)
    """False for a server that refuses to be asked for prompt caching."""
    temperature: float | None = Field(None, ge=0, le=2)
    """The sampling temperature. Higher values give more varied replies."""
    top_p: float | None = Field(None, ge=0, le=1)
    """The share of probability that the model samples from."""
    seed: int | None = None
    """The seed for sampling, for a provider that takes one."""
    extra_body: dict[str, Any] | None = None
    """Further fields to add to the body of each request."""
    price: Price | None = None
    """The model's price in USD per million tokens, which replaces its list price."""
    rate_limit_wait: Seconds | None = omitted(None)
    """How long a rate limit or an overload is waited out. By default 10 minutes, unless a fallback follows."""
    fallback: "list[LlmOrName] | None" = None
    """Models to try in order, once this one has failed."""


LlmOrName = Annotated[Llm, Shorthand(_expand_model_name)]
