"""Confidence intervals for one team, and for the difference between two on the same cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import NormalDist, fmean

import numpy as np

_RESAMPLES = 4000
# With fewer cases, resampling would give a falsely narrow interval.
_FEWEST_CASES = 10


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None
    high: float | None = None

    @property
    def sign(self) -> int:
        """The sign of the estimate: 0 unless the whole interval is on one side of zero."""
        return 0 if self.low is None or self.high is None else (self.low > 0) - (self.high < 0)


def share(flags: Sequence[float]) -> Estimate:
    """Wilson's interval, at 95%."""
    count, seen, z = len(flags), fmean(flags), _z(0.95)
    centre = (seen + z**2 / (2 * count)) / (1 + z**2 / count)
    half_width = z * sqrt(seen * (1 - seen) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return Estimate(seen, max(centre - half_width, 0), min(centre + half_width, 1))


def share_difference(ours: Sequence[float], theirs: Sequence[float], confidence: float) -> Estimate:
    """Bonett and Price's interval for paired proportions, which holds for few cases too."""
    pairs = list(zip(ours, theirs, strict=True))
    gained, lost = (
        (sum(a > b for a, b in ordered) + 1) / (len(pairs) + 2)
        for ordered in (pairs, [pair[::-1] for pair in pairs])
    )
    half_width = _z(confidence) * sqrt((gained + lost - (gained - lost) ** 2) / (len(pairs) + 2))
    return Estimate(
        fmean(ours) - fmean(theirs), max(gained - lost - half_width, -1), min(gained - lost + half_width, 1)
    )


def mean_difference(ours: Sequence[float], theirs: Sequence[float], confidence: float) -> Estimate:
    """A seeded bootstrap over the cases' differences."""
    differences = np.subtract(ours, theirs)
    if len(differences) < _FEWEST_CASES:
        return Estimate(float(differences.mean()))
    rng = np.random.default_rng(0)
    means = [rng.choice(differences, len(differences)).mean() for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [(1 - confidence) / 2, (1 + confidence) / 2])
    return Estimate(float(differences.mean()), float(low), float(high))


def _z(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)
