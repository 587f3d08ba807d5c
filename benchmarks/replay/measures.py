"""Turns the log of a run into figures."""

from dataclasses import dataclass, field
from itertools import takewhile

from benchmarks.replay.identifiers import mentions, needed_by
from benchmarks.replay.playback import Playback
from benchmarks.replay.run import Run
from benchmarks.replay.tools import Tool


@dataclass
class Figures:
    conversations: int = 0
    whole: int = 0
    """Conversations in which every reply was asked for, every call ran and every answer came back."""
    nothing_missing: int = 0
    identifiers: int = 0
    """Counted once for each recorded call that uses one. If its reply was never asked for, it is missing."""
    identifiers_present: int = 0
    writes: int = 0
    """Calls of writes in the replies that were asked for."""
    blind_writes: int = 0
    """Those with an identifier that the prompt lacked."""
    messages: int = 0
    repeated_messages: int = 0
    """Those with which the conversation's last request also started."""
    message_bytes: int = 0
    repeated_bytes: int = 0
    model_calls: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0
    seconds: float = 0
    stored_bytes: dict[str, int] = field(default_factory=dict)
    faults: dict[str, dict[int, str]] = field(default_factory=dict)
    """Why a conversation was not whole, by its name and round."""
    missing: dict[str, list[str]] = field(default_factory=dict)
    """The identifiers that were not present, by conversation."""

    @property
    def repeated_share(self) -> float:
        """By count. By bytes, a long policy alone would make most of any request repeat."""
        return self.repeated_messages / max(self.messages, 1)


def measure(run: Run, tools: list[Tool]) -> Figures:
    figures = Figures(conversations=len(run.playbacks), stored_bytes=run.stored_bytes)
    writes = {it.name for it in tools if it.is_write}
    for playback in run.playbacks:
        if playback.faults:
            figures.faults[playback.recording.name] = playback.faults
        figures.whole += not playback.faults
        figures.seconds += playback.seconds
        _count_identifiers(figures, playback, writes)
        _count_repeats(figures, playback)
        _count_usage(figures, playback)
    return figures


def _count_identifiers(figures: Figures, playback: Playback, writes: set[str]) -> None:
    recording, missing = playback.recording, list[str]()
    prompts = {it.reply.position: it.messages for it in playback.requests}
    for reply in recording.replies:
        prompt = "".join(prompts.get(reply.position, []))
        for call in reply.calls:
            needed = needed_by(call, reply, recording)
            lacked = [it for it in needed if not mentions(prompt, it)]
            missing += lacked
            figures.identifiers += len(needed)
            figures.identifiers_present += len(needed) - len(lacked)
            if call.name in writes and reply.position in prompts:
                figures.writes += 1
                figures.blind_writes += bool(lacked)
    figures.nothing_missing += not missing
    if missing:
        figures.missing[recording.name] = sorted(set(missing))


def _count_repeats(figures: Figures, playback: Playback) -> None:
    last: list[str] = []
    for messages in (it.messages for it in playback.requests):
        pairs = takewhile(lambda pair: pair[0] == pair[1], zip(last, messages, strict=False))
        repeated = [message for message, _ in pairs]
        figures.messages += len(messages)
        figures.repeated_messages += len(repeated)
        figures.message_bytes += len("".join(messages).encode())
        figures.repeated_bytes += len("".join(repeated).encode())
        last = messages


def _count_usage(figures: Figures, playback: Playback) -> None:
    for usage in (it.usage for it in playback.requests):
        figures.model_calls += 1
        figures.input_tokens += usage.input_tokens
        figures.cached_tokens += usage.cached_tokens
        figures.output_tokens += usage.output_tokens
        figures.usd += usage.usd
