"""Infers the shape of a template's result, and finds the names, fields and types that it gets wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from jinja2 import nodes

from retinue.schemas.base import Location, Mistake, Template
from retinue.schemas.errors import clip, suggest
from retinue.teams import patterns
from retinue.teams.expressions.evaluator import calculate
from retinue.teams.expressions.filter_shapes import Application, indexed, iterated, rearranged
from retinue.teams.expressions.guards import Guards, both, guards_if, is_present, narrowed
from retinue.teams.expressions.library import ABSENCE_TESTS, COMPARISONS, SIGNS, expect
from retinue.teams.expressions.operations import TypeFault, read_field, result_types
from retinue.teams.expressions.secrets import secrets_in
from retinue.teams.expressions.shapes import (
    BOOLEAN,
    INTEGER,
    TEXT,
    Shape,
    list_of,
    mapping_of,
    open_mapping_of,
    shape_of_constant,
    shape_of_types,
    union,
)
from retinue.teams.expressions.syntax import bare, is_template, parse, spelling

_TAKES_NONE = ("default", "string", "tojson")
_LOOP = mapping_of(
    dict.fromkeys(["index", "index0", "length"], INTEGER) | {"first": BOOLEAN, "last": BOOLEAN}
)


@dataclass(frozen=True)
class Context:
    """What an expression can see at one place in a flow."""

    names: Mapping[str, Shape]
    hidden: Mapping[str, str] = field(default_factory=dict)
    """Steps that exist and cannot be read from here, each with the reason."""
    guards: Guards = field(default_factory=dict)
    allows_missing: bool = False
    """True in the subject of `default` and `is defined`, which may read what is not there."""
    faults: list[TypeFault] = field(default_factory=list)
    """Collects the type errors."""

    def with_names(self, **names: Shape) -> "Context":
        guards = {path: types for path, types in self.guards.items() if _root(path) not in names}
        return replace(self, names={**self.names, **names}, guards=guards)

    def assuming(self, condition: str | nodes.Node | None, holds: bool = True) -> "Context":
        """This context where a condition is known to hold, or not to."""
        try:
            tree = parse(condition) if isinstance(condition, str) else condition
        except Mistake:
            return self
        return self if tree is None else replace(self, guards=both(self.guards, guards_if(tree, holds)))


def infer(template: Template, context: Context, at: Location = ()) -> Shape:
    """The shape of a template's result. Adds its type errors to the context, and raises any other `Mistake`."""
    if isinstance(template, dict):
        return mapping_of({key: infer(part, context, (*at, key)) for key, part in template.items()})
    if isinstance(template, list):
        return list_of(union(infer(part, context, (*at, index)) for index, part in enumerate(template)))
    if not (isinstance(template, str) and is_template(template)):
        return shape_of_constant(template)
    faults: list[TypeFault] = []
    try:
        shape = _shape(tree := parse(template), replace(context, faults=faults))
    except Mistake as mistake:
        raise Mistake(mistake.problem, mistake.remedy, at) from None
    quoted = clip(" ".join(bare(template).split()), 80)
    context.faults.extend(
        replace(fault, problem=f"in `{quoted}`, {fault.problem}", at=at) for fault in faults
    )
    secrets = secrets_in(tree, {name: known.secrets for name, known in context.names.items()})
    return replace(shape, secrets=secrets)


def _root(path: str) -> str:
    return path.replace("[", ".").partition(".")[0]


def _shape(node: nodes.Node, context: Context) -> Shape:
    if is_present(path := spelling(node), context.guards):
        context = replace(context, allows_missing=True)
    return narrowed(_unguarded_shape(node, context), path, context.guards)


def _required_shape(node: nodes.Node, context: Context) -> Shape:
    shape = _shape(node, context)
    if shape.absent and (path := spelling(node)):
        raise Mistake(
            f"`{path}` may be none here, because {shape.absent}",
            f"guard it with `when: {path}`, `{path} and …` or `| default(…)`",
        )
    return shape


def _unguarded_shape(node: nodes.Node, context: Context) -> Shape:
    match node:
        case nodes.Const(value=value):
            return shape_of_constant(value)
        case nodes.Name(name=name):
            return _shape_of_name(name, context)
        case nodes.Getattr() | nodes.Getitem():
            return _shape_of_part(node, context)
        case nodes.List(items=items) | nodes.Tuple(items=items):
            return list_of(union(_shape(item, context) for item in items))
        case nodes.Dict(items=pairs):
            return _shape_of_mapping(pairs, context)
        case nodes.And(left=left, right=right):
            return _shape(left, context).falsy() | _shape(right, context.assuming(left))
        case nodes.Or(left=left, right=right):
            return _shape(left, context).truthy() | _shape(right, context.assuming(left, False))
        case nodes.Not(node=operand):
            _shape(operand, context)
            return BOOLEAN
        case nodes.CondExpr(test=test, expr1=then, expr2=otherwise):
            _shape(test, context)
            other = (
                shape_of_constant("")
                if otherwise is None
                else _shape(otherwise, context.assuming(test, False))
            )
            return _shape(then, context.assuming(test)) | other
        case nodes.Compare():
            _check_comparison(node, context)
            return BOOLEAN
        case nodes.Filter() | nodes.Test():
            return _shape_of_filter(node, context)
        case nodes.Call(args=bounds):
            # Four are too many already, and each further one would multiply the samples.
            result_types(
                "`range`", _range, [_required_shape(bound, context) for bound in bounds][:4], context.faults
            )
            return list_of(INTEGER)
        case nodes.UnaryExpr(node=operand, operator=sign):
            sides = [_shape(operand, context)]
            return shape_of_types(
                *result_types(f"`{sign}`", partial(calculate, sign, 0), sides, context.faults)
            )
        case nodes.BinExpr(left=left, right=right, operator=sign):
            sides = [_required_shape(left, context), _required_shape(right, context)]
            return rearranged(
                union(sides), result_types(f"`{sign}`", partial(calculate, sign), sides, context.faults)
            )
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
    return TEXT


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


