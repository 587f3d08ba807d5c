"""The tools of the support team. Put your own articles in help/: a title, then the answer."""

import re

from pydantic import BaseModel

from retinue import Hit, ToolError, tool

MOST_QUESTIONS = 20
# Articles that score this far below the best one are not worth showing to the model.
SCORE_MARGIN = 0.06
KNOWN_SUBJECT = 0.33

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


class Question(BaseModel):
    text: str
    articles: dict[str, str]
    scores: dict[str, float]
    excerpts: str


class Pick(BaseModel):
    article: str


@tool("ticket.split", effect="read")
def split(ticket: str) -> list[str]:
    """The sentences of a ticket, without its greetings."""
    parts = re.split(r"(?<=[.?!])\s+|(?<=[。？！])|\n\s*\n|\n(?=\s*(?:[-*•]|\d+[.)])\s)", ticket)
    sentences = [re.sub(r"^([-*•]|\d+[.)])( |$)", "", " ".join(part.split())) for part in parts]
    sentences = [text for text in sentences if re.search(r"\w", text) and not PLEASANTRY.fullmatch(text)]
    if not 0 < len(sentences) <= 200:
        raise ToolError("a ticket needs between 1 and 200 sentences")
    return list(dict.fromkeys(sentences))


@tool("help.shortlist", effect="read")
def shortlist(sentences: list[str], hits: list[list[Hit]]) -> list[Question]:
    """The questions and requests among the sentences, each with the articles that may answer it."""
    found = [question(text, its_hits) for text, its_hits in zip(sentences, hits, strict=True)]
    # A sentence that asks nothing may still be a request. It is kept if the help centre knows the subject.
    asked = [
        candidate
        for candidate in found
        if ASKS.search(candidate.text) or max(candidate.scores.values(), default=0) >= KNOWN_SUBJECT
    ]
    if len(asked or found) > MOST_QUESTIONS:
        raise ToolError(f"a ticket may have up to {MOST_QUESTIONS} questions")
    return asked or found


def question(text: str, hits: list[Hit]) -> Question:
    close = {hit.heading or hit.key: hit for hit in hits if hit.score >= hits[0].score - SCORE_MARGIN}
    articles = {title: " ".join(re.sub(r"^#.*", "", hit.text).split()) for title, hit in close.items()}
    return Question(
        text=text,
        articles=articles,
        scores={title: hit.score for title, hit in close.items()},
        excerpts="\n".join(f"{title}: {body}" for title, body in articles.items()),
    )


@tool("reply.compose", effect="read")
def compose(questions: list[Question], picks: list[Pick | None]) -> str:
    """A reply that covers every question."""
    lines = ["Thanks for writing to us."]
    for number, (asked, pick) in enumerate(zip(questions, picks, strict=True), 1):
        answer = "We could not answer this from our help centre, so it needs a person."
        if pick:
            answer = f"{asked.articles[pick.article]} (From “{pick.article}”.)"
        lines.append(f"{number}. {asked.text}\n   {answer}")
    if open_questions := [str(number) for number, pick in enumerate(picks, 1) if pick is None]:
        lines.append(f"Needs a person: question {', '.join(open_questions)}.")
    return "\n\n".join(lines)
