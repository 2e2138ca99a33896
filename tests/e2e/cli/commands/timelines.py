"""`bench/figures` tells where a call's time goes, from the times of its verbs."""

import sys
import unittest
from pathlib import Path

from command import BUILD, SANITIZED, reason_for_no_lab

sys.path.append(str(Path(__file__).resolve().parents[4] / "bench"))
import figures_probes as probes
import figures_profiles as profiles
import figures_timeline as timeline
from figures_parts import PartError, Setup
from figures_timeline import BULK_SLOT, LARGE_CALLS, SMALL_CALLS, Event


def repeated(call, period, calls, length):
    """Each of the call's events is a kind, a time and a device, which has one queue pair."""
    events, posted, completed = [], {}, {}
    for number in range(calls):
        for kind, time, device in call:
            counts = posted if kind == "posted" else completed if kind == "completed" else {}
            counts[device] = counts.get(device, 0) + 1
            at = number * period + time
            events.append(Event(kind, at, device, device, counts[device], length))
    return events


class SmallCalls(unittest.TestCase):
    RING = (("posted", 0, "f1"), ("arrived", 3, "f1"), ("posted", 4, "f0"), ("arrived", 8, "f0"))

    def test_a_ring_has_two_hops_with_forwarding_between(self):
        events = repeated(self.RING, 15, SMALL_CALLS, 1152)
        stages = timeline.small_call(events, 1024, 1, timeline.usual_length(events))
        self.assertEqual(stages, {"hops": 7, "forwarding": 1, "between": 7})

    def test_a_hop_lasts_until_its_last_slot_is_posted_and_its_last_has_come(self):
        call = [("arrived", 0, "af0"), ("posted", 1, "af0"), ("arrived", 2, "bf0")]
        events = repeated([*call, ("posted", 3, "bf0")], 10, SMALL_CALLS, 8320)
        stages = timeline.small_call(events, 16384, 1, 8320)
        self.assertEqual(stages, {"hops": 2, "forwarding": 0, "between": 8})

    def test_on_a_switch_it_has_a_slot_for_each_peer(self):
        posts = [("posted", time, "f0") for time in (0, 1, 2)]
        call = [*posts, *(("arrived", time, "f0") for time in (3, 4, 6))]
        stages = timeline.small_call(repeated(call, 15, SMALL_CALLS, 1152), 1024, 3, 1152)
        self.assertEqual(stages, {"hops": 6, "forwarding": 0, "between": 9})

    def test_hops_that_overlap_have_no_time_for_forwarding(self):
        first = [("posted", 0, "f1"), ("posted", 1, "f1"), ("arrived", 3, "f1")]
        second = [("posted", 6, "f0"), ("arrived", 7, "f0"), ("arrived", 9, "f0")]
        call = [*first, ("posted", 4, "f0"), ("arrived", 5, "f1"), *second]
        stages = timeline.small_call(repeated(call, 15, SMALL_CALLS, 4224), 8192, 1, 4224)
        self.assertEqual(stages, {"hops": 9, "forwarding": 0, "between": 6})

    def test_init_and_a_pause_between_rounds_are_left_out(self):
        init = repeated(self.RING, 90, 2 * SMALL_CALLS, 16512)
        rounds = repeated(self.RING, 15, SMALL_CALLS, 1152)
        half = len(rounds) // 2
        later = [each._replace(time=each.time + 5000) for each in rounds[half:]]
        events = init + rounds[:half] + later
        stages = timeline.small_call(events, 1024, 1, timeline.usual_length(events))
        self.assertEqual(stages["between"], 7)

    def test_too_few_calls_are_a_fault(self):
        with self.assertRaisesRegex(PartError, "too few"):
            timeline.small_call(repeated(self.RING, 15, 9, 1152), 1024, 1, 1152)


class LargeCalls(unittest.TestCase):
    def test_a_half_is_flying_or_empty_within_a_call_or_between_calls(self):
        steady = [("posted", 0, "a"), ("posted", 5, "a")]
        steady += [("completed", 20, "a"), ("completed", 40, "a")]
        stalled = [("posted", 0, "b"), ("completed", 20, "b")]
        stalled += [("posted", 30, "b"), ("completed", 50, "b")]
        call = sorted(steady + stalled, key=lambda event: event[1])
        stages = timeline.large_call(repeated(call, 100, LARGE_CALLS, 90000), 4 * BULK_SLOT)
        self.assertEqual(stages, {"flying": 40, "within": 5, "between": 55})

    def test_a_completion_stands_for_its_own_queue_pairs_earlier_writes(self):
        posts = [
            Event("posted", 0, "a", *each, 9) for each in (("a", 1), ("a", 2), ("b", 1), ("a", 3))
        ]
        times = timeline.completion_times([*posts, Event("completed", 7, "a", "a", 2, 0)])
        self.assertEqual(times, dict.fromkeys(posts[:2], 7))

    def test_the_table_holds_it_against_the_wire(self):
        stages = {"flying": 400, "within": 20, "between": 80}
        line = {"size": 4 << 20, "wire_bytes": 3_000_000, "own": stages}
        wire = {"half_gbit_per_second": {"least": 40, "most": 40}}
        parts = {"wire": {"lines": [wire]}, "timeline-bf16-default": {"lines": [line]}}
        (row,) = profiles.large_timeline(parts)[1]
        self.assertEqual(row[2:], ["300", "100", "20", "80", "500", "0.84", "1.05"])


class Recording(unittest.TestCase):
    @unittest.skipIf(SANITIZED, "a sanitizer must be preloaded first")
    def test_braids_slots_are_recorded_on_every_rank(self):
        if why := reason_for_no_lab():
            self.skipTest(why)
        setup = Setup(BUILD, "nccl", cpu=True, most=4096, deadline=float("inf"))
        words = probes.bench_words(setup, [4096], f"-d bfloat16 --iters {2 * SMALL_CALLS}")
        _, ranks = probes.recorded("pair", words, {}, setup)
        self.assertEqual([timeline.usual_length(events) for events in ranks], [4096 + 128] * 2)
        own, peers = (
            [each for each in events if (each.kind, each.length) == (kind, 4096 + 128)]
            for kind, events in zip(("posted", "arrived"), ranks, strict=True)
        )
        self.assertEqual(len(own), len(peers))
        self.assertTrue(all(a.time < b.time for a, b in zip(own, peers, strict=True)))


if __name__ == "__main__":
    unittest.main()
