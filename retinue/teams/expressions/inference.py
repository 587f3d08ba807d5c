"""Infers the shape of a template's result, and finds the names and fields that it gets wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_

from jinja2 import nodes

from retinue.schemas.base import Location, Mistake, Template
from retinue.schemas.errors import suggest
from retinue.teams import patterns
from retinue.teams.expressions.library import ABSENCE_TESTS
from retinue.teams.expressions.shapes import (
    ANYTHING,
    BOOLEAN,
    NUMBER,
    TEXT,
    Shape,
    list_of,
    mapping_of,
    shape_of_constant,
)
from retinue.teams.expressions.syntax import is_template, parse, spelling

_RESULT_SHAPES = {
    **dict.fromkeys(["abs", "count", "float", "int", "length", "round", "sum"], NUMBER),
    **dict.fromkeys(["capitalize", "join", "lower", "replace", "string", "tojson"], TEXT),
    **dict.fromkeys(["trim", "truncate", "upper"], TEXT),
    "split": list_of(TEXT),
}
_KEEPS_ITEMS = ("reject", "rejectattr", "reverse", "select", "selectattr", "sort", "unique")
_PICKS_ONE = ("first", "last", "max", "min")
_TAKES_NONE = ("default", "string", "tojson")
_LOOP = mapping_of(dict.fromkeys(["index", "index0", "length"], NUMBER) | {"first": BOOLEAN, "last": BOOLEAN})


@dataclass(frozen=True)
class Context:
    """What an expression can see at one place in a flow."""

    names: Mapping[str, Shape]
    hidden: Mapping[str, str] = field(default_factory=dict)
    """Steps that exist and cannot be read from here, each with the reason."""
    guarded: frozenset[str] = frozenset()
    """Paths, such as `a.b`, that a condition has shown not to be none."""

    def with_names(self, **names: Shape) -> "Context":
        guarded = frozenset(path for path in self.guarded if _root(path) not in names)
        return replace(self, names={**self.names, **names}, guarded=guarded)

    def assuming(self, condition: str | nodes.Node | None, holds: bool = True) -> "Context":
        """This context where a condition is known to hold, or not to."""
        try:
            tree = parse(condition) if isinstance(condition, str) else condition
        except Mistake:
            return self
        return self if tree is None else replace(self, guarded=self.guarded | _present_if(tree, holds))


def infer(template: Template, context: Context, at: Location = ()) -> Shape:
    """The shape of a template's result. Raises the first `Mistake` in it."""
    if isinstance(template, dict):
        return mapping_of({key: infer(part, context, (*at, key)) for key, part in template.items()})
    if isinstance(template, list):
        return _list_of_any([infer(part, context, (*at, index)) for index, part in enumerate(template)])
    if not (isinstance(template, str) and is_template(template)):
        return shape_of_constant(template)
    try:
        return _shape(parse(template), context)
    except Mistake as mistake:
        raise Mistake(mistake.problem, mistake.remedy, at) from None


def _root(path: str) -> str:
    return path.replace("[", ".").partition(".")[0]


def _list_of_any(items: Sequence[Shape]) -> Shape:
    return list_of(reduce(or_, items) if items else ANYTHING)


def _present_if(node: nodes.Node, holds: bool) -> frozenset[str]:
    match node:
        case nodes.Not(node=inner):
            return _present_if(inner, not holds)
        case nodes.And(left=left, right=right) | nodes.Or(left=left, right=right):
            sides = _present_if(left, holds), _present_if(right, holds)
            return sides[0] | sides[1] if isinstance(node, nodes.And) == holds else sides[0] & sides[1]
        case nodes.Test(name=name, node=inner) if name in ABSENCE_TESTS:
            return _present_if(inner, True) if (name == "defined") == holds else frozenset()
        case nodes.Compare(
            expr=inner, ops=[nodes.Operand(op="eq" | "ne" as op, expr=nodes.Const(value=None))]
        ):
            return _present_if(inner, True) if (op == "ne") == holds else frozenset()
        case nodes.Compare(
            expr=inner, ops=[nodes.Operand(op="eq" | "ne" as op, expr=nodes.Const(value=text))]
        ):
            # An envelope has an error exactly when it has failed, and data when it has succeeded.
            if spelling(inner) == "outcome.status" and (op == "eq") == holds:
                return frozenset({"failed": ["outcome.error"], "success": ["outcome.data"]}.get(text, []))
        case nodes.Name() | nodes.Getattr() | nodes.Getitem() if holds and (path := spelling(node)):
            return frozenset([path]) | (
                frozenset() if isinstance(node, nodes.Name) else _present_if(node.node, True)
            )
    return frozenset()


