"""The steps of a flow. A step's kind is the key that only it has."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from retinue.schemas.base import Count, Expression, Location, Mistake, Seconds, Section, Template, braced
from retinue.schemas.errors import suggest
from retinue.schemas.notice import ChannelOrUrl


def _listed(items: Any) -> Any:
    return [items] if isinstance(items, dict | str) else items


class Step(Section):
    """What every step takes. In a definition, each step has an `id`."""

    kind: ClassVar[str]

    id: str = ""
    when: Expression | None = None
    input: Template = None

    def bodies(self) -> Iterator[tuple[Location, Sequence["Step"]]]:
        """The lists of steps inside this one."""
        return iter(())


class AgentStep(Step):
    kind = "agent"

    agent: str
    requires: list[str] = Field(default_factory=list)


class ToolStep(Step):
    kind = "tool"

    tool: str


class ParallelStep(Step):
    kind = "parallel"

    parallel: list["Steps"] = Field(min_length=1)
    tolerate: Count = 0

    def bodies(self) -> Iterator[tuple[Location, Sequence[Step]]]:
        for index, branch in enumerate(self.parallel):
            yield ("parallel", index), branch

    @property
    def members(self) -> list[str]:
        """The keys of the result: the ids of the steps that make up the branches."""
        return [step.id for branch in self.parallel for step in branch]


class Case(Section):
    when: Expression | None = None
    then: "Steps | None" = None
    otherwise: "Steps | None" = Field(None, alias="else")

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> Self:
        given = (self.when is not None, self.then is not None, self.otherwise is not None)
        if given not in [(True, True, False), (False, False, True)]:
            raise Mistake("this is not a case", "give `when` and `then`, or `else` alone in its own item")
        return self

    @property
    def steps(self) -> Sequence[Step]:
        return self.then or self.otherwise or ()


class SwitchStep(Step):
    kind = "switch"

    switch: list[Case] = Field(min_length=1)

    def bodies(self) -> Iterator[tuple[Location, Sequence[Step]]]:
        for index, case in enumerate(self.switch):
            yield ("switch", index, "then" if case.when else "else"), case.steps


class ForEachStep(Step):
    kind = "for_each"

    for_each: Annotated[Template, BeforeValidator(braced)]
    do: "Steps"
    concurrency: int = Field(8, ge=1)
    tolerate: Count = 0

    def bodies(self) -> Iterator[tuple[Location, Sequence[Step]]]:
        yield ("do",), self.do


class RepeatStep(Step):
    kind = "repeat"

    repeat: "Steps"
    until: Expression
    max: int = Field(ge=1)

    def bodies(self) -> Iterator[tuple[Location, Sequence[Step]]]:
        yield ("repeat",), self.repeat


def _in_tiers(approvers: Any) -> Any:
    """A name, or a plain list of names, is one tier."""
    tiers = [approvers] if isinstance(approvers, str) else approvers
    if not (isinstance(tiers, list) and tiers):
        return tiers
    return [tiers] if all(isinstance(it, str) for it in tiers) else [_listed(it) for it in tiers]


class HoldSettings(Section):
    """The team's `holds`, any of which an approval may override."""

    approvers: (
        Annotated[list[Annotated[list[str], Field(min_length=1)]], BeforeValidator(_in_tiers)] | None
    ) = None
    notify: Annotated[list[ChannelOrUrl], BeforeValidator(_listed)] | None = None
    timeout: Seconds | None = None
    summarizer: str | None = None


class ApprovalStep(Step, HoldSettings):
    kind = "approval"

    approval: str


class FailStep(Step):
    kind = "fail"

    fail: str


KINDS: dict[str, type[Step]] = {kind.kind: kind for kind in Step.__subclasses__()}


def _kind_of(step: Any) -> str:
    if isinstance(step, Step):
        return step.kind
    return next(kind for kind in KINDS if kind in step)


def _has_one_kind(step: Any) -> Any:
    if isinstance(step, Step):
        return step
    if not isinstance(step, dict):
        raise Mistake("this is not a step", "write a mapping, such as `agent: NAME` or `tool: NAME`")
    kinds = [key for key in step if key in KINDS]
    if len(kinds) > 1:
        raise Mistake(f"one step is both `{kinds[0]}` and `{kinds[1]}`", "start each step with its own `-`")
    if not kinds:
        known = {key for kind in KINDS.values() for key in kind.known_keys()}
        for key in step:
            if key not in known:
                raise Mistake(f"unknown kind of step `{key}`", suggest(key, KINDS), at=(key,))
        raise Mistake("this step does not say what to do", suggest("", KINDS))
    return step


AnyStep = Annotated[
    Annotated[AgentStep, Tag("<agent>")]
    | Annotated[ToolStep, Tag("<tool>")]
    | Annotated[ParallelStep, Tag("<parallel>")]
    | Annotated[SwitchStep, Tag("<switch>")]
    | Annotated[ForEachStep, Tag("<for_each>")]
    | Annotated[RepeatStep, Tag("<repeat>")]
    | Annotated[ApprovalStep, Tag("<approval>")]
    | Annotated[FailStep, Tag("<fail>")],
    Discriminator(lambda step: f"<{_kind_of(step)}>"),
    BeforeValidator(_has_one_kind),
]
Steps = Annotated[list[AnyStep], Field(min_length=1), BeforeValidator(_listed)]

Case.model_rebuild()
for _section in KINDS.values():
    _section.model_rebuild()


def walk(steps: Sequence[Step], at: Location = ()) -> Iterator[tuple[Location, Step]]:
    """Every step, nested ones too, in the order written."""
    for index, step in enumerate(steps):
        yield (*at, index), step
        for key, body in step.bodies():
            yield from walk(body, (*at, index, *key))


def visible_ids(steps: Sequence[Step]) -> Iterator[str]:
    """The ids that later steps can read. Those inside a `for_each` belong to one item alone."""
    for step in steps:
        yield step.id
        if not isinstance(step, ForEachStep):
            for _, body in step.bodies():
                yield from visible_ids(body)
