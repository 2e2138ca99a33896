"""`braid lab` builds the cluster that it is asked for, and leaves nothing of it behind."""

import ipaddress
import json
import os
import shutil
import signal
import sys
import tempfile
import unittest
from pathlib import Path

from command import BRAID, LIBRARY, Case, finish, reason_for_no_lab, started

ON_NODE = (sys.executable, "-B", Path(__file__).with_name("on_node.py"))
SPARK = ["enp1s0f0np0", "enP2p1s0f0np0", "enp1s0f1np1", "enP2p1s0f1np1"]
BENCH = "braid bench all_reduce -b 1K -e 1M -f 32 --iters 2 -w 0"
MEBIBYTE = 1 << 20


def hearing(*segments):
    """What each half should hear, if each string lists the ports of one segment."""
    heard = {}
    for segment in segments:
        halves = [f"{port}.{half}" for port in segment.split() for half in (0, 1)]
        heard |= {own: sorted(set(halves) - {own}) for own in halves}
    return heard


def devices_of(report, kind="half"):
    return {
        f"{node['node']}.{device['port']}.{device['half']}": device
        for node in report["nodes"]
        for device in node["devices"]
        if device["kind"] == kind
    }


class LabCase(Case):
    def on_nodes(self, flags, *job):
        with tempfile.NamedTemporaryFile("r") as file:
            done = self.braid(f"lab {flags} --report", file.name, "--", *ON_NODE, *job)
            self.counters = json.load(file)
        return [json.loads(line) for line in done.stdout.splitlines()]

    def listen(self, flags, *steps):
        """For each step, what every device that has carrier hears."""
        return [
            {own: heard for node in step for own, heard in node.items() if heard is not None}
            for step in zip(*self.on_nodes(flags, "listen", *steps), strict=True)
        ]


class Cabling(LabCase):
    def test_each_half_hears_its_cable_and_no_other(self):
        for topology, segments in (
            ("pair", ["0.0 1.0"]),
            ("ring:2", ["0.0 1.1", "1.0 0.1"]),
            ("ring:4 --mixed-names", ["0.0 1.1", "1.0 2.1", "2.0 3.1", "3.0 0.1"]),
            ("chain:3", ["0.0 1.1", "1.0 2.1"]),
            ("switch:3", ["0.0 1.0 2.0"]),
            ("0.1-1.1,1.0-s3,s3-2.1,3.0-s3,3.1-s0", ["0.1 1.1", "1.0 2.1 3.0", "3.1"]),
        ):
            with self.subTest(topology):
                self.assertEqual(
                    self.listen(f"{topology} --no-management", ""), [hearing(*segments)]
                )

    def test_cut_and_mend(self):
        whole = hearing("0.0 1.1", "1.0 2.1")
        deaf = {own: [] for own in hearing("0.0 1.1")}
        one_half_less = {
            own: [other for other in heard if other != "1.0.1"]
            for own, heard in whole.items()
            if own != "1.0.1"
        }
        expected = {
            "cut 1.1": hearing("1.0 2.1"),
            "mend 0.0": whole,
            "cut --silent 0.0": whole | deaf,
            "mend 0": whole,
            "cut 1.0.1": one_half_less,
            "cut 1": {},
            "mend 1": whole,
        }
        heard = self.listen("chain:3 --no-management", *expected)
        self.assertEqual(dict(zip(expected, heard, strict=True)), expected)

    def test_a_device_that_has_lost_its_addresses_holds_up_no_cut(self):
        if not shutil.which("ip"):
            self.skipTest("there is no ip command")
        steps = "ip address flush dev enP7s7 && braid lab cut 0.0 && braid lab mend 0"
        self.braid("lab pair --ranks 0 -- sh -c", steps)

    def test_a_cut_at_a_switch_spares_the_others(self):
        before, after = self.listen("switch:3", "cut 1.0", "cut 2.management")
        management = {"0.enP7s7": ["1.enP7s7"], "1.enP7s7": ["0.enP7s7"]}
        self.assertEqual(before["2.enP7s7"], ["0.enP7s7", "1.enP7s7"])
        self.assertEqual(after, hearing("0.0 2.0") | management)
        cut = [name for name, device in devices_of(self.counters).items() if device["cut"]]
        self.assertEqual(cut, ["1.0.0", "1.0.1"])


