"""What a task has changed, so that its `finally` can tell the truth about it."""

from pydantic import Field

from retinue.schemas.base import Mutable


class Effects(Mutable):
    acted: list[str] = Field(default_factory=list)
    """The names of the tools that are known to have acted."""
    unknown: dict[str, list[str]] = Field(default_factory=dict)
    """For each tool, the paths of the steps whose call of it may or may not have acted."""

    def note(self, tool: str, path: str, acted: bool | None) -> None:
        others = [other for other in self.unknown.pop(tool, ()) if other != path]
        if paths := [*others, path] if acted is None else others:
            self.unknown[tool] = paths
        if acted:
            self.acted = sorted({*self.acted, tool})

    def add(self, other: "Effects") -> None:
        self.acted = sorted({*self.acted, *other.acted})
        for tool, paths in other.unknown.items():
            self.unknown[tool] = sorted({*self.unknown.get(tool, ()), *paths})

    @property
    def for_outcome(self) -> dict[str, list[str]]:
        return {"acted": self.acted, "in_doubt": sorted(self.unknown)}
