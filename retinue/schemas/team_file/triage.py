"""The causes and remedies of a failure, and what the team's `triage` agent is asked."""

from typing import Literal, get_args

Cause = Literal["transient", "missing_information", "beyond_model"]
Remedy = Literal["retry", "question", "fallback", "hold", "fail"]

TRIAGE_SCHEMA = {"cause": list(get_args(Cause)), "reason": "string", "question?": "string", "plan?": "string"}

TRIAGE_DUTY = (
    "Another agent has failed. Say why: `transient` if trying again would work; `missing_information` if a "
    "person has to answer a `question` first; otherwise `beyond_model`, with another `plan` if you see one."
)
