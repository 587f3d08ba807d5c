"""Classifies the cause of a failure, which decides the remedy."""

import re

from retinue.schemas.payloads.calls import Fault
from retinue.schemas.team_file.triage import Cause

_SORRY = r"(?:(?:i'?m |i am )?(?:so |very )?sorry|i apologi[sz]e|unfortunately)[,.]? (?:but )?"
_REFUSES = re.compile(
    rf"(?:{_SORRY})?i(?: can'?t| cannot| won'?t| will not|(?:'m| am) (?:not able|unable) to) "
    r"(?:help|assist|comply|fulfill?|continue)(?: you)?(?: with)?(?: (?:that|this|your)(?: request)?)?[.!]?"
    r"|(?:[很非常]*抱歉|对不起)?[，,。]?\s*(?:但是?)?我(?:无法|不能)(?:帮助?|协助|回答|满足|处理)[你您]?(?:完成|处理)?"
    r"(?:这个|该|此|的)?(?:请求|问题|要求)?[。.！]?"
)
_ASKS = re.compile(
    r"\b(?:i need|need) (?:more|further|additional) (?:information|details|context)"
    r"|\b(?:please|could you|can you)(?: please)? (?:provide|clarify|specify|tell me|confirm)\b"
    r"|\bnot enough information\b|请提供|请问|请告诉|需要更多|信息不足"
)


def is_refusal(text: str) -> bool:
    """Whether the whole reply is a refusal. "Sorry, I can't find that order" is an answer."""
    return len(text) < 200 and bool(_REFUSES.fullmatch(text.strip().lower().replace("’", "'")))


def asks_for_information(text: str) -> bool:
    """Whether a reply that was refused as an answer is asking for more information."""
    return len(text) < 2000 and "{" not in text and bool(_ASKS.search(text.lower()))


def cause_of(fault: Fault) -> Cause:
    return "transient" if fault.kind in ("transient", "timeout", "lost") else "beyond_model"
