import socket

import httpx2
import pytest

from retinue import endpoints


async def test_a_host_that_takes_no_connection_is_given_up_before_the_requests_own_timeout(monkeypatch):
    monkeypatch.setattr(endpoints, "_CONNECT_SECONDS", 0.1)
    # One connection fills the backlog, and the kernel then ignores the next.
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as server,
        socket.create_connection(server.getsockname()),
    ):
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        async with endpoints.Endpoint("p", "openai", "", url, "m").http_client(1000) as client:
            with pytest.raises(httpx2.ConnectTimeout):
                await client.get(url, timeout=3600)
