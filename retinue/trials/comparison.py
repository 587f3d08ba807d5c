"""Compares each team with the first, and says plainly what the cases show."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from retinue.schemas.errors import clip
from retinue.schemas.values.value import as_text
from retinue.trials.evaluation import Score
from retinue.trials.report import Report, Table, TaskLink
from retinue.trials.statistics import Estimate, mean_difference, share, share_difference


@dataclass(frozen=True)
class _Measure:
    title: str
    field: str
    formatter: Callable[[float], str]
    more: str
    less: str

    @property
    def is_share(self) -> bool:
        return self.field in ("correct", "to_person")


_MEASURES = {
    "accuracy": _Measure("accuracy", "correct", "{:.1%}".format, "is more accurate", "is less accurate"),
    "to_person": _Measure(
        "to a person", "to_person", "{:.1%}".format, "sends more to a person", "sends less to a person"
    ),
    "latency_ms": _Measure("latency", "latency_ms", "{:,.0f} ms".format, "is slower", "is faster"),
    "tokens": _Measure("tokens", "tokens", "{:,.0f}".format, "uses more tokens", "uses fewer tokens"),
    "cost_usd": _Measure("cost", "cost_usd", "${:.6f}".format, "costs more", "costs less"),
}


class Comparison:
    def __init__(self, scores: dict[str, list[Score]], left_out: dict[int, str] | None = None) -> None:
        """`left_out` says, by line, why a case has no score."""
        self._scores, self._left_out = scores, left_out or {}
        self._first, *others = scores
        # The confidence rises with the number of comparisons, since each is another chance of a fluke.
        self._confidence = 1 - 0.05 / max(len(others), 1)
        self.teams = {label: self._of_team(own) for label, own in scores.items()}
        self.differences = {label: self._against_first(scores[label]) for label in others}

    @property
    def verdict(self) -> list[str]:
        count = len(self._scores[self._first])
        if not self._left_out:
            return self._findings(count)
        reason, times = Counter(self._left_out.values()).most_common(1)[0]
        why = f"because {reason}" if times == len(self._left_out) else "for the reasons that are listed"
        left_out = f"{len(self._left_out):,} of the {count + len(self._left_out):,} cases"
        return [*self._findings(count), f"The figures leave out {left_out}, {why}."]

    def _findings(self, count: int) -> list[str]:
        if not self.differences:
            accuracy = _format_estimate("accuracy", self.teams[self._first]["accuracy"])
            return [f"{self._first} is right in {accuracy} of {count:,} cases."]
        sentences = []
        for label, found in self.differences.items():
            claims = {
                name: estimate.sign and (_MEASURES[name].more if estimate.sign > 0 else _MEASURES[name].less)
                for name, estimate in found.items()
            }
            if not self._has_steady_latency_gap(label):
                del claims["latency_ms"]
            gap, claim = _format_estimate("accuracy", found["accuracy"], signed=True), claims.pop("accuracy")
            opening = (
                f"{label} {claim} than {self._first}"
                if claim
                else f"There is no clear difference in accuracy between {label} and {self._first}"
            )
            rest = ", ".join(str(phrase) for phrase in claims.values() if phrase)
            sentences.append(
                f"{opening}: {gap}, over {count:,} cases."
                + (rest and f" {label} {' and '.join(rest.rsplit(', ', 1))}.")
            )
        return sentences

    def _has_steady_latency_gap(self, label: str) -> bool:
        """Whether every turn agrees. The cases of one turn share the machine's load, so they are not independent."""
        gaps = Counter[int]()
        for ours, theirs in zip(self._scores[label], self._scores[self._first], strict=True):
            gaps[ours.turn] += ours.latency_ms - theirs.latency_ms
        return min(gaps.values()) > 0 or max(gaps.values()) < 0

    def as_json(self) -> dict[str, Any]:
        parts = {"teams": self.teams, "differences": self.differences}
        listed = {
            key: [
                {"team": label} | {name: asdict(estimate) for name, estimate in found.items()}
                for label, found in part.items()
            ]
            for key, part in parts.items()
        }
        return {"cases": len(self._scores[self._first]), "verdict": " ".join(self.verdict)} | listed

    def report(self, title: str) -> Report:
        def rows(
            part: dict[str, dict[str, Estimate]], names: list[str], *, signed: bool
        ) -> list[dict[str, str]]:
            return [
                {"team": label}
                | {
                    _MEASURES[name].title if name in _MEASURES else name: _format_estimate(
                        name, found.get(name), signed=signed
                    )
                    for name in names
                }
                for label, found in part.items()
            ]

        own = "Accuracy is over all cases, and precision over those answered. The last three are means for a case."
        paired = f"Paired by case. Intervals are at {self._confidence:.1%}."
        tables = [
            Table(
                "Each team",
                rows(self.teams, ["accuracy", "answered", "precision", *list(_MEASURES)[1:]], signed=False),
                own,
            ),
            Table(f"Beside {self._first}", rows(self.differences, list(_MEASURES), signed=True), paired),
        ]
        details = {
            "Cases that a team did not get right": self._cases(are_right=False),
            "Cases that were left out": [
                {"line": str(line), "why": why} for line, why in sorted(self._left_out.items())
            ],
            "Cases that every team got right": self._cases(are_right=True),
        }
        tables += [Table.of_details(heading, listed) for heading, listed in details.items()]
        return Report(title, self.verdict, tables)

    def _of_team(self, scores: list[Score]) -> dict[str, Estimate]:
        found = {
            name: share(values) if measure.is_share else Estimate(fmean(values))
            for name, measure in _MEASURES.items()
            if (values := _column(scores, measure))
        }
        answered = [score.status == "success" and not score.to_person for score in scores]
        right = [score.correct for score, is_answered in zip(scores, answered, strict=True) if is_answered]
        return found | {"answered": share(answered)} | ({"precision": share(right)} if right else {})

    def _against_first(self, scores: list[Score]) -> dict[str, Estimate]:
        return {
            name: (share_difference if measure.is_share else mean_difference)(ours, theirs, self._confidence)
            for name, measure in _MEASURES.items()
            if (ours := _column(scores, measure)) and (theirs := _column(self._scores[self._first], measure))
        }

    def _cases(self, *, are_right: bool) -> list[dict[str, str]]:
        def describe(score: Score) -> str:
            answer = f"{'✓' if score.correct else '✗'} {score.error or _brief(score.output)}"
            return TaskLink("to a person" if score.to_person else answer, score.trace_id)

        return [
            {"line": str(case[0].line), "input": _brief(case[0].input), "expected": _brief(case[0].expected)}
            | {f"{score.label} ": describe(score) for score in case}
            for case in zip(*self._scores.values(), strict=True)
            if all(score.correct for score in case) == are_right
        ]


def _column(scores: list[Score], measure: _Measure) -> list[float]:
    """A measure's value for each case. Empty if any is unknown, as when a model has no price."""
    values = [getattr(score, measure.field) for score in scores]
    return [] if None in values else [float(value) for value in values]


def _format_estimate(name: str, estimate: Estimate | None, *, signed: bool = False) -> str:
    if estimate is None:
        return "-"
    formatter = _MEASURES.get(name, _MEASURES["accuracy"]).formatter

    def number(value: float) -> str:
        return ("-" if value < 0 else "+" * signed) + formatter(abs(value))

    if estimate.low is None or estimate.high is None:
        return number(estimate.value)
    return f"{number(estimate.value)} ({number(estimate.low)} to {number(estimate.high)})"


def _brief(data: Any) -> str:
    return "" if data is None else clip(as_text(data), 300)
