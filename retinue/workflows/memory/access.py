"""Decides which shelf of memory a call may reach, and which version of knowledge it sees."""

from retinue.schemas.memory import Access, Shelf
from retinue.schemas.payloads.memory_calls import Bookmark
from retinue.schemas.team_file.definition import ToolSpec, served_name
from retinue.schemas.values.value import digest
from retinue.workflows.state.scope import Scope


async def pin_knowledge_version(scope: Scope) -> None:
    """Pin the knowledge bases' versions, so the task and its sub-teams do not see what others add later."""
    bases = sorted({it.knowledge_base for it in scope.definition.family() if it.reads_knowledge})
    if bases and not scope.state.as_of:
        scope.state.as_of = await scope.compute(
            Bookmark(bases=bases), dict[str, int], "note where knowledge stands"
        )


def case_access(scope: Scope) -> Access:
    """The engine's own access to the task's case memory."""
    chain = scope.state.chain
    shelf = Shelf(layer="case", owner=scope.state.mode.case or chain.task_id)
    return Access(
        shelf=shelf, author="retinue", **chain.model_dump(include={"tenant", "trace_id", "task_id"})
    )


def access_for(scope: Scope, spec: ToolSpec) -> Access | None:
    if spec.layer is None:
        return None
    state, chain, settings = scope.state, scope.state.chain, scope.definition.team.memory
    author = f"{served_name(state.top_team, chain.team)}/{scope.agent}".removesuffix("/")
    base = scope.definition.knowledge_base
    owner, lifetime = {
        "working": (f"{chain.task_id}/{digest(scope.path)[:16]}", None),
        "private": (author, settings.private_ttl),
        "case": (case_access(scope).shelf.owner, None),
        "knowledge": (base, settings.archive_after),
    }[spec.layer]
    return Access(
        shelf=Shelf(layer=spec.layer, owner=owner),
        **chain.model_dump(include={"tenant", "trace_id", "task_id"}),
        author=author,
        as_of=state.as_of.get(base) if spec.layer == "knowledge" else None,
        lifetime=lifetime,
    )
