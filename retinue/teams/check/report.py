"""Collects mistakes, so that one run of `check` shows them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from retinue.schemas.base import Location, Mistake
from retinue.schemas.team_file.team import Advice


def advice(problem: str, remedy: str, name: Advice) -> Mistake:
    return Mistake(problem, f"{remedy}, or write `silence: [{name}]`")


@dataclass
class Report:
    silenced: list[Advice]
    errors: list[tuple[Location, Mistake]] = field(default_factory=list)
    warnings: list[tuple[Location, Mistake]] = field(default_factory=list)

    def error(self, at: Location, problem: str, remedy: str) -> None:
        self.errors.append((at, Mistake(problem, remedy)))

    def warn(self, at: Location, problem: str, remedy: str, name: Advice) -> None:
        if name not in self.silenced:
            self.warnings.append((at, advice(problem, remedy, name)))

    @contextmanager
    def catching(self, at: Location) -> Iterator[None]:
        """Record a `Mistake` raised inside, and go on after the block."""
        try:
            yield
        except Mistake as mistake:
            self.errors.append((at, mistake))
