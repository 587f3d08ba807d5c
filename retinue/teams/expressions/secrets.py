"""Follows `sensitive` values through an expression, so that `check` can say which of them reach a model."""

from collections.abc import Mapping
from typing import NamedTuple

from jinja2 import nodes


class Secret(NamedTuple):
    name: str
    """What a message calls it."""
    path: tuple[str, ...] = ()
    """The fields under which a value has it. Lists are passed through."""


Secrets = frozenset[Secret]

_COUNTS = ("count", "length")


def under(key: str, secrets: Secrets) -> Secrets:
    """The secrets of a mapping that has these in one field."""
    return frozenset(Secret(name, (key, *path)) for name, path in secrets)


def secrets_in(node: nodes.Node, names: Mapping[str, Secrets]) -> Secrets:
    """The secrets that a node's value may quote. Comparing or counting one does not quote it."""

    def among(*parts: nodes.Node | None, names: Mapping[str, Secrets] = names) -> Secrets:
        return frozenset(secret for part in parts if part for secret in secrets_in(part, names))

    match node:
        case nodes.Name(name=name):
            return names.get(name, frozenset())
        case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=str() as key)):
            return _within(key, among(node.node))
        case nodes.Getitem(arg=nodes.Slice() | nodes.Const()):
            return among(node.node)
        case nodes.Getitem():
            return among(node.node) | {Secret(name, path[1:]) for name, path in among(node.node)}
        case nodes.Pair(key=nodes.Const(value=str() as key)):
            return under(key, among(node.value))
        case nodes.Compare() | nodes.Test() | nodes.Not():
            return frozenset()
        case nodes.Filter(name=name) if name in _COUNTS:
            return frozenset()
        case nodes.Filter(name="map" | "join" | "sum") if (dotted := _attribute_of(node)) is not None:
            secrets = among(node.node)
            for key in dotted.split("."):
                secrets = _within(key, secrets)
            return secrets
        case nodes.And(right=right):
            return among(right)
        case nodes.CondExpr():
            return among(node.expr1, node.expr2)
        case nodes.If():
            return among(*node.body, *node.elif_, *node.else_)
        case nodes.For():
            targets = (
                [node.target] if isinstance(node.target, nodes.Name) else node.target.find_all(nodes.Name)
            )
            inner = {**names, **{target.name: among(node.iter) for target in targets}}
            return among(*node.body, names=inner) | among(*node.else_)
    return among(*node.iter_child_nodes())


def _attribute_of(call: nodes.Filter) -> str | None:
    given = (it.value for it in call.kwargs if it.key == "attribute")
    return next((str(it.value) for it in given if isinstance(it, nodes.Const)), None)


def _within(key: str, secrets: Secrets) -> Secrets:
    return frozenset(Secret(name, path[1:]) for name, path in secrets if path[:1] in ((), (key,)))
