"""Evaluates expressions and joins values: small ones in the workflow, and the rest in activities."""

from contextlib import suppress
from typing import Any

from retinue.schemas.base import Template
from retinue.schemas.errors import Failure
from retinue.schemas.ledger.facts import Decided
from retinue.schemas.limits import KIB, MIB, PAYLOAD_BYTES, VALUE_BYTES, in_units
from retinue.schemas.payloads.computations import Evaluate, Fetch, Join, Page, Slice, Store
from retinue.schemas.values.value import NONE, Value
from retinue.teams.expressions.evaluator import TooMuchWork
from retinue.teams.expressions.explanation import evaluator_for
from retinue.teams.expressions.syntax import bare, names_in
from retinue.workflows.state.scope import Scope

_INLINE_WORK = 50_000
_LOAD_PER_UNIT_OF_WORK = 10
_WORTH_STORING_BYTES = KIB


async def evaluate(scope: Scope, template: Template, **given: Value) -> Value:
    """Fill in a template. A step that was skipped, or has not run, is none."""
    names = _names_for(scope, template, given)
    if isinstance(template, str) and bare(template) != template.strip() and bare(template) in names:
        return names[bare(template)]
    return await _compute_expression(
        scope, Evaluate(template=template, names=names, optional_fields=scope.definition.optional_fields)
    )


async def decide(scope: Scope, key: str, condition: str, **given: Value) -> bool:
    """Whether a condition holds. The ledger gets the values that it read. `key` is its key in the team file."""
    request = Evaluate(
        template=condition,
        names=_names_for(scope, condition, given),
        optional_fields=scope.definition.optional_fields,
        explain=True,
        secret_fields=scope.state.chain.secrets.fields,
    )
    found = (await _compute_expression(scope, request)).data
    facts = Decided(key=key, condition=bare(condition), holds=found["holds"])
    scope.record("decision", facts, {"because": found["because"], "values": found["values"]})
    return bool(found["holds"])


def _names_for(scope: Scope, template: Template, given: dict[str, Value]) -> dict[str, Value]:
    names = {name: given.get(name, scope.names.get(name, NONE)) for name in names_in(template)}
    # A step named `tenant` keeps the name. `kept` tells of such a step even in a repair, which has no flow.
    if "tenant" in names and "tenant" not in scope.definition.kept:
        names["tenant"] = Value.of(scope.state.chain.tenant)
    return names


async def _compute_expression(scope: Scope, request: Evaluate) -> Value:
    if not any(value.ref for value in request.names.values()):
        await scope.run.scheduler.make_room(0)
        evaluator = evaluator_for(
            request, {name: value.data for name, value in request.names.items()}, _INLINE_WORK
        )
        with suppress(TooMuchWork):
            try:
                result = Value.of(evaluator.evaluate(request.template))
            finally:
                scope.run.scheduler.add_load(evaluator.work * _LOAD_PER_UNIT_OF_WORK)
            if not result.needs_storing:
                return result
    computed: Value = await scope.compute(
        request.model_copy(update={"names": await _store_largest(scope, request.names)}), Value
    )
    return computed


async def load_data(scope: Scope, value: Value, described: str) -> Any:
    """A value's data, fetched if it is stored. For the few values that the workflow has to look into."""
    if value.ref is None:
        return value.data
    if value.size_bytes > PAYLOAD_BYTES:
        limit = in_units(PAYLOAD_BYTES)
        raise Failure("too_large", f"{described} is {in_units(value.size_bytes)}, and the limit is {limit}")
    fetched: Value = await scope.compute(Fetch(value=value), Value)
    return fetched.data


async def make_value(scope: Scope, data: Any) -> Value:
    """Wrap data in a `Value`, storing it first if it is large."""
    value = Value.of(data)
    return await store_value(scope, data) if value.needs_storing else value


async def store_value(scope: Scope, data: Any, *, seals: bool = False) -> Value:
    value: Value = await scope.compute(Store(data=data, seals=seals), Value)
    return value


async def join_values(scope: Scope, join: Join) -> Value:
    check_size(sum(part.size_bytes for part in join.parts))
    if not any(part.ref for part in join.parts):
        result = Value.of(join.apply(lambda part: part.data))
        if not result.needs_storing:
            return result
    lighter = join.model_copy(update={"fields": await _store_largest(scope, join.fields)})
    computed: Value = await scope.compute(lighter, Value)
    return computed


async def load_page(scope: Scope, items: Value, start: int) -> Page:
    if items.ref is not None:
        page: Page = await scope.compute(Slice(value=items, start=start), Page)
        return page
    if not isinstance(items.data, list):
        return Page(total=None, items=[])
    return Page(total=len(items.data), items=[Value.of(item) for item in items.data[start : start + 256]])


def check_size(size_bytes: int) -> None:
    if size_bytes > VALUE_BYTES:
        raise Failure("too_large", f"the results come to over {in_units(VALUE_BYTES)}, which is the limit")


async def _store_largest(scope: Scope, values: dict[str, Value]) -> dict[str, Value]:
    """Store the largest of some values, until together they fit a payload."""
    lighter = dict(values)
    total = sum(value.carried_bytes for value in values.values())
    for name in sorted(values, key=lambda name: -values[name].carried_bytes):
        if total <= MIB or values[name].carried_bytes < _WORTH_STORING_BYTES:
            break
        lighter[name] = await store_value(scope, values[name].data)
        total -= values[name].carried_bytes - lighter[name].carried_bytes
    return lighter
