from retinue import ToolContext, tool


@tool(effect="read")
def statement() -> str:
    """Too long to travel inline."""
    return "a line of the statement\n" * 4000


@tool(effect="read", cache="1h")
def rates() -> dict[str, float]:
    return {"EUR": 1.1}


@tool(effect="write", timeout="30s")
def pay(context: ToolContext, card: str, amount: float) -> str:
    if amount == 13:
        raise OSError("the line went dead")
    return f"paid {amount} for {context.trace_id}"


@tool(effect="idempotent")
def tell(status: str, acted: list[str], in_doubt: list[str]) -> str:
    return f"{status}: {acted} acted, and {in_doubt} may have"
