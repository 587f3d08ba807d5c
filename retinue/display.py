"""Formatting that the terminal and the pages share."""

import re

ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control characters, and those that reverse the direction of text."""


def usd(amount: float | None) -> str:
    if amount is None:
        return "unpriced"
    return f"${amount:,.2f}" if amount >= 1 or amount == round(amount, 2) else f"${amount:.6f}"
