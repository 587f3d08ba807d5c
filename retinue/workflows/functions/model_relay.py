"""Makes a request that a function has written: with the step's model and cap, inside the budget, recorded."""

from functools import partial

from retinue.schemas.envelope import Error
from retinue.schemas.ledger.facts import ModelCalled
from retinue.schemas.payloads.calls import ModelReply
from retinue.schemas.payloads.functions import AskModel, Outcome, RelayedCall
from retinue.schemas.team_file.definition import Model
from retinue.workflows.calls import breakers
from retinue.workflows.calls.model_calls import AttemptsSpent, Prompt, call_model
from retinue.workflows.calls.prompt_log import PromptTexts
from retinue.workflows.policy.budget import TOKENS_FOR_TOOL_USE
from retinue.workflows.state.frames import FunctionProgress, Turn
from retinue.workflows.state.scope import Scope


async def ask_model(
    scope: Scope, progress: FunctionProgress, key: str, asked: AskModel, turn: Turn
) -> Outcome:
    models = scope.definition.models[scope.agent]
    if not models:
        error = Error(code="model_error", message="this step has no model; give it or its team an `llm`")
        return Outcome(key=key, error=error, http_status=400)
    while True:
        model = _capped(scope, models[turn.model_index], asked.max_tokens)
        request = RelayedCall(
            agent=scope.agent,
            model=model,
            timeout=scope.definition.agents[scope.agent].timeout,
            tenant=scope.state.chain.tenant,
            caller=breakers.caller_of(scope),
            is_fallback=turn.model_index > 0,
            operation=asked.operation,
            body=asked.body,
        )
        record = partial(_record, scope, progress, key, asked)
        try:
            reply = await call_model(
                scope, turn, Prompt(request, asked.most_input_tokens + TOKENS_FOR_TOOL_USE, record)
            )
        except (AttemptsSpent, breakers.Paused) as failure:
            if (index := _next_fallback(scope, turn, asked)) is None:
                status = (
                    failure.fault.http_status
                    if isinstance(failure, AttemptsSpent) and failure.fault
                    else None
                )
                return Outcome(key=key, error=Error.of(failure), http_status=status)
            turn.model_index, turn.attempts = index, turn.attempts.renewed()
            scope.attribute("beyond_model", "fallback", failure.message)
            scope.warn(f"{failure.message}; `{models[turn.model_index]}` takes over")
        else:
            assert reply is not None and reply.response is not None
            _warn_of_changes(scope, asked, model, reply)
            # The count bounds the function's next request, and a fallback may have another tokenizer.
            counted = (
                reply.usage.input_tokens + reply.usage.output_tokens
                if reply.usage and not turn.model_index
                else None
            )
            return Outcome(key=key, result=reply.response, tokens=counted)


def _next_fallback(scope: Scope, turn: Turn, asked: AskModel) -> int | None:
    """The index of the next model that has the request's API. Warns of each model that it skips."""
    models = scope.definition.models[scope.agent]
    for index in range(turn.model_index + 1, len(models)):
        if models[index].takes(asked.operation):
            return index
        _warn_once(
            scope,
            f"the fallback `{models[index]}` lacks the API that `{scope.agent}` calls, so it was not tried",
        )
    return None


def _capped(scope: Scope, model: Model, own_cap: int | None) -> Model:
    """Where the team sets no cap, the function's own may be above the default, but no large part of the budget."""
    budget = scope.state.smallest_budget(scope.agent)
    cap = model.reply_cap(budget, model.window)
    if own_cap is not None:
        cap = int(min(own_cap, model.max_tokens or max(cap, model.tokens_within(budget, "output") / 4)))
    return model.model_copy(update={"max_tokens": cap})


def _warn_of_changes(scope: Scope, asked: AskModel, model: Model, reply: ModelReply) -> None:
    if asked.named_model != (own := scope.definition.models[scope.agent][0]).name:
        _warn_once(scope, f"`{scope.agent}` asked for `{asked.named_model}`, and the step's model is `{own}`")
    if reply.finish == "cut_off" and model.max_tokens != asked.max_tokens:
        _warn_once(scope, f"a reply to `{scope.agent}` was cut off at the step's cap; raise `llm.max_tokens`")


def _warn_once(scope: Scope, warning: str) -> None:
    if warning not in scope.state.warnings:
        scope.warn(warning)


def _record(
    scope: Scope, progress: FunctionProgress, key: str, asked: AskModel, reply: ModelReply, facts: ModelCalled
) -> None:
    texts, secrets = PromptTexts(scope, reply), scope.state.chain.secrets
    messages = [[role, texts.named(text)] for role, text in asked.prompt.messages]
    prompt = asked.prompt.model_dump() | {"key": key, "messages": messages}
    progress.has_sent_secrets |= bool(secrets) and any(
        secrets.is_in(text) for _, text in asked.prompt.messages
    )
    if progress.has_sent_secrets:
        facts = facts | {"secrets_sent": True}
    scope.record("model_call", facts, texts.payload({"written": prompt}))
