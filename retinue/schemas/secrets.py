"""The record of what a task keeps out of the ledger, its notices and its logs.

`workflows/policy/masking.py` learns the secrets and masks them.
"""

from pydantic import Field

from retinue.schemas.base import Mutable

MASKED = "[sensitive]"
SECRETS_SENT = f"the model was sent the real values of what is shown as {MASKED}"


class Secrets(Mutable):
    fields: list[str] = Field(default_factory=list)
    """A field with one of these names is a secret, wherever it is."""
    values: list[str] = Field(default_factory=list)
    opaque: bool = False
    """The task has a secret that it cannot read or has no room to keep, so it masks all outside text."""

    def __bool__(self) -> bool:
        return bool(self.fields or self.values or self.opaque)
