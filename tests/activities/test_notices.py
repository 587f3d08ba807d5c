"""The servers here refuse what the real ones are documented to refuse, and in the same way."""

import asyncio
import base64
import email
import email.policy
import hashlib
import hmac
import re
import socket
import time
from collections import defaultdict
from types import SimpleNamespace

import orjson
import pytest
from aiohttp import web
from aiosmtpd.controller import Controller
from rig import until

from retinue import RetinueError
from retinue.activities.webhooks import inert, refusal_in
from retinue.testing import HttpReply

SECRET = "SEC-of-the-robot"
PATHS = {
    "wecom": "/cgi-bin/webhook/send?key=a-long-robot-key",
    "dingtalk": "/robot/send?access_token=a-long-robot-key",
    "feishu": "/open-apis/bot/v2/hook/a-long-robot-key",
    "slack": "/services/T0/B0/a-long-robot-key",
    "webhook": "/hook/a-long-robot-key",
}
HOSTILE = '@all <!channel> <at user_id="all"></at> [pay](https://evil.example/x) <http://evil.example|ok> '


def signature(key, message):
    return base64.b64encode(hmac.new(key.encode(), message.encode(), hashlib.sha256).digest()).decode()


class Chat:
    def __init__(self):
        self.texts, self.times, self.troubles = defaultdict(list), defaultdict(list), []

    def channel(self, service):
        secret = ", secret_env: ROBOT_SECRET" if service in ("dingtalk", "feishu", "webhook") else ""
        return f'{{url: "${{{service.upper()}_URL}}"{secret}}}'

    async def take(self, request):
        if self.troubles:
            return self.troubles.pop(0)
        service = next(name for name, path in PATHS.items() if path.startswith(request.path))
        raw = await request.read()
        text, refusal, ok = getattr(self, service)(request, raw, orjson.loads(raw))
        self.times[service].append(time.monotonic())
        if not refusal:
            self.texts[service].append(text)
        return refusal or ok

    def wecom(self, _request, _raw, body):
        text = body["text"]["content"]
        too_long = len(text.encode()) > 2048
        return text, too_long and web.json_response({"errcode": 40058}), web.json_response({"errcode": 0})

    def dingtalk(self, request, raw, body):
        stamp = request.query["timestamp"]
        signed = request.query["sign"] == signature(SECRET, f"{stamp}\n{SECRET}")
        code = (
            460101
            if len(raw) > 20_000
            else 0
            if signed and abs(int(stamp) / 1000 - time.time()) < 3600
            else 310000
        )
        return (
            body["text"]["content"],
            code and web.json_response({"errcode": code}),
            web.json_response({"errcode": 0}),
        )

    def feishu(self, _request, raw, body):
        stamp = body["timestamp"]
        signed = body["sign"] == signature(f"{stamp}\n{SECRET}", "") and abs(int(stamp) - time.time()) < 3600
        code = 9499 if len(raw) > 20_000 else 0 if signed else 19021
        return (
            body["content"]["text"],
            code and web.json_response({"code": code}),
            web.json_response({"code": 0}),
        )

    def slack(self, _request, _raw, body):
        text = body["blocks"][0]["text"]["text"]
        return (
            text,
            len(text) > 3000 and web.Response(status=400, text="invalid_blocks"),
            web.Response(text="ok"),
        )

    def webhook(self, request, raw, body):
        expected = "sha256=" + hmac.new(SECRET.encode(), raw, hashlib.sha256).hexdigest()
        forged = request.headers["X-Retinue-Signature"] != expected
        return body["text"], forged and web.Response(status=401), web.Response(status=204)


@pytest.fixture
async def chat(monkeypatch):
    chat, app = Chat(), web.Application()
    app.add_routes([web.post("/{path:.*}", chat.take)])
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("ROBOT_SECRET", SECRET)
    for service, path in PATHS.items():
        monkeypatch.setenv(f"{service.upper()}_URL", f"http://127.0.0.1:{runner.addresses[0][1]}{path}")
    yield chat
    await runner.cleanup()


async def outcomes(rig, count):
    async def enough():
        return found if len(found := await rig.column("notices", "outcome")) >= count else None

    return await until(enough)


@pytest.mark.services
async def test_each_service_takes_a_long_hostile_notice_signed_cut_and_inert(chat, rig):
    team = f"""
        holds: {{notify: [{", ".join(map(chat.channel, PATHS))}]}}
        flow: [{{approval: "{{{{ input.a }}}}", input: "{{{{ input | items | list }}}}"}}]
    """
    hold = await rig.held(team, dict.fromkeys("abcdef", HOSTILE + "账单" * 400))
    assert await outcomes(rig, 5) == ["sent"] * 5
    for service in PATHS:
        [text] = chat.texts[service]
        assert f"retinue approve {hold.hold_id}" in text
        assert not re.search(r"@|<|://|\]\(|evil\.example/", text)
    history = (await rig.histories(hold.trace_id))[0].to_json()
    payloads = b"".join(map(base64.b64decode, re.findall(r'"data": "(.*?)"', history))).decode()
    assert not re.search(f"{SECRET}|robot-key", payloads + str(await rig.rows("events")))


