"""The interpreter agrees with a plain recursive one on seeded random flows, while it continues as new."""

import random
import zlib
from collections import Counter
from itertools import count

import orjson
import pytest

TOOLS = """
import orjson, zlib
@tool
def fold(value, tag: int) -> int:
    did(tag)
    return zlib.crc32(orjson.dumps([value, tag], option=orjson.OPT_SORT_KEYS)) % 1000

@tool(effect="read")
def refuse():
    raise ToolError("no")
"""


class Flows:
    def __init__(self, seed):
        self.dice, self.tags = random.Random(seed), count()

    def leaf(self):
        tag = next(self.tags)
        return {"id": f"s{tag}", "tool": "fold", "input": {"value": "{{ previous }}", "tag": tag}}

    def steps(self, depth):
        """Each list ends in a number, so that any condition may read `previous`."""
        found = []
        for _ in range(self.dice.randint(1, 2) if depth else 0):
            skippable = {"when": f"previous % {self.dice.randint(2, 4)}"} if self.dice.random() < 0.3 else {}
            found += [{"id": f"s{next(self.tags)}", **self.container(depth - 1), **skippable}, self.leaf()]
        return found or [self.leaf()]

    def container(self, depth):
        match self.dice.choice(["parallel", "tolerant", "switch", "for_each", "repeat"]):
            case "parallel":
                return {"parallel": [self.steps(depth), self.steps(depth)]}
            case "tolerant":
                body = [self.leaf(), {"tool": "refuse", "when": "previous is odd"}, self.leaf()]
                return {"for_each": "range(3)", "tolerate": 3, "do": body}
            case "switch":
                return {
                    "switch": [{"when": f"previous % {n} == 0", "then": self.steps(depth)} for n in (3, 2)]
                }
            case "for_each":
                concurrency = self.dice.randint(1, 3)
                return {
                    "for_each": "range(previous % 3)",
                    "concurrency": concurrency,
                    "do": self.steps(depth),
                }
        return {"repeat": [self.leaf()], "until": "previous % 3 != 0", "max": 50}


class Refused(Exception):
    pass


def expected(steps, previous, calls, named):
    for step in steps:
        result = None
        if eval(step.get("when", "True").replace("is odd", "% 2"), {"previous": previous}):
            previous = result = result_of(step, previous, calls, named)
        named[step.get("id")] = result
    return previous


def result_of(step, previous, calls, named):
    match step:
        case {"tool": "refuse"}:
            raise Refused
        case {"input": {"tag": tag}}:
            calls[str(tag)] += 1
            return zlib.crc32(orjson.dumps([previous, tag], option=orjson.OPT_SORT_KEYS)) % 1000
        case {"parallel": branches}:
            for branch in branches:
                expected(branch, previous, calls, named)
            return {it["id"]: named[it["id"]] for branch in branches for it in branch}
        case {"switch": cases}:
            taken = (case["then"] for case in cases if eval(case["when"], {"previous": previous}))
            return expected(next(taken, []), previous, calls, named)
        case {"for_each": items, "do": body}:
            results = []
            for item in eval(items, {"previous": previous}):
                try:
                    results.append(expected(body, item, calls, {}))
                except Refused:
                    results.append(None)
            return results
    while (previous := expected(step["repeat"], previous, calls, named)) % 3 == 0:
        pass
    return previous


@pytest.mark.parametrize("seed", range(3))
async def test_results_and_calls_are_those_of_the_reference(restless, seed):
    flows = Flows(seed)
    cases = [flows.steps(2) for _ in range(4)]
    flow = [{"switch": [{"when": f"input == {n}", "then": steps} for n, steps in enumerate(cases)]}]
    await restless.serve(f"flow: {orjson.dumps(flow).decode()}", TOOLS)
    tasks, calls = [await restless.start(n) for n in range(len(cases))], Counter()
    wanted = [expected(steps, n, calls, {}) for n, steps in enumerate(cases)]
    assert [(await task.result()).data for task in tasks] == wanted
    assert Counter(restless.effects) == calls
