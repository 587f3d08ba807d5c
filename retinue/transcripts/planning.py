"""Plans a compaction.

Each edit of a prompt loses the provider's cache, so one plan goes down to half of the room. It takes the
cheapest steps first, and stops when that is reached:

1. Drop reasoning, and shorten the results that the model has seen, the oldest first.
2. Summarise the oldest messages, except what people said.
3. Summarise the oldest of what people said in earlier rounds, if that alone fills half of the room.
4. Show only the start of the results that the model has not seen yet, if they still do not fit.
"""

from collections.abc import Sequence

from retinue.schemas.payloads.transcript import Compaction, Message, View
from retinue.transcripts.views import START_BYTES, Shown, limited, line_of, material, shown

_LISTED_RESULTS = 40


def plan(
    messages: Sequence[Message], view: View, *, turn_start: int, room_bytes: int, material_bytes: int
) -> Compaction:
    """`messages` begin at `view.people_from`. `material_bytes` is what one request for a summary can hold."""
    planner = _Planner(messages, view, turn_start, room_bytes, material_bytes)
    planner.shorten()
    planner.summarise()
    planner.summarise_user_messages()
    planner.cut_newest()
    return planner.result()


class _Planner:
    def __init__(
        self, messages: Sequence[Message], view: View, turn_start: int, room_bytes: int, material_bytes: int
    ) -> None:
        self._messages, self._old, self._turn_start = messages, view, turn_start
        self._room_bytes, self._line_bytes = room_bytes, max(material_bytes // 2, 1000)
        self._material_room, self._material_bytes = max(material_bytes, 2000), 0
        self._end = view.people_from + len(messages)
        replies = [
            position
            for position, message in enumerate(messages, view.people_from)
            if message.role == "assistant"
        ]
        self._unseen = max([turn_start, *replies[-1:]])
        """The position of this turn's newest reply, or else of its start. Nothing from here on is summarised."""
        self._view = view.model_copy(update={"reasoning_from": self._end})

    def shorten(self) -> None:
        visible = self._shown()
        excess = _size(visible) - self._room_bytes // 2
        for item in visible:
            if excess > 0 and self._view.shortened <= item.position < self._unseen:
                saved = item.size_bytes - limited(item.position, item.message, START_BYTES).size_bytes
                if saved > 0:
                    excess -= saved
                    self._move(shortened=item.position + 1)

    def summarise(self) -> None:
        visible = self._shown()
        excess, saved, material_bytes, best = _size(visible) - self._room_bytes // 2, 0, 0, None
        for item in (item for item in visible if self._view.summarised <= item.position < self._unseen):
            material_bytes += self._line_size(item.message)
            if best is not None and (best[0] >= excess or material_bytes > self._material_room):
                break
            saved += 0 if item.message.role == "user" else item.size_bytes
            # A call and its results stay together.
            if item.position + 1 == self._end or self._at(item.position + 1).role != "tool":
                best = saved, item.position + 1, material_bytes
        # A summary costs a call, and takes room itself.
        if best is not None and excess > 0 and best[0] > self._room_bytes // 8:
            self._material_bytes = best[2]
            self._move(summarised=best[1], shortened=max(self._view.shortened, best[1]))

    def summarise_user_messages(self) -> None:
        turn_start = self._turn_start
        said = [item for item in self._shown() if item.message.role == "user" and item.position < turn_start]
        if (size_bytes := _size(said)) <= self._room_bytes // 2:
            return
        summarised = self._view.summarised
        for position in range(self._view.people_from, turn_start):
            message = self._at(position)
            is_new = position >= summarised or (message.role == "user" and position < self._old.summarised)
            more = self._line_size(message) if is_new else 0
            is_full = self._material_bytes and self._material_bytes + more > self._material_room
            if message.role != "tool" and (is_full or size_bytes <= self._room_bytes // 4):
                break
            self._material_bytes += more
            size_bytes -= message.size_bytes if message.role == "user" else 0
            view = self._view
            self._move(**{name: max(getattr(view, name), position + 1) for name in _SUMMARY_POSITIONS})

    def cut_newest(self) -> None:
        """Cut the unseen results, but only once nothing more can be summarised, since the next plan may yet make
        room.
        """
        visible = self._shown()
        if self._material_bytes or _size(visible) <= self._room_bytes:
            return
        results = [item for item in visible if item.position > self._unseen and item.message.role == "tool"]
        # The last quarter is left free, so that the agent can read more of a result.
        room_bytes = max(self._room_bytes * 3 // 4 - _size(visible) + _size(results), self._room_bytes // 4)
        limit_bytes = _equal_share([item.message.text_bytes for item in results], room_bytes)
        if _size([limited(0, item.message, limit_bytes) for item in results]) < _size(results):
            self._move(shortened=self._unseen, cut=self._end, cut_bytes=limit_bytes)

    def result(self) -> Compaction:
        if self._material_bytes:
            self._move(
                turn_start=self._turn_start, listed_results=min(self._room_bytes // 2000, _LISTED_RESULTS)
            )
        visible = self._shown()
        before = {item.position: item.limit_bytes for item in shown(self._messages, self._old, "")}
        compaction = Compaction(
            view=self._view,
            size_bytes=_size(visible),
            results_shortened=sum(item.limit_bytes != before.get(item.position) for item in visible),
            material_bytes=self._material_bytes,
            line_bytes=self._line_bytes,
            result_bytes=START_BYTES,
        )
        return self._with_longer_results(compaction) if self._material_bytes else compaction

    def _with_longer_results(self, compaction: Compaction) -> Compaction:
        """Give the material's spare room to the results, so that the summary can quote more than their starts."""
        covered = map(self._at, range(self._old.summarised, compaction.view.summarised))
        sizes = [message.text_bytes for message in covered if message.role == "tool"]
        room_bytes = self._material_room - compaction.material_bytes
        compaction = compaction.model_copy(
            update={"result_bytes": max(_equal_share(sizes, room_bytes), START_BYTES)}
        )
        size_bytes = len(material(self._messages, self._old, "", compaction).encode())
        return compaction.model_copy(update={"material_bytes": max(size_bytes, 1)})

    def _at(self, position: int) -> Message:
        return self._messages[position - self._old.people_from]

    def _shown(self) -> list[Shown]:
        return shown(self._messages[self._view.people_from - self._old.people_from :], self._view, "")

    def _move(self, **positions: int) -> None:
        self._view = self._view.model_copy(update=positions)

    def _line_size(self, message: Message) -> int:
        return len(line_of(message, self._line_bytes).encode()) + len("\n\n")


_SUMMARY_POSITIONS = ("people_from", "summarised", "shortened")


def _size(messages: Sequence[Shown]) -> int:
    return sum(item.size_bytes for item in messages)


def _equal_share(sizes: list[int], room_bytes: int) -> int:
    """The largest limit per item under which the sizes fit together.

    What a small item leaves goes to the others.
    """
    for index, size_bytes in enumerate(sorted(sizes)):
        if size_bytes > (share := room_bytes // (len(sizes) - index)):
            return max(share, START_BYTES)
        room_bytes -= size_bytes
    return max(sizes, default=START_BYTES)
