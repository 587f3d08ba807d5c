"""Each part of a task's state is changed only by the folder that owns it, or through its own methods."""

import ast
from pathlib import Path

import retinue.workflows
from retinue.workflows.state.parts import Part
from retinue.workflows.state.task_state import TaskState

ROOT = Path(retinue.workflows.__file__).parent
OWNERS = {field: part.owner for part in Part.__subclasses__() for field in part.model_fields}
MUTATORS = {"add", "clear", "extend", "insert", "pop", "remove", "setdefault", "sort", "update", "append"}


def field_reached_by(node, aliases):
    """The field of the state that an expression reaches into, such as `holds` for `scope.state.holds[x].tier`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        base = node.value
        is_state = getattr(base, "id", None) == "state" or getattr(base, "attr", None) == "state"
        if isinstance(node, ast.Attribute) and is_state:
            return node.attr
        node = base
    return aliases.get(getattr(node, "id", None))


def aliases_in(function):
    """The local names that stand for a field, as after `loan = scope.state.loan`."""
    aliases = {"conversation": "conversation"}
    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.NamedExpr):
            target = node.target if isinstance(node, ast.NamedExpr) else node.targets[0]
            pairs = zip(
                getattr(target, "elts", [target]), getattr(node.value, "elts", [node.value]), strict=False
            )
            aliases |= {name.id: field_reached_by(value, {}) for name, value in pairs if hasattr(name, "id")}
    return aliases


def changed_by(node):
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return node
    if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in MUTATORS:
        return node.func.value
    return None


def trespasses(source, folder):
    for function in ast.walk(ast.parse(source)):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            aliases = aliases_in(function)
            for target in filter(None, map(changed_by, ast.walk(function))):
                # `Chain.append` is a method of the chain's own.
                is_an_event = ast.unparse(target).split(".")[-1] == "chain"
                if OWNERS.get(field_reached_by(target, aliases), folder) != folder and not is_an_event:
                    yield ast.unparse(target)


def test_each_field_is_in_one_part():
    assert sum(len(part.model_fields) for part in Part.__subclasses__()) == len(OWNERS)
    assert set(TaskState.model_fields) == {*OWNERS, "format"}


def test_only_its_owner_changes_a_part():
    found = {
        f"{file.relative_to(ROOT)}: {change}"
        for file in ROOT.rglob("*.py")
        if file != ROOT / "task" / "start.py"
        for change in trespasses(file.read_text(), file.parent.name)
    }
    assert found == set()


def test_a_change_by_another_folder_is_noticed():
    source = "def f(scope):\n loan, x = scope.state.loan, 1\n loan.asked = 2\n scope.state.holds.pop(x)"
    assert list(trespasses(source, "budget")) == ["scope.state.holds"]
    assert list(trespasses(source, "holds")) == ["loan.asked"]
