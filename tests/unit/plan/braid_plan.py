"""`braid plan`, run as a user runs it. The expected bytes are worked out by hand."""

import re
import subprocess
import unittest
from pathlib import Path

from command import BRAID, LIBRARY, OPERATIONS, PATIENCE, Case

MIB = 1 << 20
PAGE = Path(__file__).resolve().parents[3] / "docs/internals/predictions.md"
# The best all-reduce times that other libraries have published for Sparks, in microseconds.
BEST_ON_SPARKS = {
    ("pair", "8 KiB"): 9.6,
    ("pair", "60 KiB"): 17,
    ("pair", "480 KiB"): 43,
    ("pair", "256 MiB"): 11060,
    ("ring:4", "10 KiB"): 17,
    ("ring:4", "60 KiB"): 28,
    ("switch:4", "48 KB"): 23,
}


def rows_under(heading):
    """The cells of the page's rows that begin with a topology."""
    section = PAGE.read_text().split(f"## {heading}\n")[1].split("\n#")[0]
    rows = re.findall(r"(?m)^\| (`.*) \|$", section)
    return [re.sub("[`,]", "", row).split(" | ") for row in rows]


class Fit(Case):
    def predicted(self, topology, size):
        size = size.replace(" KB", "000").replace(" ", "")
        return self.report(f"plan all_reduce {topology} {size} --json")["predicted_us"]

    def test_no_prediction_is_under_the_best_time_on_sparks_or_far_above_it(self):
        for call, best in BEST_ON_SPARKS.items():
            with self.subTest(call):
                self.assertGreaterEqual(self.predicted(*call), best)
                self.assertLess(self.predicted(*call), best * (1.3 if "60 KiB" in call else 1.02))

    def test_the_page_gives_the_residuals(self):
        rows = rows_under("The fit to Sparks")
        self.assertEqual({(row[0], row[1]): float(row[2]) for row in rows}, BEST_ON_SPARKS)
        for topology, size, best, _, *quoted in rows:
            time = self.predicted(topology, size)
            self.assertEqual(quoted, [f"{time:.1f}", f"{time / float(best) - 1:+.0%}"])

    def test_the_page_gives_the_predictions(self):
        rows = rows_under("Predicted times")
        self.assertEqual(len(rows), 9)
        for topology, *quoted in rows:
            for size, figure in zip(("16K", "1M", "16M", "256M"), quoted, strict=True):
                time = self.predicted(topology, size)
                self.assertAlmostEqual(float(figure), time, delta=max(0.5, time / 200))


