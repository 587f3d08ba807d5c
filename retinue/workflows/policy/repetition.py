"""Detects an agent that repeats the same tool call without making progress."""

from pydantic import Field

from retinue.schemas.base import Mutable

SAME_READS = 3
SAME_WRITES = 2
# A call that was refused has changed nothing, and real models try one several times before they give up.
SAME_FAILURES = 5

FAILED = "error"


class Repetition(Mutable):
    """Counts each call since the agent last did or learnt something new.

    So start, stop, start is no loop, and nor is polling while the result changes. A call that
    changes things is new only in its arguments, and only another such call excuses its repetition:
    neither a second receipt nor a look at the clock excuses a third payment.
    """

    seen: dict[str, list[str | None]] = Field(default_factory=dict)
    counts: dict[str, int] = Field(default_factory=dict)

    def is_loop(self, signature: str, *, changes_things: bool, revision: int) -> bool:
        has_only_failed = self.seen.get(signature) == [FAILED] and revision > 1
        limit = SAME_FAILURES if has_only_failed else SAME_WRITES if changes_things else SAME_READS
        return self.counts.get(signature, 0) >= limit

    def note(self, signature: str, learnt: str | None) -> None:
        """Count a call. `learnt` identifies its result, and is None for a call that changed something."""
        results = self.seen.setdefault(signature, [])
        if learnt not in results:
            results.append(learnt)
            writes = () if learnt is None else [key for key in self.counts if None in self.seen[key]]
            self.counts = {key: self.counts[key] for key in writes}
        self.counts[signature] = self.counts.get(signature, 0) + 1
