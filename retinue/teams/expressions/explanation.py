"""Explains why a condition was true or false, in terms of the values that it read."""

from collections.abc import Collection, Mapping
from typing import Any

from jinja2 import nodes

from retinue.schemas.base import Template
from retinue.schemas.errors import clip
from retinue.schemas.payloads.computations import Evaluate
from retinue.schemas.secrets import MASKED
from retinue.schemas.values.value import encode
from retinue.teams.expressions.evaluator import Evaluator
from retinue.teams.expressions.library import COMPARISONS, SIGNS
from retinue.teams.expressions.syntax import parse, spelling

_SHOWN_BYTES = 200
_MOST_VALUES = 20


class Explainer(Evaluator):
    """An evaluator whose `evaluate` returns `{holds, because, values}` for a condition."""

    def __init__(
        self,
        names: Mapping[str, Any],
        optional_fields: Collection[str],
        secret: Collection[str],
        work_limit: int,
    ) -> None:
        super().__init__(names, optional_fields, work_limit)
        self._secret = set(secret)
        self._seen: dict[int, Any] = {}

    def evaluate(self, template: Template) -> Any:
        holds, root = bool(super().evaluate(template)), parse(template)
        values = {name: self._brief(node) for name, node in list(self._paths(root).items())[:_MOST_VALUES]}
        return {"holds": holds, "because": clip(", ".join(self._reasons(root)), 1000), "values": values}

    def _value(self, node: nodes.Node) -> Any:
        value = self._seen[id(node)] = super()._value(node)
        return value

    def _reasons(self, node: nodes.Node) -> list[str]:
        """The parts of a condition that decided it, each worded so that it is true."""
        match node:
            case nodes.Not(node=operand):
                return self._reasons(operand)
            case nodes.And() | nodes.Or():
                read = [part for part in (node.left, node.right) if id(part) in self._seen]
                deciding = [part for part in read if bool(self._seen[id(part)]) == bool(self._seen[id(node)])]
                return [reason for part in deciding for reason in self._reasons(part)]
            case nodes.Compare(expr=left, ops=operands):
                words = [self._term(left)]
                for link in (link for link in operands if id(link.expr) in self._seen):
                    holds = COMPARISONS[link.op](self._seen[id(left)], self._seen[id(left := link.expr)])
                    words += [SIGNS[link.op][not holds], self._term(link.expr)]
                return [" ".join(words)]
            case nodes.Test(node=subject, name=name) if subject is not None:
                test = " ".join([name, *map(self._term, node.args)])
                return [f"{self._term(subject)} is {'' if self._seen[id(node)] else 'not '}{test}"]
        return [f"{_label(node)} is {self._text(node)}" if _label(node) else self._text(node)]

    def _term(self, node: nodes.Node) -> str:
        return f"{_label(node)} {self._text(node)}".strip()

    def _text(self, node: nodes.Node) -> str:
        brief = self._brief(node)
        return (
            MASKED
            if brief == MASKED
            else clip(encode(brief).decode().replace("null", "none", brief is None), 80)
        )

    def _brief(self, node: nodes.Node) -> Any:
        fields = [
            part.attr for part in (node, *node.find_all(nodes.Getattr)) if isinstance(part, nodes.Getattr)
        ]
        fields += [
            constant.value for constant in node.find_all(nodes.Const) if isinstance(constant.value, str)
        ]
        if self._secret.intersection(fields):
            return MASKED
        value = self._seen.get(id(node))
        if isinstance(value, dict | list) and len(encode(value)) > _SHOWN_BYTES:
            return f"({len(value):,} {'items' if isinstance(value, list) else 'fields'})"
        return clip(value, _SHOWN_BYTES) if isinstance(value, str) else value

    def _paths(self, node: nodes.Node) -> dict[str, nodes.Node]:
        if (
            isinstance(node, nodes.Name | nodes.Getattr | nodes.Getitem)
            and id(node) in self._seen
            and _label(node)
        ):
            return {_label(node): node}
        return {name: part for child in node.iter_child_nodes() for name, part in self._paths(child).items()}


def evaluator_for(request: Evaluate, names: Mapping[str, Any], work_limit: int) -> Evaluator:
    if request.explain:
        return Explainer(names, request.optional_fields, request.secret_fields, work_limit)
    return Evaluator(names, request.optional_fields, work_limit)


def _label(node: nodes.Node) -> str:
    """A value's name, as the author wrote it. Empty for a literal."""
    match node:
        case nodes.Filter(node=subject, name=name) if subject is not None and _label(subject):
            return f"{_label(subject)}|{name}"
        case nodes.Getitem(node=owner, arg=key) if not spelling(node) and _label(owner):
            return f"{_label(owner)}[{_label(key) or '…'}]"
        case nodes.BinExpr(left=left, right=right, operator=sign) if _label(left) or _label(right):
            return f"({f' {sign} '.join(_label(part) or str(getattr(part, 'value', '…')) for part in (left, right))})"
    return spelling(node) or ""
