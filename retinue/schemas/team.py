"""A team, as its file declares it."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from retinue.schemas.base import (
    Count,
    Expression,
    Location,
    Mistake,
    Name,
    Seconds,
    Section,
    Template,
    braced,
)
from retinue.schemas.fields import Schema
from retinue.schemas.steps import Step, Steps, walk

Api = Literal["openai", "anthropic", "deepseek", "minimax", "vllm", "ollama"]

VARIABLE = re.compile(r"\$\{(\w+)}")
"""A `${VARIABLE}`, which the worker reads from its environment at the moment of use."""

Rate = Annotated[float, Field(ge=0)]


def _variable_name(name: str) -> str:
    # The value is left out of the message, because it is probably a key.
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise Mistake("`api_key_env` is not a variable's name", "write the bare name, such as GATEWAY_KEY")
    return name


def _base_url(url: str) -> str:
    if not url.startswith(("http://", "https://", "${")):
        raise Mistake("`base_url` is not a URL", "start it with http://, https:// or a ${VARIABLE}")
    return url


class Provider(Section):
    """A server that answers model requests."""

    api: Api = "openai"
    base_url: Annotated[str, AfterValidator(_base_url)]
    api_key_env: Annotated[str, AfterValidator(_variable_name)] | None = None
    response_format: bool = True

    def variables(self) -> list[str]:
        """The environment variables that a worker needs in order to call it."""
        return [*VARIABLE.findall(self.base_url), *filter(None, [self.api_key_env])]


class Price(Section):
    """USD per million tokens. Reading and writing the cache cost what input does, unless given."""

    input: Rate
    output: Rate
    cache_read: Rate | None = None
    cache_write: Rate | None = None


def _spelt_out(llm: Any) -> Any:
    if not isinstance(llm, str):
        return llm
    provider, _, model = llm.partition(":")
    if not (provider and model):
        raise Mistake(f"`{llm}` does not name a model", "write provider:name, such as openai:gpt-5-mini")
    return {"provider": provider, "model": model}


class Llm(Section):
    """Model settings. What an agent leaves out, it takes from the team."""

    provider: str | None = None
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    extra_body: dict[str, Any] | None = None
    price: Price | None = None
    fallback: "list[LlmOrName] | None" = None


LlmOrName = Annotated[Llm, BeforeValidator(_spelt_out)]


class Budget(Section):
    tokens: int | None = Field(None, ge=1)
    usd: float | None = Field(None, gt=0)


def _bound(value: Any) -> Any:
    return value if isinstance(value, str) and "{{" in value else braced(value)


class Grant(Section):
    """Lets an agent call a tool. The engine computes the arguments in `bind`; the model cannot set them."""

    tool: str
    bind: dict[str, Annotated[Template, BeforeValidator(_bound)]] = Field(default_factory=dict)


def _granted(grant: Any) -> Any:
    return {"tool": grant} if isinstance(grant, str) else grant


class Agent(Section):
    name: Name
    role: str = ""
    description: str = ""
    instructions: str = ""
    llm: LlmOrName = Field(default_factory=Llm)
    tools: list[Annotated[Grant, BeforeValidator(_granted)]] = Field(default_factory=list)
    output_schema: Schema = None
    checks: list[Expression] = Field(default_factory=list)
    forbid: list[str] = Field(default_factory=list)
    budget: Budget = Field(default_factory=Budget)
    retries: Count = 2
    timeout: Seconds = 120
    max_turns: int = Field(10, ge=1)


class Team(Section):
    name: Name = Field(alias="team")
    description: str = ""
    providers: dict[Name, Provider] = Field(default_factory=dict)
    llm: LlmOrName = Field(default_factory=Llm)
    tool_files: list[str] = Field(default_factory=list)
    input_schema: Schema = None
    budget: Budget = Field(default_factory=Budget)
    on_failure: Literal["hold", "fail"] = "hold"
    agents: list[Agent]
    flow: Steps
    output: Template = None
    finally_: Steps | None = Field(None, alias="finally")

    def steps(self) -> Iterator[tuple[Location, Step]]:
        yield from walk(self.flow, ("flow",))
        yield from walk(self.finally_ or (), ("finally",))
