"""The filters and tests. Each takes JSON and returns JSON, quickly and deterministically."""

import operator
from collections.abc import Callable
from typing import Any

from retinue.schemas.limits import TOOL_RESULT_BYTES, in_units
from retinue.schemas.values.value import as_text, canonical, encode
from retinue.teams.patterns import find

_KINDS = {dict: "a mapping", list: "a list", str: "text", bool: "true or false", type(None): "none"}


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "a number")


def expect(value: Any, *types: type) -> Any:
    if type(value) not in types:
        wanted = " or ".join(dict.fromkeys(_KINDS.get(kind, "a number") for kind in types))
        raise ValueError(f"expected {wanted}, found {kind_of(value)}")
    return value


def check_length(characters: int) -> None:
    """Refuse a text that would be too long. Call this before building the text."""
    if characters > TOOL_RESULT_BYTES:
        raise ValueError(f"the text would be over {in_units(TOOL_RESULT_BYTES)}, which is the limit")


_NO_DEFAULT: Any = object()


def _field(item: Any, attribute: str | None, default: Any = _NO_DEFAULT) -> Any:
    for key in () if attribute is None else expect(attribute, str).split("."):
        if isinstance(item, dict) and key in item:
            item = item[key]
        elif default is _NO_DEFAULT:
            raise ValueError(f"an item is {kind_of(item)} with no field `{key}`")
        else:
            return default
    return item


def _default(value: Any, fallback: Any = "", boolean: bool = False) -> Any:
    return fallback if value is None or (boolean and not value) else value


def _join(items: Any, separator: str = "", attribute: str | None = None) -> str:
    texts = [as_text(item) for item in _map(items, attribute=attribute)]
    check_length(sum(map(len, texts)) + len(expect(separator, str)) * len(texts))
    return separator.join(texts)


def _map(items: Any, *, attribute: str | None, default: Any = _NO_DEFAULT) -> list[Any]:
    if default is not _NO_DEFAULT:
        check_length(len(as_text(default)) * len(expect(items, list)))
    return [_field(item, attribute, default) for item in expect(items, list)]


def _replace(text: Any, old: str, new: str) -> str:
    check_length(len(expect(text, str)) + text.count(expect(old, str)) * len(expect(new, str)))
    return str(text.replace(old, new))


def _truncate(text: Any, length: int = 255) -> str:
    return str(text if len(expect(text, str)) <= length else text[: max(length - 1, 0)] + "…")


def _item_at(index: int) -> Callable[[Any], Any]:
    return lambda items: items[index] if expect(items, list, str) else None


def _extreme(choose: Callable[..., Any]) -> Callable[..., Any]:
    return lambda items, attribute=None: choose(
        expect(items, list), key=lambda item: _field(item, attribute), default=None
    )


def _sort(items: Any, reverse: bool = False, *, attribute: str | None = None) -> list[Any]:
    return sorted(expect(items, list), key=lambda item: _field(item, attribute), reverse=bool(reverse))


def _unique(items: Any, *, attribute: str | None = None) -> list[Any]:
    firsts: dict[bytes, Any] = {}
    for item in expect(items, list):
        firsts.setdefault(canonical(_field(item, attribute)), item)
    return list(firsts.values())


def _round(number: Any, precision: int = 0) -> Any:
    return round(expect(number, int, float), max(-20, min(expect(precision, int), 20)))


def _selector(wanted: bool) -> Callable[..., list[Any]]:
    def choose(items: Any, attribute: str | None, test: str | None = None, *arguments: Any) -> list[Any]:
        if test is not None and test not in TESTS:
            raise ValueError(f"unknown test `{test}`")
        passes: Callable[..., Any] = bool if test is None else TESTS[test]
        # A missing field counts as none only for the tests of absence.
        missing = None if test in (None, *ABSENCE_TESTS) else _NO_DEFAULT
        return [
            item
            for item in expect(items, list)
            if bool(passes(_field(item, attribute, missing), *arguments)) == wanted
        ]

    return choose


FILTERS: dict[str, Callable[..., Any]] = {
    "abs": lambda number: abs(expect(number, int, float)),
    "capitalize": lambda text: expect(text, str).capitalize(),
    "count": lambda value: len(expect(value, list, dict, str)),
    "default": _default,
    "first": _item_at(0),
    "float": lambda value: float(expect(value, int, float, str, bool)),
    "int": lambda value: int(expect(value, int, float, str, bool)),
    "items": lambda mapping: [list(pair) for pair in expect(mapping, dict).items()],
    "join": _join,
    "last": _item_at(-1),
    "length": lambda value: len(expect(value, list, dict, str)),
    "list": lambda value: list(expect(value, list, dict)),
    "lower": lambda text: expect(text, str).lower(),
    "map": _map,
    "max": _extreme(max),
    "min": _extreme(min),
    "reject": lambda items, *test: _selector(False)(items, None, *test),
    "rejectattr": _selector(False),
    "replace": _replace,
    "reverse": lambda items: expect(items, list, str)[::-1],
    "round": _round,
    "select": lambda items, *test: _selector(True)(items, None, *test),
    "selectattr": _selector(True),
    "sort": _sort,
    "split": lambda text, separator=None: expect(text, str).split(separator),
    "string": lambda value: as_text(value),
    "sum": lambda items, attribute=None: sum(expect(n, int, float) for n in _map(items, attribute=attribute)),
    "tojson": lambda value: encode(value).decode(),
    "trim": lambda text: expect(text, str).strip(),
    "truncate": _truncate,
    "unique": _unique,
    "upper": lambda text: expect(text, str).upper(),
}
SELECTING_FILTERS = ("reject", "rejectattr", "select", "selectattr")

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "lteq": operator.le,
    "gt": operator.gt,
    "gteq": operator.ge,
    "in": lambda item, container: item in expect(container, list, dict, str),
    "notin": lambda item, container: item not in expect(container, list, dict, str),
}

SIGNS = {
    "eq": ("==", "!="),
    "ne": ("!=", "=="),
    "lt": ("<", ">="),
    "lteq": ("<=", ">"),
    "gt": (">", "<="),
    "gteq": (">=", "<"),
    "in": ("in", "not in"),
    "notin": ("not in", "in"),
}
"""Each comparison's sign when it holds, and when it does not."""

TESTS: dict[str, Callable[..., Any]] = {
    "defined": lambda value: value is not None,
    "undefined": lambda value: value is None,
    "none": lambda value: value is None,
    "true": lambda value: value is True,
    "false": lambda value: value is False,
    "boolean": lambda value: isinstance(value, bool),
    "number": lambda value: type(value) in (int, float),
    "string": lambda value: isinstance(value, str),
    "mapping": lambda value: isinstance(value, dict),
    "list": lambda value: isinstance(value, list),
    "even": lambda number: expect(number, int) % 2 == 0,
    "odd": lambda number: expect(number, int) % 2 == 1,
    "matching": lambda text, pattern: find(expect(pattern, str), expect(text, str)) is not None,
    "in": COMPARISONS["in"],
    **dict.fromkeys(["eq", "equalto", "=="], operator.eq),
    **dict.fromkeys(["ne", "!="], operator.ne),
    **dict.fromkeys(["lt", "<"], operator.lt),
    **dict.fromkeys(["le", "<="], operator.le),
    **dict.fromkeys(["gt", ">"], operator.gt),
    **dict.fromkeys(["ge", ">="], operator.ge),
}

ABSENCE_TESTS = ("defined", "undefined", "none")
