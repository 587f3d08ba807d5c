"""A provider's rate limit or overload is waited out, apart from the retries and the breaker."""

import asyncio
from datetime import datetime

import pytest
from rig import until

from retinue.testing import HttpReply

FLOW = "agents: [{name: a, retries: 0}]\nflow: [{agent: a}]"
OVERLOADED = HttpReply(529, {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}})
RETRY_INFO = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "41s"}
GEMINI = {"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": "quota", "details": [RETRY_INFO]}}


def quota(message):
    return HttpReply(
        429, {"error": {"code": "insufficient_quota", "type": "insufficient_quota", "message": message}}
    )


async def seconds_between_calls(rig):
    first, *_, last = map(datetime.fromisoformat, await rig.column("model_calls", "at"))
    return (last - first).total_seconds()


@pytest.mark.parametrize(
    "where", ["in memory", pytest.param("on the services", marks=[pytest.mark.services, pytest.mark.slow])]
)
async def test_twenty_seconds_of_overload_fail_no_task_and_pause_no_agent(rig, model, where):
    now = asyncio.get_running_loop().time
    await rig.serve(FLOW)
    ends = now() + 20
    model.always("a", lambda _: OVERLOADED if now() < ends else "ok")
    tasks = [await rig.start() for _ in range(5)]
    assert [(await task.result()).data for task in tasks] == ["ok"] * 5
    kinds = await rig.column("events", "kind")
    assert (kinds.count("waiting"), "breaker_tripped" in kinds, len(model.requests) < 60) == (5, False, True)


@pytest.mark.parametrize(
    ("llm", "limit", "seconds"),
    [
        ("google:gemini-3.8-flash", HttpReply(429, GEMINI), 41),
        ("xai:grok-4.7", HttpReply(429, [GEMINI]), 41),
        (
            "google:gemini-3.8-flash",
            HttpReply(
                503, {"error": {"status": "UNAVAILABLE", "message": "It is experiencing high demand."}}
            ),
            1,
        ),
        (
            "groq:openai/gpt-oss-120b",
            HttpReply(429, {"error": {"message": "Please try again in 1m3.5s."}}),
            63.5,
        ),
        ("openai:gpt-6.1-terra", HttpReply(429, {"error": {"message": "Please try again in 20ms."}}), 1),
        (
            "azure:prod",
            HttpReply(429, {"error": {"code": "429", "message": "Please retry after 9 seconds."}}),
            9,
        ),
        (
            "anthropic:claude-sonnet-5-5",
            HttpReply(429, {"error": {"message": "slow"}}, {"Retry-After": "90"}),
            90,
        ),
        (
            "bedrock:m",
            HttpReply(429, {"message": "Too many tokens"}, {"x-amzn-ErrorType": "ThrottlingException"}),
            1,
        ),
        ("alibaba:qwen-plus", quota("You exceeded your current quota, please check your plan."), 1),
        (
            "minimax:MiniMax-M2.7",
            HttpReply(200, {"base_resp": {"status_code": 1039, "status_msg": "tokens"}}),
            1,
        ),
        ("groq:openai/gpt-oss-120b", HttpReply(200, {"error": {"message": "slow down", "code": 429}}), 1),
    ],
)
async def test_the_providers_own_delay_is_kept_and_costs_nothing(rig, host, llm, limit, seconds):
    host.script += [limit, "ok"]
    envelope = await rig.run(f"llm: '{llm}'\n{FLOW}")
    assert (envelope.data, envelope.meta.tokens, len(await rig.rows("model_calls"))) == ("ok", 110, 2)
    assert seconds <= await seconds_between_calls(rig) < seconds + 15


@pytest.mark.parametrize(
    ("llm", "message"),
    [
        ("openai:gpt-6.1-terra", "You exceeded your current quota."),
        ("alibaba:qwen-plus", "Free allocated quota exceeded."),
    ],
)
async def test_a_spent_account_is_not_waited_for(rig, host, llm, message):
    host.script.append(quota(message))
    assert message in (await rig.run(f"llm: {llm}\n{FLOW}")).error.message


@pytest.mark.parametrize(("setting", "seconds"), [("", 600), (", rate_limit_wait: 2m", 120)])
async def test_the_wait_has_an_end(rig, model, setting, seconds):
    model.always("a", OVERLOADED)
    envelope = await rig.run(f"llm: {{provider: scripted, model: m{setting}}}\n{FLOW}")
    assert (envelope.error.code, "Overloaded" in envelope.error.message) == ("model_error", True)
    assert seconds - 45 < await seconds_between_calls(rig) <= seconds + 1


@pytest.mark.parametrize(("limit", "tries"), [(OVERLOADED, 3), (HttpReply(429, "Try again in 47m12s."), 1)])
async def test_a_fallback_takes_over_in_seconds(rig, model, limit, tries):
    model.script("a", *[limit] * tries, "ok")
    await rig.run("llm: {provider: scripted, model: m, fallback: ['scripted:other']}\nflow: [{agent: a}]")
    assert [it.body["model"] for it in model.requests] == ["m"] * tries + ["other"]
    assert await seconds_between_calls(rig) < 15


async def test_a_daily_limit_is_not_waited_for(rig, model):
    model.script("a", HttpReply(429, "Rate limit exceeded: free-models-per-day"))
    assert "per-day" in (await rig.run("flow: [{agent: a}]")).error.message


async def test_the_wait_outlasts_continue_as_new_and_a_cancel_ends_it(restless, model):
    model.always("a", OVERLOADED)
    await restless.serve(FLOW)
    task = await restless.start()
    await until(lambda: len(model.requests) > 8, 300)
    await task.cancel()
    assert ((await task.result()).status, await restless.runs(task.id) > 1) == ("cancelled", True)
    assert (await restless.column("events", "kind")).count("waiting") == 1
