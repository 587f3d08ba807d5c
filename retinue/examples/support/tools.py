"""The tools of the support team. Put your own articles in help/: a title, then the answer."""

import re
from functools import cache
from pathlib import Path

from pydantic import BaseModel

from retinue import ToolError, embed, tool

MOST_QUESTIONS = 20
# Articles that score this far below the best one are not worth showing to the model.
SCORE_MARGIN = 0.06

ASKS = re.compile(
    r"\?|？|^(how|what|where|when|why|can|could|do|does|is|are|please|help)\b"
    r"|\b(i|we)('d| would)? (want|need|like|wish|forgot|lost|was|were|can't|cannot)\b"
    r"|\b(not|never|error|broken|fails?|failed|wrong|twice)\b|n['’]t\b",
    re.IGNORECASE,
)
PLEASANTRY = re.compile(
    r"(hi|hello|hey|dear|thanks|thank you|cheers|regards|best|please help|(can|could) you help|how are you)"
    r"\b(\W+\w+){0,3}\W*",
    re.IGNORECASE,
)


class Search(BaseModel):
    scores: dict[str, float]
    excerpts: str


class Pick(BaseModel):
    article: str


@cache
def articles() -> dict[str, str]:
    """The text of each article, by title."""
    pages = (file.read_text(encoding="utf-8-sig") for file in sorted(Path(__file__).parent.glob("help/*.md")))
    parts = (page.strip().partition("\n") for page in pages if page.strip())
    return {title.strip().lstrip("#").strip(): " ".join(body.split()) for title, _, body in parts}


@cache
def index() -> list[tuple[str, list[float]]]:
    """A vector for each title and each sentence, since a question is usually about one of them."""
    passages = [
        (title, passage)
        for title, body in articles().items()
        for passage in [title, *(f"{title}. {sentence}" for sentence in re.split(r"(?<=\.) ", body))]
    ]
    return list(zip((title for title, _ in passages), embed(text for _, text in passages), strict=True))


@tool("ticket.split", effect="read")
def split(ticket: str) -> list[str]:
    """The questions and requests in a ticket."""
    parts = re.split(r"(?<=[.?!])\s+|(?<=[。？！])|\n\s*\n|\n(?=\s*(?:[-*•]|\d+[.)])\s)", ticket)
    sentences = [re.sub(r"^([-*•]|\d+[.)])( |$)", "", " ".join(part.split())) for part in parts]
    sentences = [text for text in sentences if re.search(r"\w", text) and not PLEASANTRY.fullmatch(text)]
    # A sentence that asks nothing may still be a request. It is kept if the help centre knows the subject.
    questions = [text for text in sentences[:200] if ASKS.search(text) or best_score(text) >= 0.42]
    questions = list(dict.fromkeys(questions or sentences))
    if not 0 < len(questions) <= MOST_QUESTIONS or len(sentences) > 200:
        raise ToolError(f"a ticket needs between 1 and {MOST_QUESTIONS} questions, in up to 200 sentences")
    return questions


def scores_for(text: str) -> dict[str, float]:
    """Each article's best cosine with the text, the highest first."""
    [wanted] = embed([text])
    cosines = [(sum(a * b for a, b in zip(wanted, vector, strict=True)), title) for title, vector in index()]
    scores: dict[str, float] = {}
    for cosine, title in sorted(cosines, reverse=True):
        scores.setdefault(title, round(cosine, 3))
    return scores


def best_score(text: str) -> float:
    return max(scores_for(text).values())


@tool("help.search", effect="read")
def search(question: str) -> Search:
    """Up to three articles that may answer a question."""
    ranked = list(scores_for(question).items())[:3]
    scores = {title: score for title, score in ranked if score >= ranked[0][1] - SCORE_MARGIN}
    return Search(scores=scores, excerpts="\n".join(f"{title}: {articles()[title]}" for title in scores))


@tool("reply.compose", effect="read")
def compose(questions: list[str], picks: list[Pick | None]) -> str:
    """A reply that covers every question."""
    answers = [
        f"{articles()[pick.article]} (From “{pick.article}”.)"
        if pick
        else "We could not answer this from our help centre, so it needs a person."
        for pick in picks
    ]
    pairs = enumerate(zip(questions, answers, strict=True), 1)
    lines = [
        "Thanks for writing to us.",
        *(f"{n}. {question}\n   {answer}" for n, (question, answer) in pairs),
    ]
    if open_questions := [str(number) for number, pick in enumerate(picks, 1) if pick is None]:
        lines.append(f"Needs a person: question {', '.join(open_questions)}.")
    return "\n\n".join(lines)
