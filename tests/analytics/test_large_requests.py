"""Parameters beyond ClickHouse's limit, and requests that outlast the wait for their reply."""

import pytest

from retinue.analytics import database
from retinue.schemas.errors import Unavailable

pytestmark = pytest.mark.services


async def test_a_large_text_and_a_long_list_arrive_whole(rig):
    text, ids = "\\'\n\t語😀{a:String}" * 30_000, [f"it's {n}" for n in range(40_000)]
    query = """
        SELECT {text:String} AS text, {ids:Array(String)}[40000] AS last, length({ids:Array(String)}) AS count,
            {one:String} IN {ids:Array(String)} AS is_in
    """
    [row] = await rig.client.sql(query, {"text": text, "ids": ids, "one": ids[777]})
    assert row == {"text": text, "last": ids[-1], "count": 40_000, "is_in": 1}


async def test_a_slow_mutation_is_waited_for_and_a_slow_query_is_called_slow(alone, monkeypatch):
    ledger = await alone.client.services.database()
    await ledger.insert("stored_values", [{"hash": "h", "data": "old"}])
    await ledger.close()
    monkeypatch.setattr(database, "REPLY_SECONDS", 2)
    await ledger.change(
        "ALTER TABLE retinue.stored_values UPDATE data = toString(sleep(3) + sleep(2.9)) WHERE true", {}
    )
    assert await ledger.rows("SELECT data FROM stored_values") == [{"data": "0"}]
    with pytest.raises(Unavailable, match="has not finished the request within 2 s"):
        await ledger.rows("SELECT sleep(3) + sleep(2.9)")
