"""A class is said to lose a field exactly when pydantic does not read back what it has written."""

import dataclasses
from itertools import product

import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, ConfigDict, Field, RootModel, SecretStr, create_model
from typing_extensions import TypeAliasType, TypedDict

from retinue.schemas.values.round_trip import has_secret, lost_field, lost_field_in

READ = [None, "count", "n", AliasPath("n"), AliasPath("a", "n"), AliasChoices("m", "n"), AliasChoices("m")]
CONFIGS = [{}, {"validate_by_name": True}, {"validate_by_name": True, "validate_by_alias": False}]


def test_it_agrees_with_pydantic_on_every_combination_of_aliases():
    for read, written, exclude, config in product(READ, [None, "n"], [None, True], CONFIGS):
        field = Field(0, validation_alias=read, serialization_alias=written, exclude=exclude)
        kind = create_model("Line", __config__=ConfigDict(**config), count=(int, field))
        back = kind.model_validate_json(
            kind.model_construct({"count"}).model_copy(update={"count": 3}).model_dump_json(by_alias=True)
        )
        assert bool(lost_field(kind)) == (back.count != 3), (read, written, exclude, config)


class Line(pydantic.BaseModel):
    count: int = Field(1, serialization_alias="quantity")


class Typed(TypedDict):
    line: Line


@dataclasses.dataclass
class Plain:
    fields: Line | SecretStr


class Tree(pydantic.BaseModel):
    default: list["Tree"] | Line
    type: str = "model"


@pytest.mark.parametrize(
    "annotation",
    [int | Line, dict[str, Line], Typed, Plain, Tree, RootModel[Line], TypeAliasType("Lines", list[Line])],
)
def test_the_field_is_found_inside_any_other_type(annotation):
    assert lost_field(annotation).startswith("`Line.count` is written to JSON as `quantity`")


def test_instances_and_secrets_are_found_inside_a_dataclass():
    assert "`Line.count`" in lost_field_in({"a": [Plain(Line())]})
    assert (has_secret([Plain(SecretStr("x"))]), has_secret([Plain(Line())])) == (True, False)
