"""What leaves the fabric, as a lab's wire shows it; and who may meet with no cluster key."""

import contextlib
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from cluster import (
    INVALID_USAGE,
    MEBIBYTE,
    PATIENCE,
    Case,
    Cluster,
    entering,
    halves,
    main,
    ring_halves,
    wait_until,
)
from rdma import PAIR, RdmaCase, on_rdma, total
from unreachable import contain

TEXT = "the-weights-of-a-secret-model"
MANAGEMENT, WIFI = "enP7s7", "wlP9s9"
HALVES = ("enp1s0f0np0", "enP2p1s0f0np0")


@contextlib.contextmanager
def tapping(puppet, *words):
    command = [*entering(puppet), sys.executable, "-SB", Path(__file__).with_name("tap.py"), *words]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as tap:
        try:
            assert tap.stdout.readline() == "ready\n"
            yield tap
        finally:
            tap.kill()


def counts(tap):
    return map(int, tap.communicate(timeout=PATIENCE)[0].split())


def pull_cable(cluster):
    cluster.cut("0.0")
    cluster.settled = False


class WireCase(Case):
    def shows_text(self, cluster, group, device=MANAGEMENT, repeats=1):
        with tapping(cluster.puppets[1], device, "count", TEXT) as tap:
            for _ in range(repeats):
                group.ask("spread", TEXT)
            size, found = counts(tap)
        self.assertGreater(size, MEBIBYTE // 16, "the tensor went another way")
        return found > 0


class Wire(WireCase):
    def test_a_pulled_cable_shows_no_tensor_unless_both_ends_trust_their_lan(self):
        def check(transport, trusting):
            with Cluster(f"pair {transport}") as cluster:
                for puppet in cluster.puppets[:trusting]:
                    puppet.ask("set BRAID_SEAL 0")
                group = cluster.init()
                pull_cable(cluster)
                self.assertEqual(self.shows_text(cluster, group), trusting == 2)

        self.each(check, [("--rdma", 0), ("", 1), ("", 2)])

    def test_nor_does_a_plain_lan_that_is_all_there_is(self):
        with Cluster("ring:4 --mixed-names", [1, 3], BRAID_MANAGEMENT="control") as cluster:
            for node in (1, 3):
                cluster.on_node(node, "ip route del default")
                cluster.on_node(node, "for n in 0 1 2 3; do ip link set eth$n down; done")
            self.assertFalse(self.shows_text(cluster, cluster.init(), "eno1"))

    def assert_hidden_once_the_routes_go(self, cluster, group):
        with tapping(cluster.puppets[1], MANAGEMENT, "count", TEXT) as tap:
            cluster.on_node(0, "; ".join(f"ip route flush dev {half}" for half in HALVES))
            group.ask("spread", TEXT)
            _, found = counts(tap)
        self.assertEqual(found, 0)
        cluster.settled = False

    def test_a_cables_socket_does_not_follow_the_default_route_when_its_own_has_gone(self):
        with Cluster("pair --no-ipv6", after_up=True) as cluster:
            group = cluster.init()
            cluster.on_node(0, "ip route replace default via 192.168.0.11")
            self.assert_hidden_once_the_routes_go(cluster, group)

    def test_nor_a_route_with_no_router_where_the_lan_answers_arp_for_the_cable(self):
        with Cluster("pair --no-ipv6", after_up=True) as cluster:
            cluster.on_node(0, f"ip route replace default dev {MANAGEMENT}")
            for device in ("all", MANAGEMENT):
                cluster.on_node(1, f"echo 0 >/proc/sys/net/ipv4/conf/{device}/arp_ignore")
            group = cluster.init()
            self.assert_hidden_once_the_routes_go(cluster, group)

    def test_nor_a_route_that_comes_later(self):
        def check(after_up, route):
            with Cluster("pair --no-ipv6", after_up=after_up) as cluster:
                group = cluster.init()
                cluster.settled = False
                for device in ("all", MANAGEMENT):
                    cluster.on_node(1, f"echo 0 >/proc/sys/net/ipv4/conf/{device}/arp_ignore")
                cluster.on_node(0, route)
                with tapping(cluster.puppets[1], MANAGEMENT, "count", TEXT) as tap:
                    group.ask("spread", TEXT)
                    _, found = counts(tap)
                self.assertEqual(found, 0)

        main_table = f"for n in 100 101; do ip route add 10.$n.0.2 dev {MANAGEMENT}; done"
        vpn = f"ip route add 10.100.0.0/15 dev {MANAGEMENT} table 52; ip rule add lookup 52"
        self.each(check, [(True, main_table), (True, vpn), (False, vpn)])

    def test_an_altered_segment_breaks_its_path_and_the_job_sends_again(self):
        with Cluster("pair --no-ipv6 --management-rate 100M", after_up=True) as cluster:
            group = cluster.init()
            pull_cable(cluster)
            with tapping(cluster.puppets[1], MANAGEMENT, "alter") as tap:
                group.churn()
                tap.wait(PATIENCE)
                self.assertEqual(tap.stdout.read(), "closed\n")
            group.stop()
            group.call("all_reduce", MEBIBYTE)
            self.assertTrue(cluster.warnings("altered on its way"))

    def test_an_excluded_device_carries_no_data_and_the_job_waits_for_another(self):
        with Cluster("pair --decoys=wifi,docker", NCCL_SOCKET_IFNAME="^docker,wl") as cluster:
            for node in range(2):
                cluster.on_node(node, f"ip link set {MANAGEMENT} down")
            group = cluster.init()
            pull_cable(cluster)
            since, before = time.monotonic(), cluster.sent()
            group.start("all_reduce", MEBIBYTE)
            wait_until(lambda: cluster.warnings("The job waits for it"), "the job to wait")
            self.assertEqual(cluster.data(cluster.sent() - before, since), {})
            cluster.mend("0.0")
            group.successes()

    def test_nor_does_one_that_the_kernel_routes_by(self):
        def check(excluded):
            lab = "ring:4 --no-ipv6"
            with Cluster(lab, [0, 2], True, NCCL_DEBUG="INFO") as cluster:
                cluster.on_node(2, f"ip address flush dev {MANAGEMENT}")
                cluster.on_node(2, f"ip address add 192.168.9.12/24 dev {MANAGEMENT}")
                for node in (0, 2):
                    cluster.on_node(node, f"ip route replace default dev {MANAGEMENT}")
                cluster.settled = False
                if excluded is None:
                    self.assertFalse(self.shows_text(cluster, cluster.init()))
                    self.assertIn("a route", cluster.log())
                    return
                cluster.puppets[excluded].ask(f"set NCCL_SOCKET_IFNAME ^{MANAGEMENT}")
                for puppet in cluster.start_init().puppets:
                    self.assertIn("NCCL_SOCKET_IFNAME", puppet.answer().text)

        self.each(check, [(None,), (0,), (1,)])

    def test_wifi_is_sealed_where_it_is_allowed_and_the_wire_is_not(self):
        with Cluster("ring:4 --decoys=wifi", [0, 2], NCCL_SOCKET_IFNAME="^enP7") as cluster:
            self.assertFalse(self.shows_text(cluster, cluster.init(), WIFI))
            cluster.settled = False


def route_by_half(cluster, command="ip route replace default via 10.100.0.254"):
    for node in range(2):
        cluster.on_node(node, f"{command} dev {HALVES[0]}")


class FastLans(WireCase, RdmaCase):
    """The nodes' fast ports are on a switch, which gives them a default route."""

    def test_one_gets_no_rdma_and_shows_no_tensor_on_either_half(self):
        def check(command, device):
            with on_rdma("switch:2 --no-management --mtu 1500") as cluster:
                route_by_half(cluster, command)
                group = cluster.init()
                self.assertFalse(self.shows_text(cluster, group, device, repeats=8))
                self.assertEqual(total(cluster, "tx_bytes"), 0)
                self.assert_warned(cluster, range(2), "is on the LAN", "BRAID_SEAL=0")

        v4, v6 = "ip route add default via 10.100.0.254", "ip -6 route add default via fe80::1"
        self.each(check, [(v4, HALVES[1]), (v6, HALVES[0])])

    def test_a_switch_that_was_set_up_as_a_fabric_or_is_trusted_gets_rdma(self):
        def check(options, settings):
            with on_rdma(f"switch:2 {options}", **settings) as cluster:
                route_by_half(cluster, "ip route add default via 10.100.0.254 metric 500")
                self.await_use(cluster, cluster.init(), PAIR)
                self.assert_quiet(cluster)

        plain = "--no-management --mtu 1500"
        self.each(check, [("--no-management", {}), ("--mtu 1500", {}), (plain, {"BRAID_SEAL": 0})])

    def test_so_does_one_beside_a_lan_that_is_wifi_or_a_bridge(self):
        def check(device):
            with on_rdma("switch:2 --no-management --mtu 1500 --decoys=wifi") as cluster:
                for node in range(2):
                    cluster.on_node(node, "ip link add br0 up type bridge")
                    cluster.on_node(node, f"ip route replace default dev {device}")
                route_by_half(cluster, "ip route add default via 10.100.0.254 metric 500")
                self.assertEqual(self.used(cluster, cluster.init()), PAIR)
                self.assert_quiet(cluster)

        self.each(check, [(WIFI,), ("br0",)])

    def test_a_cable_by_which_a_node_has_its_neighbours_internet_is_no_lan(self):
        def check(lab, route, used):
            with on_rdma(f"{lab} --no-management --mtu 1500") as cluster:
                cluster.on_node(1, route)
                self.await_use(cluster, cluster.init(), used)
                self.assert_quiet(cluster)

        v4 = "ip route add default via 10.100.0.1"
        v6 = (
            f"braid lab exec 0 'ip address add fd00::1/64 dev {HALVES[0]} nodad'; "
            f"ip route add default via fd00::1 dev {HALVES[0]} onlink"
        )
        self.each(check, [("pair", v4, PAIR), ("pair", v6, PAIR), ("ring:3", v4, ring_halves(3))])

    def test_but_a_lan_stays_one_where_its_router_is_a_node(self):
        with on_rdma("switch:2 --no-management --mtu 1500") as cluster:
            cluster.on_node(0, "ip route add default via 10.100.0.254")
            cluster.on_node(1, "ip route add default via 10.100.0.1")
            self.assertFalse(self.shows_text(cluster, cluster.init(), HALVES[0], repeats=8))
            self.assertEqual(total(cluster, "tx_bytes"), 0)
            cluster.settled = False

    def test_beside_a_cable_it_is_the_last_resort(self):
        with on_rdma("0.0-s0,1.0-s0,0.1-1.1 --no-management") as cluster:
            route_by_half(cluster)
            group = cluster.init()
            self.await_use(cluster, group, halves("0.1", "1.1"))
            cluster.cut("0.1")
            cluster.settled = False
            self.assertFalse(self.shows_text(cluster, group, HALVES[0]))


class Bans(RdmaCase):
    def test_a_banned_cable_carries_no_data_even_as_the_only_way(self):
        def check(lab):
            with Cluster(lab) as cluster:
                cluster.puppets[1].ask("set NCCL_SOCKET_IFNAME ^enp1,enP2")
                cluster.settled = False
                cause = "NCCL_SOCKET_IFNAME on node1 excludes en"
                if "--no-management" in lab:
                    for puppet in cluster.start_init().puppets:
                        self.assertIn(cause, puppet.answer().text)
                    return
                used = cluster.traffic(cluster.init(), "all_reduce", MEBIBYTE)
                self.assertEqual(set(used), {"0.management", "1.management"})
                self.assert_warned(cluster, range(2), "over the management network", cause)

        self.each(check, [("pair",), ("pair --no-management",)])

    def test_each_list_bans_only_its_own_transport(self):
        def check(settings, by_rdma, warners):
            with on_rdma("pair", **settings) as cluster:
                self.assertEqual(bool(self.used(cluster, cluster.init(), 4 << 20)), by_rdma)
                self.assert_warned(cluster, warners, "over TCP", "NCCL_IB_HCA on node", "excludes")

        hca, ifname = {"NCCL_IB_HCA": "^roce"}, {"NCCL_SOCKET_IFNAME": "^en"}
        self.each(check, [(hca, False, [0, 1]), (ifname, True, [])])


class NoKey(Case):
    def setUp(self):
        if Path("/etc/braid/cluster.key").exists():
            self.skipTest("this machine has a cluster key for all its users")

    def cluster(self, lab, ranks, address):
        cluster = Cluster(lab, ranks, after_up=True, NCCL_COMM_ID=f"{address}:29400", HOME="/none")
        cluster.settled = False
        return cluster

    def refusal(self, puppet, path):
        puppet.tell(f"init 0 {path} 1 2")
        answer = puppet.answer()
        self.assertEqual(answer.code, INVALID_USAGE, answer)
        self.assertIn("needs a cluster key", answer.text)
        return answer.text

    def test_the_lan_can_neither_join_nor_stop_a_job_even_at_an_address_of_the_fabric(self):
        with self.cluster("ring:4", [0, 1, 2], "10.100.0.1") as cluster:
            first, second, outsider = cluster.puppets
            cluster.on_node(2, "ip route add 10.100.0.1/32 via 192.168.0.10")
            path = cluster.new_id(first)
            first.tell(f"init 0 {path} 0 2")
            self.refusal(outsider, path)
            wait_until(lambda: cluster.warnings("turned a caller away", "192.168.0.12"), "rank 0")
            second.tell(f"init 0 {path} 1 2")
            group = cluster.group([0, 1])
            group.successes()
            group.call("all_reduce", MEBIBYTE)

    def test_ranks_of_one_host_meet_at_its_management_address(self):
        with self.cluster("pair", [0, 0], "192.168.0.10") as cluster:
            cluster.init().call("all_reduce", MEBIBYTE)
            self.assert_quiet(cluster)

    def test_so_do_its_bridged_containers(self):
        def check(address, contained):
            with self.cluster("pair --decoys=docker", [0, 0], address) as cluster:
                for rank in contained:
                    contain(cluster, rank, f"172.17.0.{2 + rank}")
                cluster.init().call("all_reduce", 4096)

        self.each(check, [("172.17.0.2", [0, 1]), ("172.17.0.2", [0]), ("192.168.0.10", [1])])

    def test_but_not_a_container_under_another_kernel(self):
        with self.cluster("pair --decoys=docker", [0, 0], "172.17.0.2") as cluster:
            first, stranger = cluster.puppets
            for rank in range(2):
                contain(cluster, rank, f"172.17.0.{2 + rank}")
            (cluster.folder / "boot").write_text("1b0a5c0e-52a7-4f0c-9d57-0c9f1e6b7a31\n")
            stranger.ask(f"cover /proc/sys/kernel/random/boot_id {cluster.folder}/boot")
            path = cluster.new_id(first)
            first.tell(f"init 0 {path} 0 2")
            self.assertIn("is on another host", self.refusal(stranger, path))
            first.signal(signal.SIGKILL)

    def test_the_errors_command_makes_a_key_with_which_ranks_meet_over_the_lan(self):
        with self.cluster("pair", [0, 1, 0], "192.168.0.10") as cluster:
            _, second, keyless = cluster.puppets
            path = cluster.new_id(keyless)
            keyless.tell(f"init 0 {path} 0 2")
            error = self.refusal(second, path)
            keyless.signal(signal.SIGKILL)
            command = re.search(r"run `(.*)`", error)[1]
            shell = ["sh", "-c", f"HOME={cluster.folder}; {command}"]
            subprocess.run(shell, check=True)
            key = cluster.folder / ".config/braid/cluster.key"
            made = key.read_text()
            self.assertIn(b"exists", subprocess.run(shell, capture_output=True, check=False).stderr)
            self.assertEqual(key.read_text(), made)
            for puppet in cluster.puppets[:2]:
                puppet.ask(f"set HOME {cluster.folder}")
                puppet.ask("set NCCL_COMM_ID 192.168.0.10:29401")
            cluster.init([0, 1]).call("all_reduce", MEBIBYTE)


if __name__ == "__main__":
    main()
