"""Parses templates, and refuses whatever lies outside the allowed subset."""

import inspect
from collections.abc import Iterator
from functools import lru_cache

from jinja2 import Environment, TemplateSyntaxError, nodes

from retinue.schemas.base import Location, Mistake, Template
from retinue.schemas.errors import suggest
from retinue.teams.expressions.library import FILTERS, TESTS

_DEPTH = 100

# Comments are off, so that `{#1}` in a string is text.
_JINJA = Environment(
    keep_trailing_newline=True, trim_blocks=True, lstrip_blocks=True, comment_start_string="\0{#"
)

_ALLOWED = (
    *(nodes.Template, nodes.Output, nodes.TemplateData, nodes.If, nodes.For),
    *(nodes.Const, nodes.List, nodes.Tuple, nodes.Dict, nodes.Pair, nodes.Keyword),
    *(nodes.Name, nodes.Getattr, nodes.Getitem, nodes.Slice, nodes.Filter, nodes.Test, nodes.Call),
    *(nodes.And, nodes.Or, nodes.Not, nodes.CondExpr, nodes.Compare, nodes.Operand, nodes.Concat),
    *(nodes.Add, nodes.Sub, nodes.Mul, nodes.Div, nodes.FloorDiv, nodes.Mod, nodes.Neg, nodes.Pos),
)


def is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def bare(source: str) -> str:
    """An expression without its braces, as messages quote it."""
    text = source.strip()
    return text[2:-2].strip() if text.startswith("{{") and text.find("}}") == len(text) - 2 else text


@lru_cache(maxsize=4096)
def parse(source: str) -> nodes.Node:
    """The tree of a template, or of its expression if it is one `{{ expression }}` and nothing else."""
    try:
        tree = _JINJA.parse(source)
    except TemplateSyntaxError as error:
        reason = str(error.message).replace("end of print statement", "end of expression").rstrip(".")
        raise Mistake(f"cannot read `{bare(source)}`", reason) from None
    except (RecursionError, ValueError):
        raise _too_deep() from None
    _check(tree, _DEPTH)
    match tree.body:
        case [nodes.Output(nodes=parts)]:
            match [part for part in parts if not _is_final_newline(part, parts)]:
                case [only] if not isinstance(only, nodes.TemplateData):
                    return only
    return tree


def strings(template: Template, at: Location = ()) -> Iterator[tuple[Location, str]]:
    """The strings inside a template that hold expressions."""
    if isinstance(template, str) and is_template(template):
        yield at, template
    elif isinstance(template, dict | list):
        for key, part in template.items() if isinstance(template, dict) else enumerate(template):
            yield from strings(part, (*at, key))


def names_in(template: Template) -> list[str]:
    """The names that a template may read."""
    return sorted({name for _, source in strings(template) for name in _names(source)})


def quotes_whole(template: Template, name: str) -> bool:
    """Whether the template always gives all of a name's value, as `Answer this: {{ input }}` does."""
    for _, source in strings(template):
        tree = parse(source)
        parts = [node for output in getattr(tree, "body", ()) for node in getattr(output, "nodes", ())] or [
            tree
        ]
        if any(isinstance(part, nodes.Name) and part.name == name for part in parts):
            return True
    return False


@lru_cache(maxsize=4096)
def _names(source: str) -> frozenset[str]:
    tree = parse(source)
    found = [tree] if isinstance(tree, nodes.Name) else tree.find_all(nodes.Name)
    return frozenset(node.name for node in found)


def spelling(node: nodes.Node) -> str | None:
    """The source text of a path such as `a.b[0]`, or None for any other node."""
    match node:
        case nodes.Name(name=name):
            return name
        case nodes.Getattr(node=owner, attr=key) | nodes.Getitem(node=owner, arg=nodes.Const(value=key)):
            start = spelling(owner)
            return start and (f"{start}.{key}" if isinstance(key, str) else f"{start}[{key}]")
    return None


def _is_final_newline(part: nodes.Node, parts: list[nodes.Expr]) -> bool:
    # YAML's block styles add one.
    return part is parts[-1] and isinstance(part, nodes.TemplateData) and part.data == "\n"


def _too_deep() -> Mistake:
    return Mistake("this expression is too long or nested too deeply", "split it, or move it into a tool")


def _check(node: nodes.Node, depth_left: int) -> None:
    if depth_left == 0:
        raise _too_deep()
    if not isinstance(node, _ALLOWED) or getattr(node, "recursive", False):
        construct = "`**`" if isinstance(node, nodes.Pow) else f"Jinja's {type(node).__name__}"
        raise Mistake(f"{construct} is not allowed", "use `{{ }}`, `{% if %}` and `{% for %}`, or a tool")
    if isinstance(node, nodes.Filter | nodes.Test | nodes.Call):
        _check_call(node)
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Tuple):
        raise Mistake("an index cannot hold a comma", "write `[a][b]`")
    for child in node.iter_child_nodes():
        _check(child, depth_left - 1)


def _check_call(node: nodes.Filter | nodes.Test | nodes.Call) -> None:
    if node.dyn_args or node.dyn_kwargs:
        raise Mistake("`*` and `**` arguments are not allowed", "write the arguments out")
    if isinstance(node, nodes.Call):
        if spelling(node.node) != "range" or node.kwargs:
            called = spelling(node.node) or "it"
            remedy = suggest(called.rpartition(".")[2], FILTERS)
            raise Mistake(f"`{called}()` cannot be called", f"use a filter, as in `x | length`; {remedy}")
        return
    noun, known = ("filter", FILTERS) if isinstance(node, nodes.Filter) else ("test", TESTS)
    if node.name not in known:
        raise Mistake(f"unknown {noun} `{node.name}`", suggest(node.name, known))
    try:
        inspect.signature(known[node.name]).bind(None, *node.args, **{str(kw.key): kw for kw in node.kwargs})
    except TypeError as error:
        raise Mistake(f"wrong arguments for `{node.name}`", str(error)) from None
