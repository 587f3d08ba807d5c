"""Stores the definitions that workers have served, so that a client can find a team by its name."""

from pathlib import Path

from retinue.analytics.database import Database
from retinue.schemas.errors import RetinueError, suggest
from retinue.schemas.team_file.definition import Definition

_FIND = """
SELECT definition FROM definitions WHERE team = {team:String} AND {version:String} IN ('', version)
ORDER BY served_at DESC LIMIT 1
"""


async def record(database: Database, definition: Definition, file: Path) -> None:
    text = definition.model_dump_json(exclude_defaults=True, context={"public": True})
    await database.insert(
        "definitions",
        [
            {
                "team": definition.team.name,
                "version": definition.version,
                "definition": text,
                "file": str(file),
            }
        ],
    )


async def find(database: Database, team: str, version: str = "") -> Definition | None:
    """A team's definition: by default, that of the worker which started last."""
    rows = await database.rows(_FIND, {"team": team, "version": version})
    return Definition.model_validate_json(rows[0]["definition"]) if rows else None


async def newest(database: Database, team: str) -> Definition:
    if (found := await find(database, team)) is None:
        remedy = suggest(team, await teams(database), "give the path of its file")
        raise RetinueError(f"no worker has served a team named `{team}`; {remedy}")
    return found


async def all_newest(database: Database) -> list[Definition]:
    query = "SELECT definition FROM definitions ORDER BY team, served_at DESC LIMIT 1 BY team"
    return [Definition.model_validate_json(row["definition"]) for row in await database.rows(query)]


async def file_of(database: Database, team: str) -> Path | None:
    """The path from which the team's newest worker read it, which may be on another machine."""
    query = "SELECT file FROM definitions WHERE team = {team:String} ORDER BY served_at DESC LIMIT 1"
    return next((Path(row["file"]) for row in await database.rows(query, {"team": team})), None)


async def teams(database: Database) -> list[str]:
    return [row["team"] for row in await database.rows("SELECT DISTINCT team FROM definitions ORDER BY team")]
