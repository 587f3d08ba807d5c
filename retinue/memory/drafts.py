"""Makes the draft of an entry from a Markdown file, a part of a document, or a row of a table."""

import re
from pathlib import Path
from typing import Any

import orjson
from ruamel.yaml import ScalarNode

from retinue import tables
from retinue.schemas.memory import Draft, Relation
from retinue.schemas.values.value import as_text, canonical, digest
from retinue.tables.numbers import refuse_rounded
from retinue.tables.table import as_json
from retinue.teams.document import Document
from retinue.teams.problems import TeamError

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)", re.DOTALL)
_TITLE = re.compile(r"\s*#+[^\S\n]*(.+)")
_TRIPLE = ("subject", "verb", "object")
_LABEL_CHARACTERS = 80


class _FrontMatter(Document):
    """Read with a team file's bounds, since aliases can make a few lines stand for gigabytes."""

    def _scalar(self, node: ScalarNode, line: int) -> str:
        """Without types, so that numbers and dates stay as they were typed."""
        return self._text(node, line)


def draft_of_document(name: str, text: str) -> Draft:
    if "\0" in text:
        raise ValueError("this is not text")
    data: dict[str, Any] = {}
    if matter := _FRONT_MATTER.match(text):
        try:
            fields = _FrontMatter(Path(name), matter[1].expandtabs().encode()).data
        except TeamError:
            fields = None  # It then stays in the entry's text.
        if isinstance(fields, dict):
            data, text = (
                {tables.column_name(str(key)): value for key, value in fields.items()},
                text[matter.end() :],
            )
    title = _TITLE.match(text)
    heading = " ".join((title[1] if title else as_text(data.get("title", ""))).split())
    return _draft(name, text.strip() or matter[1] if matter else text.strip(), heading[:200], data)


def draft_of_part(key: str, text: str, heading: str, data: dict[str, Any]) -> Draft:
    """The draft of a page or a section. The end of a long heading is the part that tells it from others."""
    return _draft(key, text, heading if len(heading) <= 200 else f"…{heading[-199:]}", data)


def draft_of_row(prefix: str, row: Any) -> Draft:
    given = row if isinstance(row, dict) else {"text": row}
    fields = {
        tables.column_name(key): as_json(value) for key, value in given.items() if value not in ("", None)
    }
    own_key = as_text(fields.get("key") or fields.get("id", "")) or digest(fields)[:12]
    try:
        refuse_rounded(own_key)
    except ValueError as error:
        raise ValueError(f"its key {error}") from None
    if all(part in fields for part in _TRIPLE):
        triple = [as_text(fields.pop(part)) for part in _TRIPLE]
        fields = {"text": " ".join(triple), "relations": [triple]} | fields
    if "text" not in fields and "text" in map(tables.column_name, given):
        raise ValueError("its `text` is empty")
    if "text" not in fields:
        lines = [
            f"{key}: {as_text(value)}"
            for key, value in fields.items()
            if key not in ("entities", "relations")
        ]
        return _draft(prefix + own_key, "\n".join(lines), "", fields)
    text = as_text(fields.pop("text"))
    labels = [
        value
        for key, value in fields.items()
        if key not in ("key", "id", "entities") and isinstance(value, str) and len(value) <= _LABEL_CHARACTERS
    ]
    return _draft(
        prefix + own_key,
        text,
        ", ".join(label for label in labels if re.search(r"[^\W\d]", label))[:200],
        fields,
    )


def _draft(key: str, text: str, heading: str, data: dict[str, Any]) -> Draft:
    if not text.strip():
        raise ValueError("it has no text")
    entities = data.pop("entities", [])
    relations = [
        Relation.model_validate(
            dict(zip(_TRIPLE, relation, strict=False)) if isinstance(relation, list) else relation
        )
        for relation in (data.pop("relations") if isinstance(data.get("relations"), list) else [])
    ]
    names = (
        [entity for entity in re.split("[;,，、]", entities) if entity.strip()]
        if isinstance(entities, str)
        else entities
    )
    data = orjson.loads(canonical(data))
    return Draft(key=key, text=text, heading=heading, data=data, entities=names, relations=relations)
