"""What the planner promises, on the clusters of `braid lab`."""

import json
import subprocess
import sys
import unittest

from command import BRAID, BUILD, Case

MIB = 1 << 20
# Each node's leaf, as the setting and as Slurm would name it.
LEAF = "s$((BRAID_LAB_NODE / 3))"
NAMED = f"BRAID_LEAF={LEAF}"
SLURM = f"SLURM_TOPOLOGY_ADDR=top.{LEAF}.node$BRAID_LAB_NODE"
SLURM_WITH_DOMAIN = f"{SLURM}.lab SLURM_TOPOLOGY_ADDR_PATTERN=switch.switch.node"


class OnLab(Case):
    def copies(self, lab, operation, settings=""):
        """What the busiest node and the busiest uplink send in a call, in buffers."""
        size = 24 * MIB
        bench = f"braid bench {operation} -b {size} -e {size} -w 0 --iters 1 -c 0"
        report = json.loads(
            self.braid(f"lab {lab} --timeout 100 --json -- sh -c", f"{settings} {bench}").stdout
        )
        nodes = [sum(device["tx_bytes"] for device in node["devices"]) for node in report["nodes"]]
        uplinks = [uplink["tx_bytes"] for uplink in report["uplinks"]]
        calls = 2  # out of place, and in place
        return [max(sent, default=0) / size / calls for sent in (nodes, uplinks)]

    def assert_about(self, copies, least):
        """Headers and the test messages of init add about 0.04. A plain ring would add 0.33."""
        self.assertTrue(least <= copies <= least + 0.12, f"{copies} copies, and not {least}")

    def test_each_byte_leaves_a_node_of_several_ranks_once(self):
        for lab, operation, least in (
            ("pair --ranks 0,1,0,1,0,1", "all_gather", 1 / 2),
            ("switch:3 --ranks 0,1,2,2,1,0", "all_reduce", 2 * 2 / 3),
        ):
            with self.subTest(lab):
                self.assert_about(self.copies(lab, operation)[0], least)

    def test_ranks_that_know_their_leaves_spare_the_spine(self):
        lab = "leaves:2x3 --ranks 0,3,1,4,2,5"
        self.assert_about(self.copies(lab, "all_reduce", NAMED)[1], 1)
        self.assert_about(self.copies(lab, "all_gather", SLURM)[1], 1 / 2)
        self.assert_about(self.copies(lab, "reduce_scatter", SLURM_WITH_DOMAIN)[1], 1 / 2)
        self.assertGreater(self.copies(lab, "all_gather")[1], 2)

    def test_deterministic_sums_have_the_defined_bits_on_any_cabling(self):
        for lab in ("ring:4", "chain:4 --ranks 2,0,3,1", "switch:2 --per-node 2"):
            with self.subTest(lab):
                self.braid(f"lab {lab} --timeout 100 --", BUILD / "tests/nccl_deterministic")


if __name__ == "__main__":
    probe = subprocess.run([BRAID, "lab", "pair", "true"], capture_output=True, check=False)
    if b"cannot make namespaces" in probe.stderr or b"privileged container" in probe.stderr:
        print("skipped:", probe.stderr.decode())
        sys.exit(77)
    unittest.main()
