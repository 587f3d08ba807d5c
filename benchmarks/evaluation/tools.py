import os

from pydantic import BaseModel

from retinue import Hit, tool

SCORE_MARGIN = 0.06


class Shortlist(BaseModel):
    scores: dict[str, float]
    best: float
    lead: float
    """Of the best intent over the next."""
    excerpts: str


@tool("intents.all", effect="read")
def intents() -> list[str]:
    return os.environ["BENCH_INTENTS"].split()


@tool("intents.shortlist", effect="read")
def shortlist(hits: list[Hit]) -> Shortlist:
    close: dict[str, Hit] = {}
    for hit in (hit for hit in hits if hit.score >= hits[0].score - SCORE_MARGIN):
        close.setdefault(hit.data["category"], hit)
    return Shortlist(
        scores={name: hit.score for name, hit in close.items()},
        best=hits[0].score,
        lead=hits[0].score - max((hit.score for hit in list(close.values())[1:]), default=0),
        excerpts="\n".join(f"{name}: {hit.text}" for name, hit in close.items()),
    )
