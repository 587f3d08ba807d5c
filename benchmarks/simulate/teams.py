"""Draws a team. Each step is given a reference of its own, such as `task-3/s2/1`, which its writes are about."""

import random
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from benchmarks.simulate.functions import draw_function
from benchmarks.simulate.tools import Tools, greet
from retinue import Agent, Team, code

_LLM = {"provider": "simulated", "model": "m", "max_tokens": 100, "price": {"input": 1, "output": 2}}
# The share of teams in which `pay` has an undo, and steps wait for signals and sleep.
_PROCESS_SHARE = 0.2
# The share of teams whose drawn steps are one code step.
_CODE_SHARE = 0.1


@dataclass(frozen=True)
class Shape:
    """What the checks and the callers have to know of a team."""

    task_tokens: int | None
    monthly_tokens: int | None
    is_conversation: bool
    is_patient: bool
    """No task polls while another waits for a person, so that person may take days."""
    is_streamed: bool = False
    """The team ends with an agent that answers in text, and some callers follow that."""
    has_signal: bool = False
    """Some step waits for the signal `go`."""
    tool_steps: set[tuple[str, str]] = field(default_factory=set)
    """The tool of each `tool` step, and the last part of its reference."""


class TeamDrawer:
    def __init__(self, seed: str, tools: Tools, name: str, model_url: str, edition: int = 1) -> None:
        """Editions of one seed differ in their instructions, in a default of their tools, and in a first step."""
        self._dice, self._tools, self._name = random.Random(f"{seed} team"), tools, name
        self._wait_dice = random.Random(f"{seed} waits")
        self._numbers, self._edition = count(1), edition
        self._seed, self._model_url = seed, model_url
        self._tool_steps: set[tuple[str, str]] = set()
        self._common = {"providers": {"simulated": {"base_url": model_url}}, "llm": _LLM}

    def draw(self, *, is_timeless: bool = False) -> tuple[Team, Shape]:
        """What a timeless team does depends on no race, so it does the same on the real services."""
        dice, keys = self._dice, dict[str, Any]()
        is_shared, is_exclusive = (dice.random() < share and not is_timeless for share in (0.15, 0.1))
        is_capped = random.Random(f"{self._seed} cap").random() < 0.05 and not is_timeless
        is_streamed = random.Random(f"{self._seed} stream").random() < 0.06 and not is_timeless
        is_process = random.Random(f"{self._seed} process").random() < _PROCESS_SHARE and not is_timeless
        has_code = random.Random(f"{self._seed} code").random() < _CODE_SHARE and not is_timeless
        self._functions = self._tools.functions(self._edition, has_undo=is_process, has_memo=has_code)
        if is_capped:
            self._common["providers"] = {"simulated": {"base_url": self._model_url, "concurrency": 4}}
        shape = Shape(
            task_tokens=dice.choice([None, None, None if is_timeless else 1500, 100_000]),
            monthly_tokens=6000 if is_shared else None,
            is_conversation=dice.random() < 0.12 and not is_exclusive,
            is_patient=not (is_shared or is_exclusive or is_streamed),
            is_streamed=is_streamed,
            tool_steps=self._tool_steps,
        )
        self._may_wait = is_process and not shape.is_conversation
        keys["budget"] = {"tokens": shape.task_tokens, "monthly": {"tokens": 6000} if is_shared else None}
        keys["holds"] = {"timeout": "2d" if shape.is_patient else "3m"}
        keys["on_failure"] = dice.choice(["hold", "hold", "fail"])
        keys["exclusive"] = "input[-1]" if is_exclusive else None
        keys["deadline"] = "20s" if dice.random() < 0.08 and not is_timeless else None
        keys["fallback"] = self._worker() if dice.random() < 0.1 else None
        keys["finally_"] = self._tool_step("ship", "{{ input }}") if dice.random() < 0.15 else None
        self._is_timeless = is_timeless
        steps = [self._code_step(shape)] if has_code else self._steps("{{ input }}", depth=0)
        flow = [{"tool": greet}] * (self._edition > 1) + steps
        if is_process:
            flow.insert(int(self._edition > 1), self._tool_step("pay", "{{ input }}"))
            flow.append({"fail": "Too late.", "when": "input[-1] in '0126'"})
        if self._may_wait:
            flow.insert(-1, self._wait() | {"key": "input"})
            shape = replace(shape, has_signal=True)
        if shape.is_streamed:
            teller = Agent("teller", instructions=f"Edition {self._edition}.", timeout="20s")
            flow.append({"agent": teller, "input": self._below("{{ input }}")})
        return Team(self._name, flow, input_schema=None, **self._common, **keys), shape

    def _steps(self, ref: str, depth: int) -> list[Any]:
        sizes = [1, 1, 2] if depth == 0 else [1]
        steps = [step for _ in range(self._dice.choice(sizes)) for step in self._step(ref, depth)]
        if self._may_wait and self._wait_dice.random() < 0.3:
            steps.append(self._wait_dice.choice([{"sleep": "5s"}, self._wait()]))
        return steps

    def _code_step(self, shape: Shape) -> Any:
        worker, functions = self._worker(), self._functions
        work = draw_function(self._seed, worker.keys["name"], self._tools.runs, may_sleep=shape.is_patient)
        tools = [functions[name] for name in ("look", "pay", "refund", "ship")]
        step = code(work, agents=[worker], tools=tools, timeout="20s", input=self._below("{{ input }}"))
        if self._dice.random() < 0.25:
            return {"team": Team(f"{self._name}-code", step, **self._common), "input": "{{ input }}"}
        return step

    def _wait(self) -> dict[str, Any]:
        return {
            "wait_for": "go",
            "timeout": "30s",
            "on_timeout": self._wait_dice.choice(["fail", "continue", "continue"]),
        }

    def _step(self, ref: str, depth: int) -> list[Any]:
        dice = self._dice
        leaves = {"agent": 5, "pay": 3, "refund": 1.5}
        inner = {"parallel": 1, "for_each": 1, "switch": 0.5, "team": 1, "supervisor": 0.5, "handoff": 0.5}
        weights = leaves | (inner if depth < 2 else {})
        [kind] = dice.choices(list(weights), list(weights.values()))
        # Whether a failure stops a sibling before or after its next call is a race.
        tolerate, at_once = (9, 1) if self._is_timeless else (dice.choice([0, 1]), 2)
        if self._is_timeless and kind in ("parallel", "supervisor"):
            kind = "agent"
        match kind:
            case "pay":
                return [self._tool_step("pay", ref)]
            case "refund":
                return [{"approval": "Refund?"}, self._tool_step("refund", ref)]
            case "parallel":
                return [{"parallel": [self._steps(ref, depth + 1) for _ in range(2)], "tolerate": tolerate}]
            case "for_each" if "item" not in ref:
                body = self._steps(ref + "/{{ item }}", depth + 1)
                return [{"for_each": "range(2)", "do": body, "tolerate": tolerate, "concurrency": at_once}]
            case "switch":
                cases = [self._steps(ref, depth + 1) for _ in range(2)]
                return [{"switch": [{"when": "input | length is odd", "then": cases[0]}, {"else": cases[1]}]}]
            case "team":
                name, flow = f"{self._name}-{next(self._numbers)}", self._steps("{{ input }}", depth + 1)
                # Such a child may end with a write in doubt, which whoever takes over has to settle.
                is_hurried = random.Random(f"{self._seed} {name}").random() < 0.25 and not self._is_timeless
                inner_team = Team(name, flow, deadline="20s" if is_hurried else None, **self._common)
                return [{"team": inner_team, "input": self._below(ref)}]
            case "supervisor":
                boss = Agent(f"boss{next(self._numbers)}", instructions=f"Edition {self._edition}.")
                return [{"supervisor": boss, "workers": [self._worker()], "input": self._below(ref)}]
            case "handoff":
                return [{"handoff": [self._worker(), self._worker()], "input": self._below(ref)}]
        step, judged = {"agent": self._worker(), "input": self._below(ref)}, dice.random()
        if judged < 0.1:
            step["validator"] = self._judge()
        elif judged < 0.2 and not self._is_timeless:
            step["review"] = {"agent": self._judge(), "risk": "'high'"}
        return [step]

    def _tool_step(self, name: str, ref: str) -> dict[str, Any]:
        own = self._below(ref)
        self._tool_steps.add((name, own.rpartition("/")[2]))
        return {"tool": self._functions[name], "input": own}

    def _below(self, ref: str) -> str:
        return f"{ref}/s{next(self._numbers)}"

    def _judge(self) -> Agent:
        return Agent(f"judge{next(self._numbers)}", instructions=f"Edition {self._edition}.")

    def _worker(self) -> Agent:
        dice, functions = self._dice, self._functions
        grants = [
            functions["look"],
            functions["pay"],
            functions["ship"],
            {"tool": functions["refund"], "approval": True},
        ]
        return Agent(
            f"worker{next(self._numbers)}",
            instructions=f"Edition {self._edition}.",
            tools=dice.sample(grants, dice.choice([0, 1, 2, 4])),
            output_schema={"ok": "bool"},
            timeout="20s",
            llm={"context_tokens": dice.choice([None, None, 1200])},
        )
