"""A hold as a person reads it: what it is about, and what each answer does."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from retinue.console.prose import plain
from retinue.console.views import forms
from retinue.console.views.fields import Field, Typed
from retinue.schemas.errors import clip
from retinue.schemas.hold import Decision, Hold
from retinue.schemas.secrets import MASKED
from retinue.schemas.values.value import as_text

_ARGUMENTS = "Arguments of "
_IF_REJECTED = "If rejected"
# These quote data, which has to be shown character for character.
_QUOTING = (_ARGUMENTS, "Why", "It was given", "Its input", "Its result", "The message")
_PLANNED_CALL = re.compile(r"(the flow|(?:the sub-team )?`[^`]*`) may call (.*)")
_POINTERS = {
    "[Cut. `retinue holds HOLD` shows a call's arguments whole.]": "[Cut. The call's whole arguments are below.]",
    f"{MASKED}; `retinue holds HOLD` shows them": f"{MASKED}; an approver can open them below",
    "(not shown exactly; `retinue holds HOLD` shows them whole)": "(not shown exactly; they are whole below)",
}
_LISTED_BELOW = "; `retinue holds HOLD` shows these whole:"
_TRACE_ADVICE = re.compile(r"`retinue trace .*` (?=shows what that run did\.$)")
_ENDS_THE_TASK = (
    "The task ends as rejected, and its writes that have an undo are undone. "
    "In a conversation, only this round ends."
)


@dataclass(frozen=True)
class Line:
    prose: str = ""
    data: str = ""


@dataclass(frozen=True)
class Summary:
    """The engine writes a summary as blocks, in which a line that ends in a colon heads indented ones."""

    headline: str
    sections: dict[str, list[str]]
    footer: list[str]

    @classmethod
    def of(cls, text: str) -> "Summary":
        headline, *blocks = text.split("\n\n")
        sections, footer = {}, []
        for title, *lines in (block.split("\n") for block in blocks):
            if lines and lines[0].startswith("  "):
                sections[title.removesuffix(":")] = [line.strip() for line in lines]
            else:
                footer += [title, *lines]
        return cls(headline, sections, footer)

    @property
    def call(self) -> str:
        """The call that the hold is about, or those that an approval lets run. Empty if there is none."""
        for title, lines in self.sections.items():
            if title.startswith(_ARGUMENTS):
                shown = (line for line in lines if line not in _POINTERS or line.startswith(MASKED))
                parts = [MASKED if line in _POINTERS else line.replace(" = ", "=", 1) for line in shown]
                # Temporal keeps no order of keys, and the rows of a list should read alike.
                parts.sort(key=lambda part: (part.endswith("=null"), part))
                return f"{title.removeprefix(_ARGUMENTS)}({', '.join(parts)})"
        planned = filter(None, map(_PLANNED_CALL.fullmatch, self.sections.get("If approved", ())))
        calls = list(dict.fromkeys(found[2].removesuffix(_LISTED_BELOW) for found in planned))
        # Only the arguments of the very next step are known. For the others, the input tells two tasks apart.
        is_exact = all(call.endswith(")") for call in calls)
        return ", ".join(calls) + ("" if is_exact or not self.input else f" for {self.input}")

    @property
    def images(self) -> list[str]:
        """The stored images among the results that led to an approval."""
        facts = dict(line.partition(": ")[::2] for line in self.sections.get("Why", ()))
        named = (name.removesuffix("image") for name, value in facts.items() if value.startswith("image/"))
        return [facts[f"{name}stored"] for name in named if f"{name}stored" in facts]

    @property
    def input(self) -> str:
        return next((line.removeprefix("Input: ") for line in self.footer if line.startswith("Input: ")), "")

    def shown(self, kind: str) -> dict[str, list[Line]]:
        """The sections, without those that the buttons explain."""
        found = {
            title: [_line_of(title, line) for line in lines if not _is_about_commands(kind, title, line)]
            for title, lines in self.sections.items()
            if title not in (_IF_REJECTED, "The answer")
        }
        return {title: lines for title, lines in found.items() if lines}


def _is_about_commands(kind: str, title: str, line: str) -> bool:
    return kind == "in_doubt" and title == "What to do" and bool(re.search("`(resolve|retry|reject)`", line))


def _line_of(title: str, line: str) -> Line:
    if line in _POINTERS:
        return Line(_POINTERS[line])
    if title == "If approved" and (planned := _PLANNED_CALL.fullmatch(line)):
        return Line(f"{planned[1]} may call ", planned[2].replace(_LISTED_BELOW, ", with:"))
    is_argument = title == "If approved" and re.match(r"\w+=", line)
    if is_argument or (title.startswith(_QUOTING) and title != "Why again"):
        return Line(data=line)
    return Line(_TRACE_ADVICE.sub("The task's page ", line))


@dataclass(frozen=True)
class Button:
    decision: Decision
    label: str
    effect: str


def buttons_of(hold: Hold) -> list[Button]:
    summary = Summary.of(hold.summary)
    words: dict[str, tuple[str, str]] = {
        "approve": ("Top up", "The task goes on.") if hold.kind == "budget" else ("Approve", ""),
        "reject": ("Reject", plain(" ".join(summary.sections.get(_IF_REJECTED, [_ENDS_THE_TASK])))),
        "retry": ("Retry", "The step is tried again."),
        "resolve": ("Answer", "")
        if hold.kind == "question"
        else ("Use this result", "The step is not run again."),
    }
    if hold.kind == "in_doubt":
        words["resolve"] = ("It acted", "The call is not made again, and the task goes on.")
        words["retry"] = ("It did not act: call again", "If it did act, this does it a second time.")
    if hold.undo == "call":
        words["resolve"] = ("It is undone", "Nothing is called, and the write counts as undone.")
        words["reject"] = ("Leave it standing", "The write stays as it is, and the task reports that.")
    elif hold.undo:
        words["resolve"] = ("It acted: undo it", "Its undo is called.")
        words["retry"] = ("It did not act", "Nothing is called.")
        words["reject"] = ("Leave it", "Nothing is undone, and the task reports the write as in doubt.")
    order: Sequence[Decision] = ("resolve", "retry", "reject") if hold.kind == "in_doubt" else hold.decisions
    return [Button(decision, *words[decision]) for decision in order if decision in hold.decisions]


def result_field(hold: Hold) -> Field | None:
    """The field for the `data` of a `resolve`."""
    if "resolve" not in hold.decisions or not hold.needs_data:
        return None
    return Field.of("result", "Your answer" if hold.kind == "question" else "The result", hold.data_schema)


@dataclass(frozen=True)
class Correction:
    """The arguments that an approver may change. Each field begins with the call's own value."""

    hold: Hold

    @property
    def fields(self) -> dict[str, Field]:
        if (call := Field.of("call", "", self.hold.correctable)).kind != "group":
            return {}
        given = self.hold.arguments
        # An argument that the call has cannot be left out, only changed.
        return {
            key: replace(field, is_required=True).holding(given[key]) if key in given else field
            for key, field in call.fields.items()
        }

    @property
    def unchanged(self) -> dict[str, str]:
        parts = [field.filled(self.hold.arguments.get(key)) for key, field in self.fields.items()]
        return {name: text for part in parts for name, text in part.items()}

    def changed(self, typed: Typed) -> dict[str, Field]:
        before = self.unchanged
        return {
            key: field
            for key, field in self.fields.items()
            if field.controls(typed) != field.controls(before)
        }

    def read(self, typed: Typed) -> dict[str, Any] | None:
        changed = {key: field.read(typed, self.unchanged) for key, field in self.changed(typed).items()}
        forms.check(changed, self.hold.correctable or {}, "The call")
        return changed or None


def describe_changes(arguments: Any) -> str:
    if not isinstance(arguments, dict):
        return as_text(arguments or "")
    return ", ".join(f"{name}={clip(as_text([value])[1:-1], 300)}" for name, value in arguments.items())