def _shape_of_part(node: nodes.Getattr | nodes.Getitem, context: Context) -> Shape:
    owner = (_shape if context.allows_missing else _required_shape)(node.node, context)
    faults = [] if context.allows_missing else context.faults
    match node:
        case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=str() as key)):
            shape = read_field(owner, key, spelling(node.node) or "it", faults)
            return shape.or_none() if key in owner.optional else shape
        case nodes.Getitem(arg=nodes.Slice() as bounds):
            parts = [_shape(part, context) for part in bounds.iter_child_nodes()]
            return rearranged(owner, result_types("a slice", _slice, [owner, *parts], context.faults))
        case nodes.Getitem(arg=index):
            result_types("`[…]`", _index, [owner, _shape(index, context)], faults)
            return indexed(owner) | owner.any_field() if dict in owner.types else indexed(owner)


def _shape_of_mapping(pairs: Sequence[nodes.Pair], context: Context) -> Shape:
    for pair in pairs:
        result_types(
            "a mapping's key", lambda key: expect(key, str), [_shape(pair.key, context)], context.faults
        )
    values = [_shape(pair.value, context) for pair in pairs]
    keys = [pair.key.value for pair in pairs if isinstance(pair.key, nodes.Const)]
    if len(keys) < len(pairs):
        return open_mapping_of(union(values))
    return mapping_of(dict(zip(keys, values, strict=True)))


def _range(*bounds: Any) -> range:
    return range(*(expect(bound, int) for bound in bounds))


def _slice(owner: Any, *bounds: Any) -> Any:
    for bound in bounds:
        owner = expect(owner, list, str)[:bound]
    return expect(owner, list, str)


def _index(owner: Any, key: Any) -> Any:
    return expect(key, str if isinstance(expect(owner, list, dict, str), dict) else int)


def _check_comparison(node: nodes.Compare, context: Context) -> None:
    left = node.expr
    for operand in node.ops:
        ordering = operand.op not in ("eq", "ne", "in", "notin")
        sides = [(_required_shape if ordering else _shape)(side, context) for side in (left, operand.expr)]
        if ordering and {sides[0].kind, sides[1].kind} == {"text", "a number"}:
            raise Mistake("this compares text with a number", "convert the text with `| float`")
        if operand.op in ("eq", "ne") and {sides[0].kind, sides[1].kind} == {"text", "true or false"}:
            raise Mistake("this compares text with true or false", "write `true` and `false` without quotes")
        result_types(f"`{SIGNS[operand.op][0]}`", COMPARISONS[operand.op], sides, context.faults)
        literals = operand.expr.items if isinstance(operand.expr, nodes.List | nodes.Tuple) else []
        for literal in [operand.expr] if operand.op in ("eq", "ne") else literals:
            _check_choice(literal, sides[0], f"`{spelling(left) or 'it'}` is never")
        if operand.op in ("in", "notin"):
            _check_choice(left, sides[1].any_item(), f"`{spelling(operand.expr) or 'the list'}` never has")
        left = operand.expr


def _check_choice(literal: nodes.Expr, shape: Shape, never: str) -> None:
    value = literal.value if isinstance(literal, nodes.Const) else None
    if isinstance(value, str) and shape.choices and value not in shape.choices:
        raise Mistake(f"{never} `{value}`", suggest(value, map(str, shape.choices)))


def _shape_of_filter(node: nodes.Filter | nodes.Test, context: Context) -> Shape:
    assert node.node is not None
    if node.name in ("default", *ABSENCE_TESTS):
        subject = _shape(node.node, replace(context, allows_missing=True))
    elif isinstance(node, nodes.Test) or node.name in _TAKES_NONE:
        subject = _shape(node.node, context)
    else:
        subject = _required_shape(node.node, context)
    application = Application(
        node.name,
        subject,
        [_shape(argument, context) for argument in node.args],
        {str(keyword.key): _shape(keyword.value, context) for keyword in node.kwargs},
        f"{spelling(node.node) or 'the list'}[…]",
        context.faults,
    )
    match node:
        case nodes.Filter():
            return application.shape_of_filter()
        case nodes.Test(name="matching", args=[nodes.Const(value=str() as pattern)]):
            patterns.compiled(pattern)
    application.check_test()
    return BOOLEAN


def _check_loop(node: nodes.For, context: Context) -> None:
    items = _required_shape(node.iter, context)
    result_types("`for`", lambda value: expect(value, list, dict), [items], context.faults)
    item = iterated(items)
    if isinstance(node.target, nodes.Name):
        inner = context.with_names(**{node.target.name: item})
    else:
        result_types("`for` with several names", lambda value: expect(value, list), [item], context.faults)
        part = item.any_item().loosened()
        inner = context.with_names(**{name.name: part for name in node.target.find_all(nodes.Name)})
    if node.test is not None:
        _shape(node.test, inner)
    _check_all(node.body, inner.assuming(node.test).with_names(loop=_LOOP))
    _check_all(node.else_, context)
