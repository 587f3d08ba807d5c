from retinue import tool


@tool(effect="write")
def charge(order: str) -> dict[str, str]:
    return {"id": f"charge-{order}"}


@tool(effect="idempotent")
def void(result: dict[str, str]) -> str:
    return f"voided {result['id']}"


@tool(effect="write")
def label(tracking: str) -> str:
    return f"printed {tracking}"