def _shape(node: nodes.Node, context: Context, allow_none: bool = False) -> Shape:
    """The shape of a node.

    `allow_none` is for the subject of `default` and `is defined`, which may read through none.
    """
    shape = _unguarded_shape(node, context, allow_none)
    return replace(shape, absent="") if shape.absent and spelling(node) in context.guarded else shape


def _required_shape(node: nodes.Node, context: Context) -> Shape:
    shape = _shape(node, context)
    if shape.absent and (path := spelling(node)):
        raise Mistake(
            f"`{path}` may be none here, because {shape.absent}",
            f"guard it with `when: {path}`, `{path} and …` or `| default(…)`",
        )
    return shape


def _unguarded_shape(node: nodes.Node, context: Context, allow_none: bool) -> Shape:
    match node:
        case nodes.Const(value=value):
            return shape_of_constant(value)
        case nodes.Name(name=name):
            return _shape_of_name(name, context)
        case nodes.Getattr(node=owner) | nodes.Getitem(node=owner):
            shape = _shape(owner, context, allow_none) if allow_none else _required_shape(owner, context)
            return _shape_of_part(node, shape, context)
        case nodes.List(items=items) | nodes.Tuple(items=items):
            return _list_of_any([_shape(item, context) for item in items])
        case nodes.Dict(items=pairs):
            values = [(_shape(pair.key, context), _shape(pair.value, context))[1] for pair in pairs]
            keys = [pair.key.value for pair in pairs if isinstance(pair.key, nodes.Const)]
            return Shape(
                "a mapping", dict(zip(keys, values, strict=True)) if len(keys) == len(pairs) else None
            )
        case nodes.And(left=left, right=right):
            return _shape(left, context) | _shape(right, context.assuming(left))
        case nodes.Or(left=left, right=right):
            return replace(_shape(left, context), absent="") | _shape(right, context.assuming(left, False))
        case nodes.CondExpr(test=test, expr1=then, expr2=otherwise):
            _shape(test, context)
            other = TEXT if otherwise is None else _shape(otherwise, context.assuming(test, False))
            return _shape(then, context.assuming(test)) | other
        case nodes.Compare():
            _check_comparison(node, context)
            return BOOLEAN
        case nodes.Filter() | nodes.Test():
            return _shape_of_filter(node, context)
        case nodes.Call(args=bounds):
            for bound in bounds:
                _required_shape(bound, context)
            return list_of(NUMBER)
        case nodes.BinExpr(left=left, right=right):
            return _required_shape(left, context) | _required_shape(right, context)
        case nodes.If():
            for case in (node, *node.elif_):
                _shape(case.test, context)
                _check_all(case.body, context.assuming(case.test))
                context = context.assuming(case.test, False)
            _check_all(node.else_, context)
        case nodes.For():
            _check_loop(node, context)
        case _:
            _check_all(list(node.iter_child_nodes()), context)
    return BOOLEAN if isinstance(node, nodes.Not) else NUMBER if isinstance(node, nodes.UnaryExpr) else TEXT


def _check_all(body: Sequence[nodes.Node], context: Context) -> None:
    for node in body:
        _shape(node, context)


def _shape_of_name(name: str, context: Context) -> Shape:
    if name in context.names:
        return context.names[name]
    if name in context.hidden:
        raise Mistake(f"`{name}` cannot be read here", context.hidden[name])
    if name == "null":
        raise Mistake("unknown name `null`", "write `none`")
    if hyphenated := next((known for known in context.names if known.startswith(f"{name}-")), None):
        raise Mistake(f"`{hyphenated}` reads as a subtraction", "give that step an `id` without `-`")
    remedy = suggest(name, filter(str.isidentifier, context.names), f"write text as \"'{name}'\"")
    raise Mistake(f"unknown name `{name}`", remedy)


def _shape_of_part(node: nodes.Getattr | nodes.Getitem, owner: Shape, context: Context) -> Shape:
    described = spelling(node.node) or "it"
    match node:
        case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=str() as key)):
            return _field(owner, key, described)
        case nodes.Getitem(arg=index):
            _shape(index, context)
            return owner if isinstance(index, nodes.Slice) else owner.item or ANYTHING


