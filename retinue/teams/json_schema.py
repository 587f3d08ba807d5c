"""The JSON Schema of a team file, for editors. It checks only structure; `retinue check` also checks meaning."""

import ast
import inspect
import json
from itertools import pairwise

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import core_schema

from retinue.schemas.base import Section
from retinue.schemas.team_file.team import Team
from retinue.teams.tools.decorator import Untitled

FILE_NAME = "team.schema.json"


def team_schema() -> str:
    schema = Team.model_json_schema(schema_generator=_ForEditors)
    return json.dumps({"$schema": "http://json-schema.org/draft-07/schema#", **schema}, indent=2) + "\n"


class _ForEditors(Untitled):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        generated, section = super().model_schema(schema), schema["cls"]
        for name, text in _docstrings(section).items():
            generated["properties"][section.model_fields[name].alias or name]["description"] = text
        return generated


def _docstrings(section: type[BaseModel]) -> dict[str, str]:
    """The docstrings of a section's fields.

    Pydantic can collect them too, but would parse the source at every start.
    """
    found = {}
    for base in reversed(section.__mro__):
        if issubclass(base, Section):
            for node in ast.walk(ast.parse(inspect.getsource(base))):
                for statements in pairwise(node.body if isinstance(node, ast.ClassDef) else []):
                    match statements:
                        case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                            found[name] = text
    return found