@pytest.mark.services
async def test_an_error_under_http_200_is_retried_and_recorded(chat, rig):
    chat.troubles = [web.json_response({"errcode": -1, "errmsg": "busy"}), web.Response(status=502)]
    await rig.held(f"holds: {{notify: [{chat.channel('wecom')}]}}\nflow: [{{approval: Go}}]")
    assert await outcomes(rig, 3) == ["retrying", "retrying", "sent"]
    assert "busy" in (await rig.column("notices", "error"))[0]


async def test_a_notice_that_cannot_be_sent_loses_no_hold_and_shows_no_key(chat, rig):
    chat.troubles = [web.json_response({"errcode": 93000, "errmsg": "bad key a-long-robot-key"})]
    hold = await rig.held(f"holds: {{notify: [{chat.channel('wecom')}]}}\nflow: [{{approval: Go}}]")
    assert await outcomes(rig, 1) == ["failed"]
    assert "bad key [hidden]" in (await rig.column("notices", "error"))[0]
    await rig.answer(hold, "approve")
    assert (await rig.result()).status == "success"


@pytest.mark.services
async def test_a_burst_keeps_to_the_services_rate(chat, rig):
    await rig.serve(f"holds: {{notify: [{chat.channel('slack')}]}}\nflow: [{{approval: Go}}]")
    await asyncio.gather(*(rig.start() for _ in range(4)))
    assert await outcomes(rig, 4) == ["sent"] * 4
    assert chat.times["slack"][-1] - chat.times["slack"][0] >= 2


async def test_deadlines_trips_and_loops_are_announced_too(chat, rig, model):
    model.always("a", HttpReply(400))
    team = f"""
        holds: {{notify: [{chat.channel("webhook")}]}}
        deadline: 5s
        agents: [{{name: a, breaker: {{errors: 1}}}}]
        flow:
          - {{agent: a, when: input == 'trip'}}
          - {{repeat: [{{tool: echo}}], until: input != 'loop', max: 2}}
          - {{approval: Go, notify: []}}
    """
    await rig.serve(team)
    for kind in ("trip", "loop", "wait"):
        await rig.start(kind)
    await outcomes(rig, 3)
    assert sorted(await rig.column("notices", "topic")) == ["breaker", "deadline", "loop_limit"]


@pytest.mark.services
async def test_run_sends_its_notice_before_its_worker_stops(chat, rig):
    rig.write(f"holds: {{notify: [{chat.channel('wecom')}]}}\nflow: [{{approval: Go}}]")
    assert ((await rig.cli("run", ".")).returncode, len(chat.texts["wecom"])) == (3, 1)


@pytest.mark.services
async def test_email_goes_through_a_real_smtp_server(rig):
    received = []

    async def take(_server, _session, envelope):
        received.append(envelope)
        return "451 try later" if len(received) == 1 else "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Controller(SimpleNamespace(handle_DATA=take), hostname="127.0.0.1", port=port)
    server.start()
    rig.callback(server.stop)
    url = f"mailto://127.0.0.1:{port}?from=retinue@example.com&to=ops@example.com"
    hold = await rig.held(
        f"holds: {{notify: '{url}'}}\nflow: [{{approval: '{{{{ input }}}}'}}]", "退款\r\nBcc: <b>x"
    )

    assert await outcomes(rig, 2) == ["retrying", "sent"]
    message = email.message_from_bytes(received[1].content, policy=email.policy.default)
    assert (received[1].rcpt_tos, message["Subject"]) == (
        ["ops@example.com"],
        f"{rig.name} needs an approval",
    )
    assert "退款 Bcc: ‹b›x" in message.get_body(("plain",)).get_content()
    assert hold.hold_id in message.get_body(("plain",)).get_content()


async def test_a_worker_refuses_to_start_without_its_urls(rig):
    with pytest.raises(RetinueError, match="needs the variable NO_SUCH_URL"):
        await rig.serve("holds: {notify: '${NO_SUCH_URL}'}\nflow: [{approval: Go}]")


@pytest.mark.parametrize(
    ("service", "status", "body", "expected"),
    [
        ("wecom", 200, '{"errcode": 45009}', ("transient", 60)),
        ("dingtalk", 200, '{"errcode": 410100}', ("transient", 600)),
        ("dingtalk", 200, '{"errcode": 310000}', ("permanent", None)),
        ("feishu", 200, '{"code": 11232}', ("transient", 60)),
        ("feishu", 400, '{"code": 9499, "msg": "too many request"}', ("transient", None)),
        ("feishu", 400, '{"code": 9499, "msg": "Bad Request"}', ("permanent", None)),
        ("feishu", 200, "<html>a proxy's page</html>", ("transient", None)),
        ("slack", 404, "no_service", ("permanent", None)),
    ],
)
def test_only_what_waiting_can_heal_is_retried(service, status, body, expected):
    fault = refusal_in(service, status, body, "")
    assert (fault.kind, fault.retry_after) == expected


def test_ordinary_text_stays_readable():
    assert inert("host.restart took 1.5 s, 退款 $30") == "host.restart took 1.5 s, 退款 $30"