class Nodes(LabCase):
    def test_a_node_looks_like_a_spark(self):
        for number, node in enumerate(self.on_nodes("pair", "look")):
            halves = [node["devices"][f"{number}.{p}.{h}"] for p in (0, 1) for h in (0, 1)]
            self.assertEqual([half["name"] for half in halves], SPARK)
            self.assertEqual([half["carrier"] for half in halves], [True, True, False, False])
            self.assertEqual(len(node["devices"]), 6)
            self.assertEqual(node["defaults"], ["enP7s7"])
            self.assertEqual(sorted(node["ipv6"]), sorted([*SPARK[:2], "enP7s7", "lo"]))
            self.assertEqual(node["host"], f"node{number}")
            self.assertEqual(node["address"], f"192.168.0.{10 + number}")

    def test_names_mtus_and_decoys(self):
        flags = "pair --mixed-names --mtu 4000 --mtu 1.0.1=1500 --decoys=wifi,docker --no-ipv6"
        first, second = self.on_nodes(f"{flags} --no-management", "look")
        self.assertEqual(first["devices"]["0.0.0"]["name"], SPARK[0])
        self.assertEqual(second["devices"]["1.0.0"], {"name": "eth1", "mtu": 4000, "carrier": True})
        self.assertEqual(second["devices"]["1.0.1"]["mtu"], 1500)
        self.assertTrue(first["devices"]["0.docker0"]["carrier"])
        self.assertEqual((first["defaults"], first["ipv6"]), (["wlP9s9"], []))

    @unittest.skipUnless(os.access("/dev/net/tun", os.W_OK), "this user cannot open /dev/net/tun")
    def test_the_vpn_decoy(self):
        (node,) = self.on_nodes("pair --decoys --ranks 1", "look")
        self.assertEqual(
            node["devices"]["1.tailscale0"], {"name": "tailscale0", "mtu": 1280, "carrier": True}
        )

    def test_ranks_in_any_order_on_some_nodes(self):
        names = ("RANK", "WORLD_SIZE", "BRAID_LAB_NODE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        ranks = self.on_nodes("ring:4 --ranks 3,1 --per-node 2", "look")
        seen = [" ".join(rank["environment"][name] for name in names) for rank in ranks]
        self.assertEqual(seen, ["0 4 3 0 2", "1 4 3 1 2", "2 4 1 0 2", "3 4 1 1 2"])
        self.assertEqual({rank["environment"]["MASTER_ADDR"] for rank in ranks}, {"192.168.0.13"})
        self.braid("lab pair sh -c", 'test -z "$NCCL_HOSTID"', NCCL_HOSTID="same")

    def test_addressing(self):
        for mode, subnets, prefix in (
            ("30", 6, 30),
            ("24", 6, 24),
            ("planes", 2, 24),
            ("link-local", 1, 16),
        ):
            with self.subTest(mode):
                self.on_nodes(f"ring:3 --addresses {mode}", "pour", "1000", "0.0.1>1.1.1")
                halves = devices_of(self.counters).values()
                addresses = {ipaddress.ip_interface(half["address"]) for half in halves}
                self.assertEqual(len(addresses), 12)
                self.assertEqual(len({address.network for address in addresses}), subnets)
                self.assertEqual({address.network.prefixlen for address in addresses}, {prefix})
        report = self.report("lab ring:3 --addresses none --json true")
        self.assertEqual({half["address"] for half in devices_of(report).values()}, {None})

    def test_a_half_answers_for_its_twin_only_when_asked_to(self):
        for flags, answers in (("", 1), ("--twin-arp", 2)):
            asker, _ = self.on_nodes(f"pair {flags}", "ask", "10.100.0.2")
            self.assertEqual(asker, answers)

    def test_the_largest_lab(self):
        self.assertEqual(len(self.report("lab ring:64 --ranks 63 --json true")["nodes"]), 64)


class Traffic(LabCase):
    def test_counters_show_where_the_bytes_went(self):
        self.on_nodes("ring:3", "pour", str(MEBIBYTE), "1.0.1>2.1.1")
        for key, expected in (("tx_bytes", "1.0.1"), ("rx_bytes", "2.1.1")):
            halves = devices_of(self.counters).items()
            self.assertEqual([name for name, half in halves if half[key] >= MEBIBYTE], [expected])

    def assert_limited(self, flags, *flows):
        """Only that it takes no less time than the limit allows, which holds on a busy machine."""
        size, burst = MEBIBYTE // 2, 80 << 10
        times = [at for node in self.on_nodes(flags, "pour", str(size), *flows) for at in node]
        self.assertEqual(len(times), 2 * len(flows))
        self.assertGreater(max(times) - min(times), (size * len(flows) - burst) * 8 / 20e6)

    def test_a_slow_half_is_slow_both_ways(self):
        self.assert_limited("pair --rate 0.0.1=20M", "0.0.1>1.0.1")
        self.assert_limited("switch:3 --rate 0.0.1=20M", "1.0.1>0.0.1", "2.0.1>0.0.1")

    def test_two_ports_share_a_pcie_link(self):
        with started("lab pair --pcie-rate 1G true") as process:
            if "the kernel must have" in (why := finish(process).stderr):
                self.skipTest(why)
        self.assert_limited("ring:3 --pcie-rate 0=20M", "0.0.1>1.1.1", "0.1.1>2.0.1")
        self.assert_limited("ring:3 --pcie-rate 0=20M", "1.1.0>0.0.0", "2.0.0>0.1.0")

    def test_the_benchmark_needs_no_flags_and_crosses_the_network(self):
        report = self.report("lab ring:4 --json -- sh -c", f"{BENCH} && {BENCH}", says="0 OK")
        for node in report["nodes"]:
            self.assertGreater(sum(device["tx_bytes"] for device in node["devices"]), MEBIBYTE)


class Endings(Case):
    def test_one_failure_ends_the_rest(self):
        script = "[ $RANK = 1 ] && exit 7; exec sleep 1000"
        report = self.report(
            "lab pair --json sh -c", script, status=1, says="1 on node1 exited with status 7"
        )
        endings = [(rank["exit"], rank["signal"]) for rank in report["ranks"]]
        self.assertEqual(endings, [(None, signal.SIGTERM), (7, None)])

    def test_keep_going(self):
        script = "[ $RANK = 1 ] && exit 7; sleep 2; echo survived"
        self.assertEqual(
            self.braid("lab pair --keep-going sh -c", script, status=1).stdout, "survived\n"
        )

    def test_timeout(self):
        self.braid("lab pair --timeout 1 sleep 1000", status=1, says="--timeout")

    def test_nothing_is_left_or_touched(self):
        def machine():
            devices = sorted(path.name for path in Path("/sys/class/net").iterdir())
            files = ("/proc/net/route", "/etc/hosts", "/proc/sys/net/ipv4/conf/all/arp_ignore")
            mounted = "braid-lab" in Path("/proc/self/mounts").read_text()
            state = [Path(file).read_text() for file in files]
            return devices, state, mounted, Path("/run/braid-lab").exists(), os.uname().nodename

        before = machine()
        script = "setsid sleep 1000 & echo started; "
        for number in (0, signal.SIGTERM, signal.SIGKILL):
            with started("lab ring:3 sh -c", script + ("wait" if number else "")) as process:
                self.assertEqual(process.stdout.readline(), "started\n")
                self.assertEqual(machine(), before)
                process.send_signal(number)
                self.ended(process, -number)
            self.assertEqual(machine(), before)

    @unittest.skipUnless(os.geteuid() == 0, "every other test has run without root")
    def test_without_root(self):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder).chmod(0o755)
            shutil.copy(LIBRARY, folder)
            nobody = {"user": 65534, "group": 65534, "extra_groups": [], "cwd": folder}
            settings = {"program": shutil.copy(BRAID, folder), "options": nobody}
            script = f"braid lab cut --silent 0.0 && braid lab mend 0.0 && {BENCH}"
            with started("lab pair --rate 1G sh -c", script, **settings) as process:
                done = finish(process)
        if "cannot make namespaces" in done.stderr:
            self.skipTest(done.stderr)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertIn("0 OK", done.stdout)


