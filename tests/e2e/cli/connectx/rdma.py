"""`braid lab --rdma` gives each node a ConnectX that is as strict as it says."""

import json
import os
import shutil
import sys
import tempfile
import unittest
from pathlib import Path

from command import BRAID, BUILD, Case, finish, started

PROGRAMS = BUILD / "tests/e2e/cli/connectx"
LOOP = "0.0-0.1"
SPARK = ["roceP2p1s0f0", "roceP2p1s0f1", "rocep1s0f0", "rocep1s0f1"]
MEBIBYTE = 1 << 20


def halves_of(node):
    return [device["rdma"] for device in node["devices"] if device["kind"] == "half"]


class Verbs(Case):
    def conform(self, program, tests, flags):
        """Runs the tests whose names start so, and returns the report of node 0."""
        done = self.braid(f"lab {flags} --rdma --ranks 0 --json", PROGRAMS / program, f"{tests}*")
        self.assertRegex(done.stderr, r"PASSED  \] [1-9]")
        return json.loads(done.stdout)["nodes"][0]

    def test_objects(self):
        self.conform("lab_objects", "plain", LOOP)

    def test_memlock(self):
        node = self.conform("lab_objects", "memlock", f"{LOOP} --memlock 8M")
        self.assertIn(node["rdma"]["peak_pinned_bytes"], range(7 * MEBIBYTE, 8 * MEBIBYTE + 1))

    def test_transfers(self):
        self.assertGreater(halves_of(self.conform("lab_transfers", "plain", LOOP))[0]["rnr"], 3)

    def test_cables_and_timers(self):
        self.conform("lab_faults", "plain", LOOP)

    def test_loss(self):
        sender, _, receiver, _ = halves_of(self.conform("lab_faults", "lossy", f"{LOOP} --loss 3%"))
        self.assertEqual(sender["tx_bytes"], 30 * MEBIBYTE + 270 * 32)
        # Of 8,760 packets, 263 are expected to be lost. These bounds are six deviations away.
        self.assertIn(sender["lost_packets"], range(165, 380))
        self.assertGreater(receiver["lost_packets"], 0)
        self.conform("lab_faults", "deaf", f"{LOOP} --loss 0.0=1")

    def test_stale_lines(self):
        node = self.conform("lab_faults", "stale", f"{LOOP} --stale 0.1=1")
        self.assertEqual([half["stale_writes"] for half in halves_of(node)], [0, 0, 1, 0])

    def test_failed_connects(self):
        self.conform("lab_faults", "unlucky", f"{LOOP} --failed-connects 0.0.0=1")

    def test_rates(self):
        self.conform("lab_faults", "half", f"{LOOP} --rate 0.1=80M")
        self.conform("lab_faults", "link", f"{LOOP} --pcie-rate 0.0=80M")

    def test_two_nodes(self):
        self.conform("lab_nodes", "pair", "pair")
        self.conform("lab_nodes", "bare", "0.0-1.0,1.1-2.0 --addresses none --no-ipv6")
        self.conform("lab_nodes", "twin", "pair --twin-arp")

    def test_the_report_counts_what_was_posted(self):
        node = self.conform("lab_transfers", "plain_a_chain", LOOP)
        sender, idle, receiver, _ = halves_of(node)
        quiet = dict.fromkeys(idle, 0)
        sent = {"name": "rocep1s0f0", "tx_bytes": 300008, "writes": 3, "doorbells": 1}
        self.assertEqual(sender, quiet | sent)
        copied = {name: receiver[name] for name in ("copied_bytes", "copying_ns")}
        self.assertEqual(receiver, quiet | {"name": "rocep1s0f1", "rx_bytes": 300008} | copied)
        self.assertTrue(150000 < copied["copied_bytes"] <= 300000 and copied["copying_ns"], copied)
        node = self.conform("lab_transfers", "plain_writes_land", LOOP)
        self.assertEqual(halves_of(node)[0]["unaligned_writes"], 4)
        node = self.conform("lab_transfers", "plain_data_is_read", LOOP)
        self.assertEqual(halves_of(node)[0]["sends"], 1)
        self.assertEqual(node["rdma"]["peak_inbound_bytes"], 16)

    def test_four_ranks_stream_checked_data(self):
        speed = BUILD / "bench/connectx_speed"
        report = self.report("lab ring:4 --rdma --pcie-rate 1G", speed)
        self.assertEqual(report["wrong"], 0)
        self.assertGreater(report["half_gbit_per_second"]["most"], 0)
        self.braid("lab pair --rdma --pcie-rate 1G --stale 1", speed, status=1)

    @unittest.skipUnless(os.geteuid() == 0, "every other test has run without root")
    def test_without_root(self):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder).chmod(0o755)
            nobody = {"user": 65534, "group": 65534, "extra_groups": [], "cwd": folder}
            settings = {"program": shutil.copy(BRAID, folder), "options": nobody}
            program = shutil.copy(PROGRAMS / "lab_nodes", folder)
            with started("lab pair --rdma --ranks 0", program, "pair*", **settings) as process:
                done = finish(process)
        if "cannot make namespaces" in done.stderr:
            self.skipTest(done.stderr)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)


class Nodes(Case):
    def on_node(self, flags, script):
        return self.braid(f"lab {flags} --rdma --ranks 0 sh -c", script).stdout.split()

    def test_device_names(self):
        script = "ls /sys/class/infiniband; braid lab exec 1 ls /sys/class/infiniband"
        names = self.on_node("pair --mixed-names", f"export LC_ALL=C; {script}")
        self.assertEqual(names, SPARK + [f"mlx5_{number}" for number in range(4)])

    def test_the_machines_own_devices_stay(self):
        for folder in ("/dev", "/sys/class", "/sys/class/pci_bus", "/sys/devices"):
            own = {path.name for path in Path(folder).glob("*")}
            self.assertLessEqual(own, set(self.on_node("pair", f"ls -A {folder}")))
        self.on_node("pair", f"{sys.executable} -c 'import os; os.openpty()'")

    def test_the_library_is_found_whatever_the_path(self):
        count = "import ctypes as c; n = c.c_int(); "
        count += "c.CDLL('libibverbs.so.1').ibv_get_device_list(c.byref(n)); print(n.value)"
        paths = ["/nowhere", f"/usr/lib/{os.uname().machine}-linux-gnu"]
        script = [f'LD_LIBRARY_PATH={path} {sys.executable} -c "{count}"' for path in paths]
        self.assertEqual(self.on_node("pair", "; ".join(script)), ["4", "4"])

    def test_memlock_sets_the_limit_of_its_node(self):
        script = "ulimit -l; braid lab exec 1 ulimit -l"
        limits = self.on_node("pair --memlock 0=32K", script)
        self.assertEqual(limits[0], "32")
        self.assertNotEqual(limits[1], "32")

    def test_bad_input_is_named(self):
        for words, says in (
            ("--loss 0.1", "--loss goes with --rdma"),
            ("--stale 0.1", "--stale goes with --rdma"),
            ("--failed-connects 1", "--failed-connects goes with --rdma"),
            ("--memlock 8M", "--memlock goes with --rdma"),
            ("--rdma --loss 1.5", "from 0 to 1"),
            ("--rdma --loss nan", "from 0 to 1"),
            ("--rdma --stale 101%", "from 0 to 1"),
            ("--rdma --stale 0=", "from 0 to 1"),
            ("--rdma --loss 2=1%", "names node 2"),
            ("--rdma --memlock 0.0=8M", "whole node"),
        ):
            with self.subTest(words):
                self.braid(f"lab pair {words} true", status=2, says=says)


if __name__ == "__main__":
    unittest.main()
