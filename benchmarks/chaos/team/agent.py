"""An agent of Pydantic AI, as a code step."""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from retinue import Context


async def foreign(context: Context, task: str) -> str:
    model = OpenAIChatModel(context.model, provider=OpenAIProvider(openai_client=context.openai()))
    return (await Agent(model, tools=context.tools).run(task)).output
