"""A short run of `make bench-replay`, on conversations that were written for this test."""

from pathlib import Path

import pytest

from benchmarks.replay.measures import measure
from benchmarks.replay.recordings import load
from benchmarks.replay.run import replay
from benchmarks.replay.targets import misses
from benchmarks.replay.tools import infer_tools
from benchmarks.replay.with_pydantic_ai import PydanticAI
from benchmarks.replay.with_retinue import Retinue
from retinue import Client

pytestmark = pytest.mark.services

RECORDINGS = load(Path(__file__).parent / "recordings")
TOOLS = infer_tools(RECORDINGS)


async def test_retinue_shows_the_model_as_much_as_pydantic_ai_does_at_about_the_same_price(retinue_settings):
    peer = measure(await replay(PydanticAI(), RECORDINGS, TOOLS), TOOLS)
    async with Client(retinue_settings) as client:
        retinue = measure(await replay(Retinue(client), RECORDINGS, TOOLS), TOOLS)
    assert (retinue.faults, retinue.missing) == ({}, {})
    assert misses(retinue, [peer]) == []


async def test_a_client_that_sends_its_whole_history_meets_the_targets():
    peer = measure(await replay(PydanticAI(), RECORDINGS, TOOLS), TOOLS)
    assert misses(peer, [peer]) == []
    assert peer.model_calls == sum(len(it.replies) for it in RECORDINGS)
    assert peer.identifiers and peer.writes and peer.cached_tokens


async def test_retinue_is_given_the_same_tools_and_the_policy_as_it_is_written(retinue_settings):
    recording = RECORDINGS[2]
    assert "{{" in recording.policy
    peer = await replay(PydanticAI(), [recording], TOOLS)
    async with Client(retinue_settings) as client:
        retinue = await replay(Retinue(client), [recording], TOOLS)
    ours, theirs = (run.playbacks[0].requests[0] for run in (retinue, peer))
    assert ours.tools == theirs.tools
    assert recording.policy.strip() in ours.messages[0]
    assert retinue.stored_bytes["history"] > 0
    assert retinue.stored_bytes["ledger"] > 0
