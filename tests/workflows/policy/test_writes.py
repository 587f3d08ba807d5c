from dataclasses import fields
from itertools import product

import pytest

from retinue.workflows.policy.writes import Situation, decide_call

ALL = [
    Situation(made, asked, *flags)
    for made, asked in [(0, 0), (1, 0), (1, 1), (2, 1)]
    for flags in product([False, True], repeat=len(fields(Situation)) - 2)
]


@pytest.mark.parametrize(
    ("situation", "verdict"),
    [
        (Situation(), "run"),
        (Situation(times_made=1), "reuse"),
        (Situation(times_made=1, times_asked=1), "run"),
        (Situation(times_made=1, times_asked=1, may_have_forgotten=True), "remind"),
        (Situation(may_have_forgotten=True), "run"),
        (Situation(was_declined=True, needs_approval=True), "declined"),
        (Situation(needs_approval=True, is_dry=True), "ask"),
        (Situation(is_repeat=True), "ask"),
        (Situation(is_repeat=True, is_approved=True), "run"),
        (Situation(is_dry=True, may_have_acted=True), "skip"),
        (Situation(needs_approval=True, is_approved=True, may_have_acted=True), "in_doubt"),
        (Situation(may_have_acted=True, is_cleared=True), "run"),
        (Situation(may_have_acted=True, is_idempotent=True), "run"),
    ],
)
def test_the_verdict(situation, verdict):
    assert decide_call(situation) == verdict


def test_a_call_runs_only_if_nothing_speaks_against_it():
    running = [situation for situation in ALL if decide_call(situation) == "run"]
    assert running
    for situation in running:
        assert situation.times_asked == situation.times_made
        assert situation.is_approved or not (situation.needs_approval or situation.is_repeat)
        assert not (situation.was_declined or situation.is_dry)
        assert not situation.may_have_acted or situation.is_idempotent or situation.is_cleared
