"""The shape of each filter's result, and the type errors of filters and tests."""

import inspect
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import NoneType
from typing import Any

from jinja2 import nodes

from retinue.schemas.errors import suggest
from retinue.teams.expressions.guards import PRESENT, guards_if, narrowed
from retinue.teams.expressions.library import ABSENCE_TESTS, FILTERS, SELECTING_FILTERS, TESTS, expect
from retinue.teams.expressions.operations import TypeFault, describe, read_field, result_types
from retinue.teams.expressions.shapes import ANYTHING, TEXT, Shape, list_of, shape_of_types

_ORDERING = ("max", "min", "sort")


def indexed(owner: Shape) -> Shape:
    """An item of a list, or a character of a text."""
    return owner.any_item() | TEXT if str in owner.types else owner.any_item()


def iterated(owner: Shape) -> Shape:
    """An item of a list, or a key of a mapping."""
    return owner.any_item() | TEXT if dict in owner.types else owner.any_item()


def rearranged(owner: Shape, types: Sequence[type]) -> Shape:
    """A list or a text that is made of another's items."""
    return ANYTHING if object in owner.types else owner.retyped(types)


@dataclass(frozen=True)
class Application:
    """A filter or a test, with the shapes that it is given."""

    name: str
    subject: Shape
    arguments: Sequence[Shape]
    keywords: Mapping[str, Shape]
    described: str
    """What messages call the subject's items."""
    faults: list[TypeFault]

    def check_test(self) -> None:
        self._result_types(TESTS[self.name])

    def shape_of_filter(self) -> Shape:
        name, subject = self.name, self.subject
        given = inspect.signature(FILTERS[name]).bind(subject, *self.arguments, **self.keywords).arguments
        if name == "default":
            fallback: Shape = given.get("fallback", TEXT)
            return subject.only(PRESENT) | fallback
        if name in SELECTING_FILTERS:
            return self._selected(given)
        types = self._result_types(FILTERS[name])
        picked = self._picked(given.get("attribute"), may_lack="default" in given)
        if name in _ORDERING:
            # A list of one item is in order, whatever the item is.
            unordered: list[TypeFault] = []
            result_types(f"`{name}`", operator.lt, [picked, picked], unordered)
            if unordered:
                problem = f"`{name}` may be given items that cannot be ordered: {describe(picked.variants)}"
                remedy = "give it only numbers or only texts, or name such a field with `attribute`"
                self.faults.append(TypeFault(problem, remedy, is_certain=False))
        match name:
            case "first" | "last":
                return indexed(subject)
            case "max" | "min":
                return subject.any_item()
            case "reverse" | "sort" | "unique":
                return rearranged(subject, types)
            case "list":
                return subject if subject.kind == "a list" else list_of(iterated(subject)).loosened()
            case "items":
                return list_of(list_of(ANYTHING)).loosened()
            case "map":
                return list_of(picked | given["default"].loosened() if "default" in given else picked)
            case "split":
                return list_of(TEXT)
            case "sum":
                types += result_types("`sum`", lambda item: FILTERS["sum"]([item]), [picked], self.faults)
        return shape_of_types(*types)

    def _result_types(self, function: Any) -> list[type]:
        count = 1 + len(self.arguments)

        def call(*values: Any) -> Any:
            return function(*values[:count], **dict(zip(self.keywords, values[count:], strict=True)))

        operands = [self.subject, *self.arguments, *self.keywords.values()]
        return result_types(f"`{self.name}`", call if self.keywords else function, operands, self.faults)

    def _picked(self, attribute: Shape | None, *, may_lack: bool) -> Shape:
        """What the filter reads of each item. Unlike `item.field`, it fails where an optional field is left out."""
        picked = self.subject.any_item()
        if attribute is None or attribute.kind == "none":
            return picked
        result_types("`attribute`", lambda path: expect(path, str, NoneType), [attribute], self.faults)
        if not isinstance(attribute.constant, str):
            return ANYTHING
        for key in attribute.constant.split("."):
            owner = replace(picked, partial=picked.uncertain_fields)
            picked = read_field(owner, key, self.described, [] if may_lack else self.faults)
        return picked

    def _selected(self, given: Mapping[str, Any]) -> Shape:
        attribute = given.get("attribute")
        if self.name.endswith("attr"):
            test, arguments = given.get("test"), given.get("arguments", ())
        else:
            test, *arguments = given.get("test", [None])
        result_types(f"`{self.name}`", FILTERS["select"], [self.subject], self.faults)
        test = None if test is None or test.kind == "none" else test
        name = test and test.constant
        picked = self._picked(attribute, may_lack=name in (None, *ABSENCE_TESTS))
        if name in TESTS:
            # No test takes two arguments, so further ones would show nothing new.
            replace(self, name=name, subject=picked, arguments=arguments[:2], keywords={}).check_test()
        elif name is not None:
            self.faults.append(
                TypeFault(f"unknown test `{name}`", suggest(str(name), TESTS), is_certain=True)
            )

        item = self.subject.any_item()
        keys = attribute.constant if attribute else ""
        if isinstance(keys, str) and (test is None or name in TESTS):
            tested: nodes.Expr = nodes.Name("item", "load")
            for key in filter(None, keys.split(".")):
                tested = nodes.Getattr(tested, key, "load")
            condition = nodes.Test(tested, name, [], [], None, None) if test else tested
            item = narrowed(item, "item", guards_if(condition, self.name.startswith("select")))
        if self.name != "rejectattr":
            item = replace(item, absent="")
        return replace(rearranged(self.subject, [list]), item=item)
