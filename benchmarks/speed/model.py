"""A model server that does as little as it can. The model's name is how many seconds it takes."""

import asyncio
import resource
import sys

import orjson
from aiohttp import web

from retinue.testing import Reply
from retinue.testing.wire import openai_body

_REPLY = orjson.dumps(
    openai_body(Reply("A short answer of about ten words, as a model gives.", tokens=(30, 12)), "m", 1)
)


async def answer(request: web.Request) -> web.Response:
    if seconds := float(orjson.loads(await request.read())["model"]):
        await asyncio.sleep(seconds)
    return web.Response(body=_REPLY, content_type="application/json")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", answer)])
    web.run_app(
        app,
        host="127.0.0.1",
        port=int(sys.argv[1]),
        access_log=None,
        backlog=2048,
        print=lambda _: print("Serving", flush=True),
    )
