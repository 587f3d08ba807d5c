"""The console behind nginx, which ends TLS, as docs/console.md sets it up."""

import re
import secrets
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from aiohttp import web
from rig import until
from served import Served, installed
from visitor import Visitor, browser_page

from retinue.testing import Gate, Reply

PAGE = Path(__file__).parents[2] / "docs" / "console.md"


@pytest.fixture
def retinue_settings(retinue_settings):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
    return replace(retinue_settings, console_url=url, console_key=secrets.token_hex(32))


def start_nginx(rig, port):
    folder, public = rig.folder, rig.settings.console_url.removeprefix("https://")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=127.0.0.1"
    files = ["-keyout", folder / "console.key", "-out", folder / "console.crt"]
    subprocess.run([installed("openssl"), *request.split(), *files], check=True, capture_output=True)
    server = re.search(r"```nginx\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    server = server.replace("443", public).replace("8400", str(port)).replace("/etc/ssl/retinue", str(folder))
    temporary = "".join(
        f"{it}_temp_path {folder};" for it in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/nginx.pid; events {{}} http {{ {temporary} {server} }}"
    )
    program = installed("nginx", "/usr/sbin/nginx")
    nginx = subprocess.Popen([program, "-e", "stderr", "-p", folder, "-c", folder / "nginx.conf"])
    rig.callback(nginx.wait)
    rig.callback(nginx.kill)


@pytest.mark.services
async def test_a_link_a_session_and_a_stream_all_work_over_tls(rig, model):
    notices = []

    async def take(request):
        notices.append((await request.json())["text"])
        return web.Response()

    app = web.Application()
    app.router.add_post("/", take)
    await (runner := web.AppRunner(app)).setup()
    rig.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    channel = f'{{url: "http://127.0.0.1:{runner.addresses[0][1]}/", approver: bo}}'
    await rig.serve(f"holds: {{notify: [{channel}]}}\nflow: [{{approval: Go?}}, {{agent: a, input: hi}}]")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    public = rig.settings.console_url
    variables = {"RETINUE_CONSOLE_URL": public, "RETINUE_CONSOLE_KEY": rig.settings.console_key}
    served = await Served.start(rig, port, **variables)
    start_nginx(rig, port)
    await until((rig.folder / "nginx.pid").exists)
    await rig.known()
    model.script("a", Reply("The first half, and the second.", midway=(gate := Gate())))

    async with browser_page(ignore_https_errors=True) as page:
        ann = Visitor(rig, page, served)
        await ann.go(f"/try?team={rig.name}")
        await ann.type("Token", await served.token("operator"))
        await ann.submit("Sign in")
        await ann.submit("Run once")
        assert page.url.startswith(f"{public}/tasks/")
        assert [(it["name"], it["secure"]) for it in await page.context.cookies()] == [
            ("retinue_session", True)
        ]

        bo = Visitor(rig, await page.context.browser.new_page(ignore_https_errors=True), served)
        await bo.page.goto(
            next(it for it in (await until(lambda: notices))[0].split() if it.startswith(public))
        )
        await bo.submit("Approve")
        await bo.sees("Approved by bo")
        await ann.sees("The first half", within=page.locator("#streamed"))
        gate.open()
        await ann.sees("success", within=page.locator("#heading"))
