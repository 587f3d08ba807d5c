"""Reads a YAML file into plain JSON data, and remembers the line of each part."""

import math
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from retinue.schemas.base import Location, Mistake
from retinue.schemas.limits import NESTING_LEVELS, TEAM_FILE_BYTES, in_units
from retinue.teams.problems import Problem, TeamError

_CORE = "tag:yaml.org,2002:"
_TOO_DEEP = f"nested more than {NESTING_LEVELS} levels deep, which is the limit", "flatten it"
_TOO_LARGE = (
    f"over {in_units(TEAM_FILE_BYTES)}, which is the limit",
    "move data into a file that a tool reads",
)
_QUOTE_TEMPLATE = 'put quotes around a value with braces, as in "{{ name }}"'

# Patterns for the line of a syntax error, each with its likely remedy.
_HINTS = [
    (r"^```", "remove the Markdown fence around it"),
    (r"^\s*\t|:\t|-\t", "indent and separate with spaces, not tabs"),
    (r"""\{.*[^"']list\[""", 'inside braces, put quotes around a list type, as in "list[string]"'),
    (r"""^[^"']*\{[{%]""", _QUOTE_TEMPLATE),
    (r"""^[^"']*\{.*\$\{""", 'inside braces, put quotes around a variable, as in "${NAME}"'),
    (r'".*\\', "use single quotes around text with backslashes"),
    (r"：", "use `: `, not a full-width colon"),
    (r": .*: ", "put quotes around text that contains `: `"),
]


class Source:
    """A team as plain data, with the line on which each part was written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.data: Any = None
        self._lines: dict[Location, int] = {}

    def problem(self, mistake: Mistake, at: Location = (), *, warning: bool = False) -> Problem:
        """Locate a mistake, on the line of the closest enclosing part that the file has."""
        found: Location = ()
        for key in (*at, *mistake.at):
            if (*found, key) in self._lines:
                found = (*found, key)
        return Problem(str(self.path), self._lines.get(found, 1), mistake.problem, mistake.remedy, warning)


class Document(Source):
    def __init__(self, path: Path, source: bytes | None = None) -> None:
        """`source` is the YAML, if that is not the whole file."""
        super().__init__(path)
        self._bytes_left = TEAM_FILE_BYTES
        self._yaml = YAML(typ="safe", pure=True)
        if source is None:
            with path.open("rb") as file:
                source = file.read(TEAM_FILE_BYTES + 1)
        if (root := self._compose(source)) is not None:
            self.data = self._read(root, ())

    def _error(self, line: int, problem: str, remedy: str) -> TeamError:
        return TeamError(Problem(str(self.path), line, problem, remedy))

    def _compose(self, source: bytes) -> Node | None:
        if len(source) > TEAM_FILE_BYTES:
            raise self._error(1, f"the file is {_TOO_LARGE[0]}", _TOO_LARGE[1])
        try:
            root: Node | None = self._yaml.compose(source)
        except RecursionError:
            raise self._error(1, f"the file is {_TOO_DEEP[0]}", _TOO_DEEP[1]) from None
        except ReaderError as error:
            line = source.count(b"\n", 0, error.position) + 1
            raise self._error(line, f"this is not UTF-8 text ({error.reason})", "save it as UTF-8") from None
        except MarkedYAMLError as error:
            line = (error.problem_mark or error.context_mark).line
            text = b"".join(source.splitlines()[line : line + 1]).decode(errors="replace")
            hints = (remedy for pattern, remedy in _HINTS if re.search(pattern, text[:1000]))
            remedy = next(hints, "check the indentation, quotes and brackets here and just above")
            raise self._error(line + 1, f"this is not valid YAML ({error.problem})", remedy) from None
        return root

    def _read(self, node: Node, at: Location) -> Any:
        line = self._lines.setdefault(at, node.start_mark.line + 1)
        # An alias is read again at each use, so this counts the file as expanded.
        self._bytes_left -= 1 + (len(node.value) if isinstance(node, ScalarNode) else 0)
        if self._bytes_left < 0:
            raise self._error(line, f"with its aliases expanded, the file is {_TOO_LARGE[0]}", _TOO_LARGE[1])
        if not str(node.tag).startswith(_CORE):
            raise self._error(
                line, f"unknown tag `{node.tag}`", "put quotes around text that starts with `!`"
            )
        if isinstance(node, ScalarNode):
            return self._scalar(node, line)
        if len(at) >= NESTING_LEVELS:
            raise self._error(line, f"this is {_TOO_DEEP[0]}", _TOO_DEEP[1])
        if isinstance(node, SequenceNode):
            return [self._read(item, (*at, index)) for index, item in enumerate(node.value)]
        assert isinstance(node, MappingNode)
        return self._mapping(node, at)

    def _mapping(self, node: MappingNode, at: Location) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            line = key_node.start_mark.line + 1
            if not isinstance(key_node, ScalarNode):
                raise self._error(line, "YAML reads this value as a mapping", _QUOTE_TEMPLATE)
            key = self._text(key_node, line)
            if key in own:
                raise self._error(line, f"`{key}` is given twice", "keep one, or start a new item with `-`")
            self._lines[*at, key] = line
            self._bytes_left -= len(key)
            own[key] = self._read(value_node, (*at, key))
        merged = own.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise self._error(self._lines[*at, "<<"], "`<<` is not given a mapping", "write `<<: *alias`")
            own = defaults | own
        return own

    def _scalar(self, node: ScalarNode, line: int) -> Any:
        # Dates and the like stay as the text that was typed, since JSON has no type for them.
        if str(node.tag).removeprefix(_CORE) not in ("null", "bool", "int", "float"):
            return self._text(node, line)
        try:
            value = self._yaml.constructor.construct_object(node)
            if not isinstance(value, int | float) or (math.isfinite(value) and abs(value) < 2**63):
                return value
        except (ValueError, LookupError, OverflowError):
            pass
        raise self._error(
            line, f"`{node.value[:40]}` is not a usable number", "put it in quotes if it is text"
        )

    def _text(self, node: ScalarNode, line: int) -> str:
        # YAML leaves a pair of \u escapes, which is how JSON writes an emoji, as two halves.
        try:
            return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16"))
        except UnicodeDecodeError:
            raise self._error(line, "a \\u escape is half a character", "type the character itself") from None