class Usage(Case):
    def test_bad_input_is_named(self):
        for words, says in (
            ("pair", "give a topology and a command"),
            ("ring:1 true", "from 2 to 64"),
            ("ring:65 true", "from 2 to 64"),
            ("ring:4294967300 true", "from 2 to 64"),
            ("mesh:4 true", "'mesh:4' is not"),
            (", true", "empty"),
            ("0.0-1.2 true", "'0.0-1.2' is not"),
            ("0.0-1.0,0.0-2.0 true", "port 0.0 has two cables"),
            ("0.0-0.0 true", "port 0.0 has two cables"),
            ("leaves:9x8 true", "at most 64 nodes"),
            ("s0-s1 true", "two switches"),
            ("pair --ranks 0,2 true", "names node 2"),
            ("pair --ranks 0,,1 true", "--ranks is ''"),
            ("pair --per-node 200 true", "at most 256"),
            ("pair --rate 5=1G true", "names node 5"),
            ("pair --rate 0.0.2=1G true", "before the ="),
            ("pair --rate fast true", "--rate is 'fast'"),
            ("pair --pcie-rate 0.0.1=1G true", "NODE.LINK"),
            ("pair --mtu 100 true", "from 1280"),
            ("pair --addresses dhcp true", "'dhcp'"),
            ("pair --decoys=half true", "no decoy"),
            ("pair --report /absent/report true", "/absent/report"),
            ("cut", "say where"),
            ("cut 0.x", "'0.x' is not"),
            ("mend --silent 0", "goes with cut"),
            ("lose 0.0", "say what share"),
            ("lose 0.0 101%", "from 0 to 1"),
            ("cut 0.0", "only inside a lab"),
        ):
            self.braid(f"lab {words}", status=2, says=says)

    def test_bad_input_inside(self):
        self.braid("lab pair absent-command", status=1, says="cannot run absent-command")
        self.braid("lab pair braid lab cut 2", status=1, says="there is no node 2")
        self.braid("lab pair braid lab cut 0.1", status=1, says="no cable is plugged in")

    def test_the_commands_words_are_passed_as_they_are(self):
        words = ["--json", "$RANK; a b", "--"]
        out = self.braid("lab pair --ranks 0 -- printf %s\\n", *words).stdout
        self.assertEqual(out.splitlines(), words)


if __name__ == "__main__":
    if complaint := reason_for_no_lab():
        print("skipped:", complaint)
        sys.exit(77)
    unittest.main()
