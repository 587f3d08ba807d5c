"""Plays recordings to one system, one conversation after another."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from benchmarks.replay.playback import Playback
from benchmarks.replay.recordings import Recording
from benchmarks.replay.server import NO_DELAYS, Delays, model_server
from benchmarks.replay.system import Say, System
from benchmarks.replay.tools import Tool

# Only a guard against waiting for ever, as on a paused agent.
SECONDS_PER_REPLY = 60


@dataclass(frozen=True)
class Run:
    playbacks: list[Playback]
    stored_bytes: dict[str, int]
    """How much each of the system's stores grew."""


async def replay(
    system: System,
    recordings: list[Recording],
    tools: list[Tool],
    on_played: Callable[[int], None] = lambda _count: None,
    delays: Delays = NO_DELAYS,
) -> Run:
    playbacks, before = [], await system.stored_bytes()
    async with model_server(delays) as server:
        for policy, group in groupby(recordings, lambda it: it.policy):
            async with system.agent(server, policy, tools) as converse:
                for recording in group:
                    server.playback = Playback(recording)
                    async with converse() as say:
                        await _play(server.playback, say)
                    playbacks.append(server.playback)
                    on_played(len(playbacks))
    after = await system.stored_bytes()
    return Run(playbacks, {store: after[store] - before[store] for store in after})


async def _play(playback: Playback, say: Say) -> None:
    for round in playback.recording.rounds:
        playback.begin(round)
        started, limit_seconds = time.perf_counter(), SECONDS_PER_REPLY * len(round.replies)
        try:
            async with asyncio.timeout(limit_seconds) as guard:
                playback.end(round, await say(round.said))
        except Exception as error:
            if guard.expired():
                playback.fault(f"no answer came within {limit_seconds} s, so the conversation was given up")
                return
            # Whatever a system raises is a finding about it, and the next round is still played.
            playback.fault(" ".join(f"{type(error).__name__}: {error}".split())[:300])
        playback.seconds += time.perf_counter() - started
