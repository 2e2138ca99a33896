"""Where a call's time goes, from the events that bench/verbs_timeline.c records on one rank."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median, mode
from typing import NamedTuple

from figures_parts import K, PartError

SMALL_CALLS, LARGE_CALLS = 200, 16  # The last so many count. Init and the warm-ups come before.
BULK_SLOT = 128 * K
PACKED_MIN = BULK_SLOT // 2  # 8-bit values take more.
PAUSED = 2  # times the median. Such a call has the benchmark's barrier or check in it.

Stages = dict[str, float]


class Event(NamedTuple):
    kind: str
    time: float  # in microseconds
    device: str
    queue_pair: str  # with its device, since two may use one number
    number: int
    length: int

    @property
    def port(self) -> str:
        return self.device[-1]


def read(path: Path) -> list[Event]:
    lines = (line.split() for line in path.read_text().splitlines())
    return [
        Event(kind, int(time) / 1e3, device, f"{device} {pair}", int(number), int(length))
        for kind, time, device, pair, number, length in lines
    ]


def mean_of(each: Sequence[Stages]) -> Stages:
    return {name: fmean(stages[name] for stages in each) for name in each[0]}


def typical(calls: Sequence[Stages]) -> Stages:
    """A mean, and not a median, so that the stages add up to a call."""
    limit = PAUSED * median(sum(call.values()) for call in calls)
    return mean_of([call for call in calls if sum(call.values()) <= limit])


def last_calls(events: Sequence[Event], each: int, calls: int) -> list[Sequence[Event]]:
    if len(events) < each * calls:
        raise PartError(f"the timeline has {len(events)} slots, too few for {calls} calls")
    return [events[at : at + each] for at in range(len(events) - each * calls, len(events), each)]


def slots_of(events: Iterable[Event], kind: str, length: int, port: str) -> list[Event]:
    return [each for each in events if (each.kind, each.length, each.port) == (kind, length, port)]


def usual_length(events: Iterable[Event]) -> int:
    return mode([each.length for each in events if each.kind == "posted"][-SMALL_CALLS:])


def small_call(events: Sequence[Event], size: int, peers: int, length: int) -> Stages:
    """An all-reduce that sends `size` to so many peers in each hop, in writes of `length`.

    On a ring, each hop has a port to itself.
    """
    hops = []
    slots = round(size / length) * peers  # A write may have a header too.
    for port in {each.port for each in events if each.length == length}:
        posts, arrivals = (
            last_calls(slots_of(events, kind, length, port), slots, SMALL_CALLS)
            for kind in ("posted", "arrived")
        )
        # A hop begins with its first post, and ends when all its slots are posted and all are here.
        ends = [max(a[-1].time, b[-1].time) for a, b in zip(posts, arrivals, strict=True)]
        hops.append([(sent[0].time, end) for sent, end in zip(posts, ends, strict=True)])
    calls = []
    for call, following in pairwise(zip(*sorted(hops), strict=True)):
        # A hop of several slots can begin before the hop before it has ended.
        forwarding = sum(max(0, later[0] - earlier[1]) for earlier, later in pairwise(call))
        end = max(end for _, end in call)
        stages = {"hops": end - call[0][0] - forwarding, "forwarding": forwarding}
        calls.append(stages | {"between": following[0][0] - end})
    return typical(calls)


def completion_times(events: Iterable[Event]) -> dict[Event, float]:
    """By post. A completion stands for all its queue pair's requests before it."""
    waiting: list[Event] = []
    times: dict[Event, float] = {}
    for event in events:
        if event.kind == "posted":
            waiting.append(event)
        elif event.kind == "completed":
            own = (each for each in waiting if each.queue_pair == event.queue_pair)
            times |= {each: event.time for each in own if each.number <= event.number}
            waiting = [each for each in waiting if each not in times]
    return times


def large_call(events: Sequence[Event], size: int) -> Stages:
    """A pair's all-reduce, as the mean of its halves. Each has a write in flight, or is empty."""
    completed = completion_times(events)
    posts = [each for each in events if each.kind == "posted" and each.length > PACKED_MIN]
    calls = []
    for call, following in pairwise(last_calls(posts, size // BULK_SLOT, LARGE_CALLS)):
        halves = []
        for device in {each.device for each in posts}:
            flying, until = 0.0, call[0].time
            for post in (each for each in call if each.device == device):
                flying += completed[post] - max(until, post.time)
                until = completed[post]
            within = until - call[0].time - flying
            halves.append(
                {"flying": flying, "within": within, "between": following[0].time - until}
            )
        calls.append(mean_of(halves))
    return typical(calls)
