"""Gives each row of a batch the id of its task.

An id comes from the row's content, since rows may be added, fixed or reordered between runs. Anyone who reads the
ledger could then test a guess at a masked value against the id. So a team with secrets has the ledger's key mixed in.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from retinue.analytics.signing import signature
from retinue.schemas.errors import RetinueError
from retinue.schemas.values.value import digest
from retinue.trials.cases import Case

_LENGTH = 12
_MARK_LENGTH = 4


def ids_of(
    cases: Sequence[Case],
    batch: str,
    tenant: str,
    *,
    keys: Sequence[str],
    hides: bool,
    started: Collection[str],
) -> list[str]:
    """Equal rows are told apart by their count. A row keeps the id under which an earlier run has `started` it."""
    names = (id.removeprefix(f"{batch}-").partition(".")[0] for id in started)
    if {name[:_MARK_LENGTH] for name in names if len(name) > _LENGTH} - set(map(_mark_of, keys)):
        raise RetinueError(
            f"the batch `{batch}` has run with a RETINUE_LEDGER_KEY that is not set now, "
            "so its finished rows cannot be told from the others; set that key too"
        )
    seen, ids = Counter[str](), []
    for case in cases:
        content = digest(case.input if case.identity is None else case.identity, tenant)
        seen[content] += not case.problem
        count = f".{seen[content]}" if seen[content] > 1 else ""
        keyed = [_mark_of(key) + signature(content, key)[:_LENGTH] for key in keys]
        forms = [f"{batch}-{name}{count}" for name in (*keyed, content[:_LENGTH])]
        ids.append(next((id for id in forms if id in started), forms[0 if hides else -1]))
    return ids


def _mark_of(key: str) -> str:
    return signature("batch", key)[:_MARK_LENGTH]
