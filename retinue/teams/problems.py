"""Mistakes in a team, each at its file and line."""

from dataclasses import dataclass

from retinue.schemas.errors import RetinueError


@dataclass(frozen=True)
class Problem:
    file: str
    line: int
    problem: str
    remedy: str
    warning: bool = False

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {'warning: ' if self.warning else ''}{self.problem}; {self.remedy}"


class TeamError(RetinueError):
    """The team is broken, and nothing was run."""

    def __init__(self, *problems: Problem) -> None:
        self.problems = sorted(dict.fromkeys(problems), key=lambda problem: (problem.file, problem.line))
        super().__init__("\n".join(map(str, self.problems)))
