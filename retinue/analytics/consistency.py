"""Sees to it that a read finds every insert that was acknowledged before it.

A read that lagged would fail a task, whose stored value would seem to have expired, or lose a write to memory.
"""

from clickhouse_connect.driver.asyncclient import AsyncClient

from retinue.schemas.errors import RetinueError

_SETTING = "select_sequential_consistency"
_ENGINES = """
SELECT engine FROM system.tables WHERE database = 'retinue'
UNION ALL SELECT engine FROM system.databases WHERE name = 'retinue'
"""


async def require_consistent_reads(client: AsyncClient) -> None:
    """Ask ClickHouse Cloud for sequential consistency, and refuse any other kind of replicas.

    Cloud turns each table into a `Shared` one, for which the setting is enough. A `Replicated` table also needs
    quorum inserts that run one at a time, and a `Replicated` database copies no rows of a plain table at all.
    """
    engines = set((await client.raw_query(_ENGINES, fmt="TSV")).decode().split())
    if any(engine.startswith("Shared") for engine in engines):
        _ask_for_consistency(client)
        engines.discard("Replicated")
    if lagging := sorted(engine for engine in engines if engine.startswith(("Replicated", "Distributed"))):
        raise RetinueError(
            f"the database `retinue` uses the engine {lagging[0]}, where a read can miss an earlier insert; "
            "keep it on one ClickHouse server with the engines that Retinue creates, or in ClickHouse Cloud"
        )


def _ask_for_consistency(client: AsyncClient) -> None:
    setting = client.server_settings[_SETTING]
    if setting.readonly and setting.value != "1":
        raise RetinueError(
            f"a read in ClickHouse Cloud can miss an earlier insert, and this user may not set `{_SETTING}`; "
            "set it to 1 in the user's profile"
        )
    client.set_client_setting(_SETTING, 1)