class Plan(Case):
    def plan(self, words, **expected):
        return self.report(f"plan {words} --json", **expected)

    def links(self, words):
        return {
            f"{link['from']}>{link['to']}": (link["bytes"], link["relayed_bytes"])
            for link in self.plan(words)["links"]
        }

    def test_every_operation_is_proven_and_takes_the_least_predicted_time(self):
        clusters = (
            "pair",
            "ring:4 --ranks 2,0,3,1",
            "ring:6 --ranks 0,2,4 --in-place",
            "chain:3 --per-node 2",
            "switch:20",
            "leaves:3x2 --per-node 2 --wire tcp",
            "switch:20 --deterministic",
            "switch:2 --ranks 1",
            "0.0-s0,1.0-s0,2.0-s0,0.1-3.0,1.1-4.0,2.1-5.0",
        )
        for cluster in clusters:
            for operation in set(OPERATIONS) - {"sendrecv"}:
                for size in ("1000", "40M"):
                    with self.subTest(cluster=cluster, operation=operation, size=size):
                        report = self.plan(f"{operation} {cluster} {size} --check")
                        self.assertEqual(report["check"], {"proven": True, "why": None})
                        times = {row["name"]: row["predicted_us"] for row in report["algorithms"]}
                        least = min(time for time in times.values() if time is not None)
                        self.assertEqual(times[report["algorithm"]], report["predicted_us"])
                        self.assertLessEqual(report["predicted_us"], least * 1.0002)

    def test_a_pair_exchanges_once(self):
        report = self.plan("all_reduce pair 24000 --show 1")
        launch, staging, hop, wire = 1.3, 0.19 * 24000 / 1024, 6.5, 1
        self.assertAlmostEqual(report["predicted_us"], launch + staging + hop + wire, places=3)
        (schedule,) = report["schedules"]
        (lane,) = schedule["lanes"]
        self.assertEqual(
            [(step["sources"], step["destinations"], step["finishes"]) for step in lane["steps"]],
            [
                ([{"input": 0}], [{"rank": 0}], False),
                ([{"rank": 0}, {"input": 0}], [{"output": 0}], True),
            ],
        )

    def test_the_prediction_follows_the_speeds(self):
        def predicted(cluster, speeds):
            once = 1.3 + 0.19 * 78
            return self.plan(f"all_reduce {cluster} 1000000 {speeds}")["predicted_us"] - once

        self.assertAlmostEqual(predicted("pair", "--rate 400M --latency 2.5"), 10002.5, delta=0.1)
        self.assertAlmostEqual(predicted("ring:2", "--rate 400M"), 5006.5, delta=0.1)
        shared = "--rate 400M --pcie-rate 500M"
        self.assertAlmostEqual(predicted("ring:2", shared), 8006.5, delta=0.1)

    def test_arcs_on_a_chain_go_in_and_only_then_out(self):
        report = self.plan("all_reduce chain:4 1000000 --rate 400M --algorithm arcs")
        self.assertGreater(report["predicted_us"], 2 * 10000)

    def test_relayed_bytes_count_on_every_cable_that_they_cross(self):
        self.assertEqual(
            self.links("send chain:4 1M --ranks 3,0 --check"),
            {
                "3.1>2.0": (MIB, 0),
                "2.1>1.0": (MIB, MIB),
                "1.1>0.0": (MIB, MIB),
                "0.0>1.1": (0, 0),
                "1.0>2.1": (0, 0),
                "2.0>3.1": (0, 0),
            },
        )
        self.assertEqual(set(self.links("alltoall ring:5 5M").values()), {(3 * MIB, MIB)})

    def test_the_far_side_of_a_ring_is_reached_both_ways_round(self):
        self.assertEqual(set(self.links("alltoall ring:4 4M").values()), {(2 * MIB, MIB // 2)})
        report = self.plan("scatter ring:4 400000000 --rate 400M")
        self.assertAlmostEqual(report["predicted_us"] / 1e6, 1.5, delta=0.01)

    def test_deterministic_mode_relays_raw_inputs(self):
        report = self.plan("all_reduce ring:4 4M --deterministic --check")
        self.assertEqual((report["algorithm"], report["deterministic"]), ("direct", True))
        # Twice over, a quarter goes to each of three ranks, one of them two hops away.
        self.assertEqual(sum(link["bytes"] for link in report["links"]), 4 * 2 * 4 * MIB)

    def test_a_switch_has_a_link_each_way_and_two_cables_share_the_bytes(self):
        links = self.links("gather switch:3 3M --root 2")
        self.assertEqual(
            {name: size for name, (size, _) in links.items() if size},
            {"0.0>s0": MIB, "1.0>s0": MIB, "s0>2.0": 2 * MIB},
        )
        self.assertEqual(set(self.links("all_reduce ring:2 2M").values()), {(MIB, 0)})

    def test_ranks_on_one_node_use_no_cable(self):
        report = self.plan("all_reduce pair 1M --ranks 1,1")
        self.assertEqual(report["bytes_within_nodes"], 2 * MIB)
        self.assertFalse(any(link["bytes"] for link in report["links"]))

    def test_a_thousand_ranks_spare_the_spine_wherever_they_are(self):
        def busiest(links):
            return max(link["bytes"] for link in links) / (64 << 30)

        dealt = ",".join(str(rank % 16 * 16 + rank // 16) for rank in range(256))
        call = f"all_reduce leaves:16x16 64G --ranks {dealt} --per-node 4"
        report = self.plan(call)
        self.assertEqual(report["ranks"], 1024)
        self.assertAlmostEqual(busiest(report["uplinks"]), 2 * 15 / 16)
        self.assertLess(busiest(report["links"]), 2.1)
        self.assertGreater(busiest(self.plan(f"{call} --leaves-unknown")["uplinks"]), 30)

    def test_tcp_costs_more_for_a_hop_and_for_a_message(self):
        def predicted(cluster):
            return self.plan(f"all_reduce {cluster} 0 --wire tcp --algorithm exchange")[
                "predicted_us"
            ]

        # Two more messages go out, and two more come in.
        self.assertEqual([predicted("pair"), predicted("switch:4")], [20, 20 + 4 * 7])

    def test_another_algorithm_can_be_shown(self):
        report = self.plan("all_reduce ring:4 8M --algorithm two-rings --show all")
        self.assertEqual({link["bytes"] for link in report["links"]}, {6 * MIB})
        self.assertEqual([len(schedule["lanes"]) for schedule in report["schedules"]], [2] * 4)

    def test_the_text_says_that_its_time_is_a_prediction(self):
        text = self.braid("plan all_reduce ring:4 16K --check").stdout
        for words in (
            "Shape: a ring: 0 1 2 3",
            "not a measurement",
            "* arcs",
            "exchange     does not apply",
            "output@0 + rank 3 => output@0",
            "0.0 -> 1.1      16 KiB",
            "Proven",
        ):
            self.assertIn(words, text)

    def test_what_the_checker_cannot_prove_is_a_fault(self):
        report = self.plan("all_reduce ring:4 1T --check", status=1, says="not proven")
        self.assertIn("at most", report["check"]["why"])

    def test_a_full_disk_is_a_fault(self):
        with open("/dev/full", "w") as full:
            words = [BRAID, "plan", "reduce", "pair", "1K"]
            done = subprocess.run(
                words, stdout=full, stderr=subprocess.PIPE, timeout=PATIENCE, check=False
            )
        self.assertEqual(done.returncode, 1)
        self.assertIn(b"cannot write", done.stderr)

    def test_wrong_usage_names_its_cause(self):
        for words, says in {
            "all_reduce pair": "give an operation, a topology and a size",
            "all_reduce pair 1K 2K": "one argument too many",
            "allreduce pair 1K": "choose from all_reduce",
            "all_reduce ring:1 1K": "from 2 to 1024",
            "all_reduce pair 2T": "SIZE is '2T'",
            "all_reduce 0.0-1.0,2.0-3.0 1K": "no cables lead from node 0 to node 2",
            "all_reduce pair 1K --ranks 0,2": "names node 2",
            "all_reduce pair 1K --ranks " + "0," * 1024 + "0": "more than 1024",
            "all_reduce pair 1K --per-node 513": "1026 ranks",
            "all_reduce pair 1K --per-node 129 --show all": "at most 256",
            "all_reduce pair 1K --root 0": "has no root",
            "reduce pair 1K --root 2": "--root must be a rank from 0 to 1",
            "reduce pair 1K --show 2": "--show must be a rank from 0 to 1",
            "reduce pair 1K --rate 0": "--rate is '0'",
            "reduce pair 1K --latency nan": "--latency is 'nan'",
            "reduce pair 1K --latency=-1": "--latency is '-1'",
            "all_reduce ring:4 1K --algorithm exchange": "choose from arcs",
            "reduce pair 1K --wire udp": "must be rdma, tcp or fast-tcp",
            "reduce leaves:33x32 1K": "at most 1024 nodes",
            "reduce leaves:1x4 1K": "2 or more leaf switches",
            "send ring:4 1K": "--ranks 0,2",
        }.items():
            with self.subTest(words[:60]):
                self.braid(f"plan {words}", status=2, says=says)

    def test_the_library_has_no_checker_in_it(self):
        mark = b"the checker is out of memory"
        self.assertTrue(mark in BRAID.read_bytes())
        self.assertFalse(mark in LIBRARY.read_bytes())


if __name__ == "__main__":
    unittest.main()
