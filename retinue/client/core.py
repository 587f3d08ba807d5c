"""The base of every part of the client: the services, this process's workers, and the loading of teams."""

from contextlib import (
    AbstractAsyncContextManager,
    nullcontext,
)
from pathlib import Path
from typing import Any, Self

from retinue.analytics import definitions
from retinue.client.errors import validating
from retinue.client.workers import Workers
from retinue.schemas.envelope import Output, Priority, TaskRequest
from retinue.schemas.errors import RetinueError
from retinue.schemas.limits import TASK_ID_BYTES
from retinue.schemas.team_file.definition import Definition
from retinue.schemas.values.instances import as_data
from retinue.services import Services
from retinue.settings import Settings
from retinue.teams.load import LoadedTeam, is_path, load_team
from retinue.teams.models import with_model
from retinue.teams.python import builder

TeamSource = str | Path | builder.Team
Team = TeamSource | LoadedTeam
"""A team's file or folder, a team already loaded, or the name of one that workers serve."""
TeamOf = builder.Team[Output] | str | Path | LoadedTeam
"""The same, for a type checker that is to know the type of the result."""


WORKER_WAIT_SECONDS = 15

_ENGINE_IDS = tuple(
    f"retinue-{prefix}"
    for prefix in (
        "steward-",
        "routes",
        "message-",
        "mailbox-",
        "memory-",
        "retention",
        "delivery-",
        "late-",
        "notice-",
    )
)


class ServedName(str):
    """A team's name, which is never taken for a path."""


class Core:
    def __init__(self, settings: Settings | None = None, *, share_loop: bool = False) -> None:
        """Without `settings`, the client reads them from the environment.

        With `share_loop`, this client's workers run async tools and functions on the caller's event loop, so they
        can use the application's own sessions and pools. A tool that blocks then stalls the worker.
        """
        self.services = Services(settings or Settings.from_environment())
        self._workers = Workers(self.services, share_loop=share_loop)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.services.close()

    def load(self, path: TeamSource, *, model: str | None = None) -> LoadedTeam:
        """Read and check a team. `model`, or else RETINUE_MODEL, is used by the agents that name none."""
        return load_team(path, model=model or self.services.settings.model)

    def worker(
        self, *teams: TeamSource | LoadedTeam, model: str | None = None
    ) -> AbstractAsyncContextManager[None]:
        """Run a worker for these teams and their sub-teams in this process: `async with client.worker(team):`.

        `model` is used by the agents that name none.
        """
        return self._workers.serving(
            *(team if isinstance(team, LoadedTeam) else self.load(team, model=model) for team in teams)
        )

    def _bus(self) -> AbstractAsyncContextManager[None]:
        """Serve the bus in this process, unless deployed, so that on one machine it works even when no team is
        served.
        """
        return nullcontext() if self.services.settings.deployed else self._workers.serving()

    def _resolve_team(self, team: Team, model: str | None = None) -> str | LoadedTeam:
        if isinstance(team, LoadedTeam | ServedName) or (isinstance(team, str) and not is_path(team)):
            return team
        return self.load(team, model=model)

    async def definition(self, team: Team, *, model: str | None = None) -> Definition:
        """Return a team's checked definition. For a team's name, it is the one that its newest worker serves.

        `model` replaces every agent's model.
        """
        team = self._resolve_team(team)
        if isinstance(team, LoadedTeam):
            definition = team.definition
        else:
            definition = await definitions.newest(await self.services.database(), team)
        with validating():
            return definition if model is None else with_model(definition, model)


def task_request(input: Any, tenant: str, priority: Priority, **more: Any) -> TaskRequest:
    with validating():
        return TaskRequest(input=as_data(input), tenant=tenant, priority=priority, **more).within_limits()


def checked_id(id: str) -> str:
    if (size_bytes := len(id.encode(errors="replace"))) > TASK_ID_BYTES:
        raise RetinueError(f"the id is {size_bytes:,} bytes, and the limit is {TASK_ID_BYTES}")
    if id.encode(errors="replace").decode() != id:
        raise RetinueError("the id is not UTF-8 text")
    # An unset variable in a script would otherwise start a new task each time.
    if not id.strip():
        raise RetinueError("the id is empty; give one, or leave it out")
    if id.startswith(_ENGINE_IDS):
        raise RetinueError(f"the id `{id}` is of a form that the engine's own workflows have; choose another")
    return id
