"""The records of memory: its settings in a team file, access to a shelf, entries, drafts and commits."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from retinue.schemas.base import Expression, Frozen, Name, OrOne, Seconds, Section, Shorthand
from retinue.schemas.limits import WORKFLOW_ID_BYTES
from retinue.schemas.values.value import fitted

Layer = Literal["working", "private", "case", "knowledge"]
State = Literal["live", "retracted", "removed"]
"""An import marks an entry `removed` once it has left its source.

Unlike a retraction, a removal does not affect running tasks.
"""

ALL_TENANTS = ""
DEFAULT_EMBEDDER = "local:Xenova/all-MiniLM-L6-v2"
COMMITTER_TYPE = "Registrar"

Key = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=500)]
Lifetime = Annotated[
    Seconds | None, Shorthand(lambda value: None if value == "forever" else value, ({"const": "forever"},))
]


class MemorySettings(Section):
    base: Name | None = None
    """The name of the knowledge base. By default, the team's name."""
    curator: str | None = None
    """The one agent that may change knowledge."""
    imports: Annotated[list[str], OrOne] = Field(default_factory=list, alias="import")
    """Files and folders that each worker imports as it starts."""
    embedder: str = DEFAULT_EMBEDDER
    """The model that turns texts into vectors for search."""
    file_cases: Expression | None = None
    """An expression over `outcome`. If it is true, the curator writes the ended task up as knowledge."""
    archive_after: Lifetime = 30 * 86400
    """How long the entries that agents add to knowledge last."""
    private_ttl: Lifetime = 90 * 86400
    """How long an agent's private entries last."""


class CacheSettings(Section):
    match: Literal["exact", "meaning"] = "exact"
    """Whether an input has to equal an earlier one, or only to have the same meaning."""
    ttl: Seconds = 86400
    """How long an answer stays in the cache."""
    similarity: float = Field(0.92, ge=0.5, le=1)
    """With `match: meaning`, the lowest cosine similarity at which two inputs count as the same."""


class Shelf(Frozen):
    """One layer of memory for one owner: a knowledge base, an agent, a task or a turn.

    Each shelf numbers its own commits.
    """

    layer: Layer
    owner: str


class Access(Frozen):
    """A caller's access to a shelf. The engine fills it in, so no argument of a tool can widen it."""

    shelf: Shelf
    tenant: str
    author: str
    trace_id: str = ""
    task_id: str = ""
    as_of: int | None = None
    """The last commit that the caller sees. It also sees its own task's commits and all retractions."""
    lifetime: float | None = None
    """How long the entries that the caller writes last, in seconds."""


class Relation(Frozen):
    subject: Key
    verb: Key
    object: Key


# The names and docstrings of `Entry`, `Hit`, `Relation`, `Link`, `Lead` and `Written` are part of the memory
# tools' schemas, so changing one changes the version of every team that uses them.
class Entry(Frozen):
    key: str
    """The key that identifies the entry."""
    version: int
    """The entry's version. Each change makes a new one."""
    heading: str
    """The entry's heading, if it has one."""
    text: str
    """The entry's text."""
    data: dict[str, Any]
    """The structured data that is stored with the text, if any."""
    author: str
    """The agent or person that wrote this version."""
    source_trace_id: str
    """The id of the task that wrote this version, if a task did."""
    at: str
    """When this version was written."""
    expires_at: str | None
    """When the entry expires, or None if it never does."""
    shared: bool
    """Whether all tenants see the entry."""


class Hit(Entry):
    score: float
    """How well the entry matches the query, from 0 to 1."""
    whole: bool
    """False if the entry is long, so that `text` has only its heading and one passage."""


class Link(Relation):
    key: str
    version: int
    shared: bool


class Lead(Frozen):
    entity: str
    path: list[Link]


class Written(Frozen):
    key: str
    version: int
    outcome: Literal["stored", "duplicate", "retracted"]
    similar: dict[str, str] = Field(default_factory=dict)


class Seen(Frozen):
    key: str
    version: int
    shared: bool


class Draft(Frozen):
    """A proposed version of an entry, not yet committed."""

    key: Key
    text: str = ""
    """For a retraction, this is the reason."""
    state: State = "live"
    heading: str = ""
    data: dict[str, Any] = Field(default_factory=dict)
    entities: list[Key] = Field(default_factory=list)
    relations: list[Relation] = Field(default_factory=list)
    source: str = ""
    expects: int | None = None
    """The version that the draft replaces, or 0 for a new key. None replaces any version."""
    restores: bool = False
    """The draft may restore a text that was retracted."""


class Head(Frozen):
    """A key's newest version."""

    version: int = 0
    entry: int = 0
    state: State | Literal["expired"] = "removed"
    digest: str = ""


class DraftStatus(Frozen):
    """What `MemoryCommitter` needs in order to decide on a draft. The draft's text stays in ClickHouse."""

    batch: str
    slot: str
    entry: int
    state: State
    digest: str
    expects: int | None
    restores: bool
    committed_as: int
    """The draft's version, if an earlier attempt has committed it."""
    head: Head


class ShelfStatus(Frozen):
    last_commit: int
    standings: list[DraftStatus]


class CommitOutcome(Frozen):
    outcome: Literal["stored", "unchanged", "conflict", "retracted", "absent"]
    version: int


class Addition(Frozen):
    entry: int
    version: int
    replaces: int
    digest: str


class Commit(Frozen):
    number: int
    at: datetime
    additions: list[Addition]


class CachedAnswer(Frozen):
    text: str
    tokens: int
    cost_usd: float | None
    source_trace_id: str
    similarity: float | None = None
    """None for an exact match."""


def text_part(digest: str) -> str:
    """The part of a version's digest that covers only its text. The part after the dot covers all its content."""
    return digest.partition(".")[0]


def committer_id(shelf: Shelf) -> str:
    return fitted(f"retinue-memory-{shelf.layer}-{shelf.owner}", WORKFLOW_ID_BYTES)
