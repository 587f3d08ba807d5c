"""What a caller can put right is raised as a `RetinueError`."""

import pytest

from retinue import RetinueError
from retinue.analytics import store
from retinue.client.core import checked_id
from retinue.schemas.bus import ROUTES_ID, broadcast_id
from retinue.schemas.payloads.calls import late_delivery_id
from retinue.schemas.payloads.coordination import coordinator_id


async def test_a_large_result_that_has_expired(rig, monkeypatch):
    tools = '@tool(effect="read")\ndef large(): return "x" * 2_000_000'
    assert len((await rig.run("flow: [{tool: large}]", tools=tools)).data) == 2_000_000
    get = store.get
    with monkeypatch.context() as patch, pytest.raises(RetinueError, match="has expired"):
        patch.setattr(store, "get", lambda database, _ref, key: get(database, "0" * 64, key))
        await rig.result()


async def test_a_since_that_is_no_duration(rig):
    for read in (rig.client.cost, rig.client.verify):
        with pytest.raises(RetinueError, match="`today` is not a duration"):
            await read(since="today")


@pytest.mark.parametrize(
    "id", [coordinator_id("t"), late_delivery_id("c"), broadcast_id("m", "default"), ROUTES_ID]
)
def test_an_id_of_the_engines_own_workflows(id):
    with pytest.raises(RetinueError, match="the engine's own workflows"):
        checked_id(id)
