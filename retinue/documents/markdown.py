"""Turns HTML into Markdown that says what a reader of the page would see."""

import re
from typing import Any

from markdownify import MarkdownConverter

HEADING = re.compile("\0([1-6])([^\0]*)\0")
"""How a heading that starts a section is written. No page has a NUL of its own."""

_NOT_SHOWN = ("title", "script", "style", "template", "svg")
_HIDDEN = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
_WIDEST_SPAN = 100


def markdown_of(page: Any) -> str:
    # markdownify would count an item's earlier siblings again for each.
    for numbered in page.find_all("ol"):
        for number, item in enumerate(numbered.find_all("li", recursive=False), _number(numbered, "start")):
            item["data-bullet"] = f"{number}."
    return str(_Converter(escape_asterisks=False, escape_underscores=False).convert_soup(page))


class _Converter(MarkdownConverter):
    def process_tag(self, node: Any, parent_tags: Any = None) -> str:
        if node.name in _NOT_SHOWN or node.has_attr("hidden") or _HIDDEN.search(node.get("style", "")):
            return ""
        return super().process_tag(node, parent_tags)  # type: ignore[misc, no-any-return]

    def convert_hN(self, n: int, el: Any, text: str, parent_tags: Any) -> str:
        # Many sites put a link to a heading into that heading.
        words = " ".join(re.sub(r"\[[¶#§🔗]?]\([^)]*\)", "", text).split())
        if not words or {"table", "li"} & parent_tags:
            return f"{words}\n"
        return f"\n\0{min(n, 6)}{words}\0\n"

    def convert_img(self, el: Any, text: str, parent_tags: Any) -> str:
        return str(el.get("alt", ""))

    def convert_sup(self, el: Any, text: str, parent_tags: Any) -> str:
        """Or a price of 25 with the footnote 1 would be 251."""
        return f"^{text}^" if text.strip() else ""

    def convert_sub(self, el: Any, text: str, parent_tags: Any) -> str:
        return f"~{text}~" if text.strip() else ""

    def convert_strike(self, el: Any, text: str, parent_tags: Any) -> str:
        return f"~~{text}~~" if text.strip() else ""

    def convert_li(self, el: Any, text: str, parent_tags: Any) -> str:
        indented = text.strip().replace("\n", "\n   ")
        return f"{el.get('data-bullet', '-')} {indented}\n" if indented else ""

    def convert_td(self, el: Any, text: str, parent_tags: Any) -> str:
        el["data-text"] = " ".join(text.split()).replace("|", "\\|")
        return ""

    convert_th = convert_td

    def convert_tr(self, el: Any, text: str, parent_tags: Any) -> str:
        return ""

    def convert_table(self, el: Any, text: str, parent_tags: Any) -> str:
        """A cell that spans rows or columns is repeated in each, so that the others stay under their headers."""
        groups = [el, *el.find_all(["thead", "tbody", "tfoot"], recursive=False)]
        lines, spanning = [], dict[int, tuple[str, int]]()
        for row in (row for group in groups for row in group.find_all("tr", recursive=False)):
            cells = {place: words for place, (words, _) in spanning.items()}
            spanning = {place: (words, left - 1) for place, (words, left) in spanning.items() if left > 1}
            place = 0
            for cell in row.find_all(["td", "th"], recursive=False, attrs={"data-text": True}):
                for _ in range(min(_number(cell, "colspan"), _WIDEST_SPAN)):
                    while place in cells:
                        place += 1
                    cells[place] = cell["data-text"]
                    if (rows := _number(cell, "rowspan")) > 1:
                        spanning[place] = (cell["data-text"], rows - 1)
            if cells:
                lines.append(f"| {' | '.join(cells.get(at, '') for at in range(max(cells) + 1))} |")
                lines += ["|" + " --- |" * len(cells)] if len(lines) == 1 else []
        return "\n".join(["\n", text.strip(), *lines, "\n"])


def _number(element: Any, attribute: str) -> int:
    given = element.get(attribute, "")
    return int(given) if re.fullmatch("[1-9][0-9]{0,8}", given) else 1
