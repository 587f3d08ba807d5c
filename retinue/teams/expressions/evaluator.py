"""Evaluates templates over JSON, counting the work."""

import math
import operator
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import orjson
from jinja2 import nodes

from retinue.schemas.base import Template
from retinue.schemas.errors import Failure, clip, suggest
from retinue.schemas.values.value import as_text
from retinue.teams.expressions import library
from retinue.teams.expressions.library import expect, kind_of
from retinue.teams.expressions.syntax import bare, is_template, parse, spelling

WORK_LIMIT = 1_000_000
"""One unit is a node of the tree, an item of a list, or 64 bytes of data handled."""

_BYTES_PER_UNIT = 64
_CONSTANT_TIME = ("count", "default", "first", "last", "length")
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
}


class TooMuchWork(Failure):
    def __init__(self, source: str, limit: int) -> None:
        super().__init__(
            "expression_error",
            f"`{clip(bare(source), 200)}` takes more than {limit:,} units of work, which is the limit; "
            "move it into a tool",
        )


class _Missing(ValueError):
    """A field that is absent. Only `default` and the tests of absence accept it."""


class Evaluator:
    def __init__(
        self, names: Mapping[str, Any], optional_fields: Collection[str] = (), work_limit: int = WORK_LIMIT
    ) -> None:
        self.work = 0
        self._names = ChainMap(dict(names))
        self._optional_fields = optional_fields
        self._work_limit = work_limit
        self._source = ""

    def evaluate(self, template: Template) -> Any:
        """Fill in a template. The names' values are data, and are never evaluated as templates themselves."""
        if isinstance(template, dict):
            return {key: self._charge_for(self.evaluate(part)) for key, part in template.items()}
        if isinstance(template, list):
            return [self._charge_for(self.evaluate(part)) for part in template]
        if not (isinstance(template, str) and is_template(template)):
            return template
        self._source = template
        try:
            return self._value(parse(template))
        except (ValueError, TypeError, ArithmeticError) as error:
            raise Failure("expression_error", f"in `{clip(bare(template), 200)}`: {error}") from None

    def _charge(self, units: int) -> None:
        self.work += units
        if self.work > self._work_limit:
            raise TooMuchWork(self._source, self._work_limit)

    def _charge_for(self, value: Any) -> Any:
        """Charge for a value that is about to be copied, compared or searched."""
        self._charge(_weight(value))
        return value

    def _value(self, node: nodes.Node) -> Any:
        self._charge(1)
        match node:
            case nodes.Const(value=value):
                return _check_range(value)
            case nodes.Name(name=name):
                if name not in self._names:
                    raise ValueError(f"unknown name `{name}`")
                return self._names[name]
            case nodes.Getattr(node=owner, attr=key):
                return self._lookup(owner, key)
            case nodes.Getitem(node=owner, arg=nodes.Slice(start=start, stop=stop, step=step)):
                bounds = (part and self._value(part) for part in (start, stop, step))
                return self._charge_for(expect(self._value(owner), list, str)[slice(*bounds)])
            case nodes.Getitem(node=owner, arg=key):
                return self._lookup(owner, self._value(key))
            case nodes.List(items=items) | nodes.Tuple(items=items):
                return [self._charged_value(item) for item in items]
            case nodes.Dict(items=pairs):
                return {
                    expect(self._charged_value(pair.key), str): self._charged_value(pair.value)
                    for pair in pairs
                }
            case nodes.And(left=left, right=right):
                return self._value(left) and self._value(right)
            case nodes.Or(left=left, right=right):
                return self._value(left) or self._value(right)
            case nodes.Not(node=operand):
                return not self._value(operand)
            case nodes.UnaryExpr(node=operand, operator=sign):
                return _check_range(_ARITHMETIC[sign](0, expect(self._value(operand), int, float)))
            case nodes.BinExpr(left=left, right=right, operator=sign):
                return calculate(sign, self._charged_value(left), self._charged_value(right))
            case nodes.CondExpr(test=test, expr1=then, expr2=otherwise):
                chosen = then if self._value(test) else otherwise
                return "" if chosen is None else self._value(chosen)
            case nodes.Compare():
                return self._compare(node)
            case nodes.Filter() | nodes.Test():
                return self._apply(node)
            case nodes.Call(args=bounds_of_range):
                numbers = range(*(expect(self._value(bound), int) for bound in bounds_of_range))
                self._charge(len(numbers))
                return list(numbers)
            case nodes.Concat(nodes=parts):
                return _join([as_text(self._charged_value(part)) for part in parts])
            case nodes.Template(body=body):
                return _join(list(self._texts(body)))
        raise AssertionError(f"the parser let {type(node).__name__} through")

    def _charged_value(self, node: nodes.Node) -> Any:
        return self._charge_for(self._value(node))

    def _lookup(self, owner_node: nodes.Node, key: Any) -> Any:
        owner = self._value(owner_node)
        if isinstance(owner, dict) and isinstance(key, str):
            if key in owner or key in self._optional_fields:
                return owner.get(key)
            hint = f"; {suggest(key, list(owner)[:50])}" if owner else ""
            raise _Missing(f"`{spelling(owner_node) or 'it'}` has no field `{key}`{hint}")
        if isinstance(owner, list | str) and type(key) is int and -len(owner) <= key < len(owner):
            return owner[key]
        part = f"field `{key}`" if isinstance(key, str) else f"item {as_text(key)}"
        raise _Missing(f"`{spelling(owner_node) or 'it'}` is {kind_of(owner)}, with no {part}")

    def _compare(self, node: nodes.Compare) -> bool:
        left = self._charged_value(node.expr)
        for operand in node.ops:
            right = self._charged_value(operand.expr)
            try:
                if not library.COMPARISONS[operand.op](left, right):
                    return False
            except TypeError:
                raise ValueError(f"cannot compare {kind_of(left)} with {kind_of(right)}") from None
            left = right
        return True

    def _apply(self, node: nodes.Filter | nodes.Test) -> Any:
        assert node.node is not None
        try:
            subject = self._value(node.node)
        except _Missing:
            if node.name not in ("default", *library.ABSENCE_TESTS):
                raise
            subject = None
        arguments = [self._charged_value(argument) for argument in node.args]
        keywords = {str(keyword.key): self._charged_value(keyword.value) for keyword in node.kwargs}
        if node.name not in (*_CONSTANT_TIME, *library.ABSENCE_TESTS):
            self._charge_for(subject)
        if node.name in library.SELECTING_FILTERS and isinstance(subject, list):
            self._charge(len(subject) * _weight(arguments))
        function = (library.FILTERS if isinstance(node, nodes.Filter) else library.TESTS)[node.name]
        try:
            result = _check_range(function(subject, *arguments, **keywords))
        except (ValueError, TypeError) as error:
            raise ValueError(f"`{node.name}`: {clip(str(error), 200)}") from None
        return result if node.name in _CONSTANT_TIME else self._charge_for(result)

    def _texts(self, body: Sequence[nodes.Node]) -> Iterator[str]:
        for node in body:
            self._charge(1)
            match node:
                case nodes.Output(nodes=parts):
                    yield from self._texts(parts)
                case nodes.TemplateData(data=text):
                    yield self._charge_for(text)
                case nodes.If():
                    chosen = next((case for case in (node, *node.elif_) if self._value(case.test)), None)
                    yield from self._texts(node.else_ if chosen is None else chosen.body)
                case nodes.For():
                    yield from self._loop(node)
                case _:
                    yield as_text(self._charged_value(node))

    def _loop(self, node: nodes.For) -> Iterator[str]:
        items = expect(self._value(node.iter), list, dict)
        outer = self._names
        rounds = []
        for item in items:
            self._charge(1)
            self._names = outer.new_child(_unpack(node.target, item))
            if node.test is None or self._value(node.test):
                rounds.append(self._names)
        for index, self._names in enumerate(rounds):
            ends = {"first": index == 0, "last": index == len(rounds) - 1}
            self._names["loop"] = {"index": index + 1, "index0": index, "length": len(rounds), **ends}
            yield from self._texts(node.body)
        self._names = outer
        if not rounds:
            yield from self._texts(node.else_)


def _weight(value: Any) -> int:
    if isinstance(value, dict | list):
        return len(value) + len(orjson.dumps(value)) // _BYTES_PER_UNIT
    return len(value) // _BYTES_PER_UNIT if isinstance(value, str) else 0


def _check_range(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("the result is not a finite number")
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ValueError("the number does not fit 64 bits")
    return value


def calculate(sign: str, left: Any, right: Any) -> Any:
    if sign == "+" and isinstance(left, str | list):
        return left + expect(right, type(left))
    return _check_range(_ARITHMETIC[sign](expect(left, int, float), expect(right, int, float)))


def _join(texts: list[str]) -> str:
    library.check_length(sum(map(len, texts)))
    return "".join(texts)


def _unpack(target: nodes.Node, item: Any) -> dict[str, Any]:
    if isinstance(target, nodes.Name):
        return {target.name: item}
    names = [name.name for name in target.find_all(nodes.Name)]
    return dict(zip(names, expect(item, list), strict=True))
