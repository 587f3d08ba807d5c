"""A real `retinue serve`, for a rig."""

import re
import shutil
import subprocess

import aiohttp
import pytest
from rig import environment, until


def installed(*names):
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip(f"{names[0]} is not installed")
    return found


class Served:
    @classmethod
    async def start(cls, rig, port=0, **variables):
        self, log = cls(), rig.folder / "serve.log"
        env = environment(rig.settings, **variables)
        rig.spawn("serve", "--port", port, stdout=log.open("w"), stderr=subprocess.STDOUT, env=env)
        found = await until(
            lambda: re.search(r"(?:Sign in:|is at) (https?://[\d.:]+)(\S*)\n", log.read_text())
        )
        self.rig, self.log, self.url, self.first_link = rig, log, found[1], found[1] + found[2]
        self.http = await rig.enter_async_context(aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()))
        rig.callback((rig.settings.home / "console.url").unlink, missing_ok=True)
        return self

    async def token(self, role, name="", tenants=()):
        return await self.rig.client.create_token(f"{name or role}-{self.rig.name}", role, tenants=tenants)

    async def ask(self, method, path, token=None, headers=(), **options):
        """The status, and the body as JSON or text."""
        headers = dict(headers) | ({"Authorization": f"Bearer {token}"} if token else {})
        async with self.http.request(
            method, self.url + path, headers=headers, allow_redirects=False, **options
        ) as reply:
            self.headers = reply.headers
            return reply.status, await (reply.json() if "json" in reply.content_type else reply.text())
