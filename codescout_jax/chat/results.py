"""Put tool results in the order of their calls. Templates show no ids, so only the order tells."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from codescout_jax.chat.messages import Message


@dataclass
class Linked:
    """A message, with the ids that tie calls to their results. An absent id is empty."""

    message: Message
    call_ids: list[str] = field(default_factory=list)
    result_id: str = ""
    result_name: Any = None


def in_call_order(linked: list[Linked], ignored: set[str]) -> list[Message]:
    """The messages, with each round's results sorted. Links that can't be shown join `ignored`."""
    messages = [item.message for item in linked]
    for turns, places in _rounds(linked):
        if not places:
            continue
        ids = [call_id for turn in turns for call_id in turn.call_ids]
        calls = [call for turn in turns for call in turn.message.get("tool_calls", ())]
        results = _sorted([linked[place] for place in places], ids, ignored)
        for place, result in zip(places, results, strict=True):
            messages[place] = result.message

        called = [call["function"]["name"] for call in calls]
        for position, result in enumerate(results):
            if result.result_name and [result.result_name] != called[position : position + 1]:
                ignored.add("a result's 'name', which is not that of the call in its place")
    return messages


def _rounds(linked: list[Linked]) -> Iterator[tuple[list[Linked], list[int]]]:
    """Assistant messages that follow each other, and the places of the results after them."""
    turns: list[Linked] = []
    places: list[int] = []
    previous_role = None
    for place, item in enumerate(linked):
        role = item.message["role"]
        if role == "assistant" and previous_role != "assistant":
            yield turns, places
            turns = []
            places = []
        if role == "assistant":
            turns.append(item)
        elif role == "tool":
            places.append(place)
        previous_role = role
    yield turns, places


def _sorted(results: list[Linked], ids: list[str], ignored: set[str]) -> list[Linked]:
    """Results that name no call take the calls that are left, in order."""
    named = [result.result_id for result in results]
    if named == ids or not any(named) or (ids and not any(ids)):
        return results
    free = list(range(len(ids)))
    positions: dict[int, int] = {}
    for number, result in enumerate(results):
        if not result.result_id:
            continue
        if result.result_id not in ids:
            ignored.add("the id of a result that answers no call of the turn before it")
            continue
        # Calls that share an id are answered in turn. A further result follows the first.
        own = [position for position in free if ids[position] == result.result_id]
        positions[number] = own[0] if own else ids.index(result.result_id)
        free = [position for position in free if position != positions[number]]
    for number in range(len(results)):
        if number not in positions:
            positions[number] = free.pop(0) if free else len(ids)

    order = sorted(positions, key=lambda number: (positions[number], number))
    if any(positions[number] != shown for shown, number in enumerate(order[: len(ids)])):
        ignored.add("the id of a result that is shown in the place of another call's")
    return [results[number] for number in order]
