"""Collects mistakes, so that one run of `check` shows them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from retinue.schemas.base import Location, Mistake


@dataclass
class Report:
    errors: list[tuple[Location, Mistake]] = field(default_factory=list)
    warnings: list[tuple[Location, Mistake]] = field(default_factory=list)

    def error(self, at: Location, problem: str, remedy: str) -> None:
        self.errors.append((at, Mistake(problem, remedy)))

    def warn(self, at: Location, problem: str, remedy: str) -> None:
        self.warnings.append((at, Mistake(problem, remedy)))

    @contextmanager
    def catching(self, at: Location) -> Iterator[None]:
        """Record a `Mistake` raised inside, and go on after the block."""
        try:
            yield
        except Mistake as mistake:
            self.errors.append((at, mistake))
