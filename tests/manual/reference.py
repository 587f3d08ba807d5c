"""Writes docs/python-reference.md from the source. `make reference` runs it."""

import ast
import inspect
import textwrap
from functools import cached_property

from pydantic import BaseModel

import retinue
from retinue import testing
from retinue.client.conversations import Conversation
from retinue.client.memory import Memory
from retinue.schemas.conversation import Response
from retinue.schemas.envelope import Error, Meta
from retinue.schemas.hold import Answer
from retinue.schemas.undo import WriteReport

_OPENING = """# Python reference

This page is generated from the source by `make reference`. Each name can be imported from `retinue`, unless its \
section says where it comes from. [Running tasks](running.md#python) and [Plain Python](python.md) have examples."""
_WIDTH = 110
_RETURNED = {
    Conversation: "`Client.converse` returns it.",
    Memory: "`Client.memory` returns it.",
    Response: "`Conversation.say` returns it.",
    Meta: "It is the `meta` of an envelope or a response.",
    WriteReport: "It is an entry of `meta.undone` or `meta.standing`.",
    Answer: "`Client.answer` returns it.",
    Error: "It is the `error` of an envelope or a response.",
}


def _node_of(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def _parameters(arguments):
    def written(argument, default=None, stars=""):
        annotation = f": {ast.unparse(argument.annotation)}" if argument.annotation else ""
        return f"{stars}{argument.arg}{annotation}" + (f" = {ast.unparse(default)}" if default else "")

    ordered = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(ordered) - len(arguments.defaults)) + arguments.defaults
    for argument, default in zip(ordered, defaults, strict=True):
        if argument.arg not in ("self", "cls"):
            yield written(argument, default)
            yield from ["/"] * (argument in arguments.posonlyargs[-1:])
    if arguments.vararg or arguments.kwonlyargs:
        yield written(arguments.vararg, stars="*") if arguments.vararg else "*"
    yield from map(written, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        yield written(arguments.kwarg, stars="**")


def _signature(node, name):
    """As it is written, but without `self`, and with a line for each parameter if it is long."""
    parameters, opening = (
        list(_parameters(node.args)),
        f"{'async ' * isinstance(node, ast.AsyncFunctionDef)}{name}(",
    )
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    if len(line := f"{opening}{', '.join(parameters)}){returns}") <= _WIDTH:
        return line
    return "\n".join([opening, *(f"    {it}," for it in parameters), f"){returns}"])


def _entry(heading, signature, text):
    return "\n\n".join(filter(None, [heading, signature and textwrap.indent(signature, "    "), text]))


def _fields(kind):
    rows = []
    for base in (it for it in reversed(kind.__mro__) if it.__module__.startswith("retinue")):
        body = _node_of(base).body
        for node, after in zip(body, [*body[1:], None], strict=True):
            if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
                said = after.value.value if isinstance(after, ast.Expr) else ""
                type_text = ast.unparse(node.annotation).replace("|", "\\|")
                rows.append(f"| `{node.target.id}` | `{type_text}` | {' '.join(said.split())} |")
    return "\n".join(["| Field | Type | |", "|---|---|---|", *rows]) if rows else ""


def _members(kind):
    inherited = vars(retinue.TaskHandle).keys() - vars(kind) if kind is Conversation else ()
    for name in sorted(it for it in dir(kind) if not it.startswith("_") and it not in inherited):
        member = inspect.getattr_static(kind, name)
        is_property = isinstance(member, property | cached_property)
        function = (
            getattr(member, "fget", None)
            or getattr(member, "func", None)
            or getattr(member, "__func__", member)
        )
        if inspect.isfunction(function := inspect.unwrap(function)) and function.__module__.startswith(
            "retinue"
        ):
            node = _node_of(function)
            signature = f"{name}: {ast.unparse(node.returns)}" if is_property else _signature(node, name)
            yield _entry(f"### {kind.__name__}.{name}", signature, inspect.getdoc(function))


def _section(name, thing, note=""):
    text = "\n\n".join(
        filter(None, [inspect.cleandoc(thing.__doc__ or "") if _has_own_text(thing) else "", note])
    )
    if not inspect.isclass(thing):
        return [_entry(f"## {name}", _signature(_node_of(inspect.unwrap(thing)), name), text)]
    init = thing.__init__
    is_written = (
        inspect.isfunction(init)
        and init.__module__.startswith("retinue")
        and init.__code__.co_filename[0] != "<"
    )
    is_made_by_users = is_written and thing not in (*_RETURNED, retinue.TaskHandle, retinue.Context)
    signature = _signature(_node_of(init), name) if is_made_by_users else ""
    text = "\n\n".join(
        filter(None, [text, is_made_by_users and init.__doc__ and inspect.getdoc(init), _fields(thing)])
    )
    # A record's methods serve the engine. Its fields and properties are what a program reads.
    members = [
        it for it in _members(thing) if not issubclass(thing, BaseModel) or "(" not in it.split("\n\n")[1]
    ]
    return [_entry(f"## {name}", signature, text), *members]


def _has_own_text(thing):
    return bool(ast.get_docstring(_node_of(inspect.unwrap(thing))))


def page():
    first = ["Client", "TaskHandle", "run", "Envelope", "Context", "tool", "ToolContext", "Team", "Agent"]
    names = dict.fromkeys([*first, *sorted(retinue.__all__, key=str.lower)])
    sections = [_section(name, getattr(retinue, name)) for name in names]
    sections += [_section(kind.__name__, kind, note) for kind, note in _RETURNED.items()]
    sections += [_section(it, getattr(testing, it), "It is in `retinue.testing`.") for it in testing.__all__]
    return "\n\n".join([_OPENING, *(entry for section in sections for entry in section)]) + "\n"


if __name__ == "__main__":
    print(page(), end="")
