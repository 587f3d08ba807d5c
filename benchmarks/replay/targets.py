"""What Retinue has to reach."""

from benchmarks.replay.measures import Figures

LEAST_REPEATED_SHARE = 0.80
MOST_EXTRA_COST = 0.05


def cheapest_bill(peers: list[Figures]) -> float | None:
    """A peer that broke off has paid for less, so only those that replayed everything count."""
    return min((it.usd for it in peers if it.whole == it.conversations), default=None)


def misses(retinue: Figures, peers: list[Figures]) -> list[str]:
    found = []
    if broken := retinue.conversations - retinue.whole:
        found.append(f"{broken} of {retinue.conversations} conversations did not replay whole")
    if missing := retinue.identifiers - retinue.identifiers_present:
        found.append(f"{missing} of {retinue.identifiers} identifiers were not in the prompt")
    if retinue.repeated_share < LEAST_REPEATED_SHARE:
        found.append(f"{retinue.repeated_share:.1%} of the messages repeat, under {LEAST_REPEATED_SHARE:.0%}")
    if (cheapest := cheapest_bill(peers)) is None:
        found += ["no peer replayed whole, so the bill cannot be judged"] if peers else []
    elif (extra := retinue.usd / cheapest - 1) > MOST_EXTRA_COST:
        found.append(f"the bill is {extra:.1%} above the cheapest peer's, over {MOST_EXTRA_COST:.0%}")
    return found
