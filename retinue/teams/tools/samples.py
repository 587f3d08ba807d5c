"""Makes up a result for a write that a dry run skips."""

from typing import Any

from retinue.schemas.team_file.fields import JsonSchema

_PLAIN = {"string": "done", "integer": 0, "number": 0, "boolean": True, "array": [], "null": None}
_LEVELS = 8


def sample_of(schema: JsonSchema) -> Any:
    """The simplest value of the right shape, so that later expressions find their fields."""

    def sample(part: Any, levels: int) -> Any:
        if not isinstance(part, dict) or levels == 0:
            return None
        if "$ref" in part:
            return sample(schema.get("$defs", {}).get(part["$ref"].rpartition("/")[2]), levels - 1)
        if "const" in part or "enum" in part:
            return part.get("enum", [part.get("const")])[0]
        if options := part.get("anyOf") or part.get("oneOf"):
            return sample(options[0], levels - 1)
        if part.get("type") == "object":
            return {name: sample(field, levels - 1) for name, field in part.get("properties", {}).items()}
        return _PLAIN.get(str(part.get("type")), "done")

    return sample(schema, _LEVELS)