def _field(owner: Shape, key: str, described: str) -> Shape:
    if owner.kind not in ("anything", "a mapping"):
        remedies = {
            "a list": f"take an item first, as in `{described}[0]`, or use a filter such as `| length`",
            "text": "if an agent gives it, give that agent an `output_schema`",
        }
        remedy = remedies.get(owner.kind, f"remove `.{key}`")
        raise Mistake(f"`{described}` is {owner.kind}, with no field `{key}`", remedy)
    if owner.fields is not None and key not in owner.fields:
        raise Mistake(f"`{described}` has no field `{key}`", suggest(key, owner.fields))
    return ANYTHING if owner.fields is None else owner.fields[key]


def _check_comparison(node: nodes.Compare, context: Context) -> None:
    left = node.expr
    for operand in node.ops:
        ordering = operand.op not in ("eq", "ne", "in", "notin")
        sides = [(_required_shape if ordering else _shape)(side, context) for side in (left, operand.expr)]
        if ordering and {sides[0].kind, sides[1].kind} == {"text", "a number"}:
            raise Mistake("this compares text with a number", "convert the text with `| float`")
        if operand.op in ("eq", "ne") and {sides[0].kind, sides[1].kind} == {"text", "true or false"}:
            raise Mistake("this compares text with true or false", "write `true` and `false` without quotes")
        literals = operand.expr.items if isinstance(operand.expr, nodes.List | nodes.Tuple) else []
        for literal in [operand.expr] if operand.op in ("eq", "ne") else literals:
            _check_choice(literal, sides[0], f"`{spelling(left) or 'it'}` is never")
        if operand.op in ("in", "notin") and sides[1].item:
            _check_choice(left, sides[1].item, f"`{spelling(operand.expr) or 'the list'}` never has")
        left = operand.expr


def _check_choice(literal: nodes.Expr, shape: Shape, never: str) -> None:
    value = literal.value if isinstance(literal, nodes.Const) else None
    if isinstance(value, str) and shape.choices and value not in shape.choices:
        raise Mistake(f"{never} `{value}`", suggest(value, map(str, shape.choices)))


def _shape_of_filter(node: nodes.Filter | nodes.Test, context: Context) -> Shape:
    assert node.node is not None
    if isinstance(node, nodes.Test) or node.name in _TAKES_NONE:
        subject = _shape(node.node, context, allow_none=node.name in ("default", *ABSENCE_TESTS))
    else:
        subject = _required_shape(node.node, context)
    arguments = [_shape(argument, context) for argument in (*node.args, *(kw.value for kw in node.kwargs))]
    first = node.args[0].value if node.args and isinstance(node.args[0], nodes.Const) else None
    if isinstance(node, nodes.Test):
        if node.name == "matching" and isinstance(first, str):
            patterns.compiled(first)
        return BOOLEAN

    item = subject.item or ANYTHING
    named = next((kw.value for kw in node.kwargs if kw.key == "attribute"), None)
    attribute = named.value if isinstance(named, nodes.Const) else first if "attr" in node.name else None
    picked = item if isinstance(attribute, str) else ANYTHING
    for key in attribute.split(".") if isinstance(attribute, str) else ():
        picked = _field(picked, key, f"{spelling(node.node) or 'the list'}[…]")

    if node.name == "default":
        return replace(subject, absent="") | (arguments[0] if arguments else TEXT)
    if node.name == "map":
        return list_of(picked)
    if node.name in ("select", "reject", "selectattr") and subject.item:
        return list_of(replace(item, absent=""))
    if node.name in _KEEPS_ITEMS or (node.name == "list" and subject.item):
        return subject
    return item if node.name in _PICKS_ONE else _RESULT_SHAPES.get(node.name, ANYTHING)


def _check_loop(node: nodes.For, context: Context) -> None:
    item = _required_shape(node.iter, context).item or ANYTHING
    if isinstance(node.target, nodes.Name):
        inner = context.with_names(**{node.target.name: item})
    else:
        inner = context.with_names(**{name.name: ANYTHING for name in node.target.find_all(nodes.Name)})
    if node.test is not None:
        _shape(node.test, inner)
    _check_all(node.body, inner.assuming(node.test).with_names(loop=_LOOP))
    _check_all(node.else_, context)
