"""Cables are found for as long as a job runs, and ranks meet through the links that they have."""

import re
import tempfile
import time

from cluster import MEBIBYTE, Case, Cluster, halves, inside, main, ring_halves, wait_until

TRANSPORTS = ("", "--rdma")
PAIR = halves("0.0", "1.0")
HALF_NAMES = ("enp1s0f0np0", "enP2p1s0f0np0")
SLOT = 128 << 10
SCAN_SECONDS = 1  # By then the ranks have seen a change of address.
STAND_IN_SECONDS = 5  # By then they have tried other addresses.


class Finding(Case):
    def used(self, cluster, group, rdma):
        """The devices that carry an all-reduce; with `rdma`, only if TCP carries none of it."""
        if not rdma:
            return set(cluster.traffic(group, "all_reduce", 8 * MEBIBYTE))
        before = cluster.rdma_counts("tx_bytes")
        over_tcp = cluster.traffic(group, "all_reduce", 8 * MEBIBYTE)
        sent = cluster.rdma_counts("tx_bytes") - before
        return None if over_tcp else {half for half, size in sent.items() if size >= SLOT}

    def await_use(self, cluster, group, rdma, used):
        wait_until(lambda: self.used(cluster, group, rdma) == used, used)

    def shapes(self, cluster):
        return re.findall(r"^node0:.* the ranks form (.*)$", cluster.log(), re.MULTILINE)


class LateCables(Finding):
    def test_a_pair_leaves_the_management_network_for_a_cable_that_was_out_at_init(self):
        def check(transport, silent, more=""):
            with Cluster(f"pair {transport} {more}", BRAID_TCP_THREADS=2 * silent) as cluster:
                cluster.cut("0.0", silent)
                group = cluster.init()
                self.assertEqual(self.used(cluster, group, False), {"0.management", "1.management"})
                cluster.mend("0.0")
                self.await_use(cluster, group, transport, PAIR)
                cluster.init(slot=1).ask("all")
                cluster.settled = False

        cases = [(transport, silent) for transport in TRANSPORTS for silent in (False, True)]
        self.each(check, [*cases, ("--rdma", False, "--no-ipv6 --addresses link-local")])

    def test_a_ring_has_it_as_a_route_and_in_the_graph_of_new_communicators(self):
        def check(transport, silent):
            with Cluster(f"ring:4 {transport}", NCCL_DEBUG="INFO") as cluster:
                cluster.cut("0.0", silent)
                cluster.init()
                ends = cluster.init([0, 1], slot=1)
                cluster.mend("0.0")
                self.await_use(cluster, ends, transport, halves("0.0", "1.1"))
                self.assertEqual(
                    self.used(cluster, cluster.init(slot=2), transport), ring_halves(4)
                )
                before, _, after = self.shapes(cluster)
                self.assertIn("a chain", before)
                self.assertIn("a ring", after)
                cluster.settled = False

        self.each(check, [(t, silent) for t in TRANSPORTS for silent in (False, True)])

    def test_one_that_gets_only_tcp_is_named(self):
        with Cluster("pair --rdma") as cluster:
            cluster.cut("0.0")
            cluster.puppets[1].ask("set NCCL_IB_DISABLE 1")
            group = cluster.init()
            cluster.mend("0.0")
            self.await_use(cluster, group, False, PAIR)
            wait_until(lambda: cluster.warnings("is reached over TCP"), "the warning")
            cluster.settled = False

    def test_a_half_joins_its_twin(self):
        def check(transport):
            with Cluster(f"pair {transport}", BRAID_TCP_THREADS=2) as cluster:
                cluster.cut("0.0.1")
                group = cluster.init()
                self.assertEqual(self.used(cluster, group, transport), {"0.0.0", "1.0.0"})
                cluster.mend("0.0.1")
                self.await_use(cluster, group, transport, PAIR)
                cluster.settled = False

        self.each(check, [(transport,) for transport in TRANSPORTS])

    def test_a_cable_that_is_moved_to_the_other_port_is_found_there(self):
        def check(transport):
            with Cluster(f"0.0-s0,1.0-s0,1.1-s0 {transport}") as cluster:
                cluster.cut("1.1")
                group = cluster.init()
                cluster.cut("1.0")
                cluster.mend("1.1")
                self.await_use(cluster, group, transport, halves("0.0", "1.1"))
                cluster.settled = False

        self.each(check, [(transport,) for transport in TRANSPORTS])

    def test_addresses_that_come_later_are_used(self):
        def check(transport):
            with Cluster(f"pair {transport} --addresses none --no-ipv6", after_up=True) as cluster:
                group = cluster.init()
                for node in range(2):
                    for half, name in enumerate(HALF_NAMES):
                        cluster.on_node(
                            node, f"ip address add 10.{half}.0.{node + 1}/24 dev {name}"
                        )
                self.await_use(cluster, group, transport, PAIR)
                cluster.settled = False

        self.each(check, [(transport,) for transport in TRANSPORTS])

    def test_so_are_devices_that_did_not_exist(self):
        def rename(cluster, names, to, state):
            for name, new in zip(names, to, strict=True):
                lines = f"link set {name} down\nlink set {name} name {new}\nlink set {new} {state}"
                inside(cluster.puppets[1], "ip -batch -", lines)

        with Cluster("pair --addresses none") as cluster:
            rename(cluster, HALF_NAMES, ("gone0", "gone1"), "down")
            group = cluster.init()
            rename(cluster, ("gone0", "gone1"), HALF_NAMES, "up")
            self.await_use(cluster, group, False, PAIR)
            cluster.settled = False

    def test_a_management_address_that_changes_is_followed(self):
        with Cluster("ring:4 --no-ipv6", [0, 2], after_up=True) as cluster:
            group = cluster.init()
            for node in (0, 2):
                cluster.on_node(node, "ip address flush dev enP7s7")
                cluster.on_node(node, f"ip address add 192.168.0.{100 + node}/24 dev enP7s7")
                group.call("all_reduce")
            cluster.settled = False


class NewAddresses(Finding):
    LAB = "pair --addresses none --no-ipv6"

    def change(self, cluster, verb, network, nodes=(0, 1), half=0):
        for node in nodes:
            address = f"{network}.{node + 1}/24"
            cluster.on_node(node, f"ip address {verb} {address} dev {HALF_NAMES[half]}")

    def start(self, cluster, transport):
        for half in range(2):
            self.change(cluster, "add", f"10.{half}.0", half=half)
        group = cluster.init()
        self.await_use(cluster, group, transport, PAIR)
        cluster.settled = False
        return group

    def filter_input(self, cluster, family, rule):
        table = f"{family} shut"
        chain = f"add chain {table} in {{ type filter hook input priority 0; }}"
        for puppet in cluster.puppets:
            inside(puppet, "nft -f -", f"add table {table}\n{chain}\nadd rule {table} in {rule}")

    def check_return_without_first_subnet(self, cluster, group, transport):
        self.change(cluster, "delete", "10.0.0")
        wait_until(lambda: cluster.warnings("has failed"), "the old path to fail")
        self.await_use(cluster, group, transport, PAIR)

    def test_a_half_returns_although_another_address_came_before_its_own(self):
        def check(transport, node):
            with Cluster(f"{self.LAB} {transport}", after_up=True) as cluster:
                group = self.start(cluster, transport)
                self.change(cluster, "delete", "10.0.0", [node])
                self.change(cluster, "add", "10.9.0", [node])
                self.await_use(cluster, group, transport, {"0.0.1", "1.0.1"})
                time.sleep(SCAN_SECONDS)
                self.change(cluster, "add", "10.0.0", [node])
                self.await_use(cluster, group, transport, PAIR)

        self.each(check, [(transport, node) for transport in TRANSPORTS for node in range(2)])

    def test_a_half_follows_a_subnet_that_was_added_before_the_old_one_went(self):
        def check(transport):
            with Cluster(f"{self.LAB} {transport}", after_up=True) as cluster:
                group = self.start(cluster, transport)
                self.change(cluster, "add", "10.9.0")
                time.sleep(SCAN_SECONDS)
                self.check_return_without_first_subnet(cluster, group, transport)

        self.each(check, [(transport,) for transport in TRANSPORTS])

    def test_a_half_leaves_a_subnet_that_does_not_work_when_its_own_is_back(self):
        def check(transport):
            with Cluster(f"{self.LAB} {transport}", after_up=True) as cluster:
                group = self.start(cluster, transport)
                self.filter_input(cluster, "ip", "ip saddr 10.9.0.0/24 drop")
                self.change(cluster, "add", "10.9.0")
                self.change(cluster, "delete", "10.0.0", [0])
                self.await_use(cluster, group, transport, {"0.0.1", "1.0.1"})
                time.sleep(STAND_IN_SECONDS)
                self.change(cluster, "add", "10.0.0", [0])
                self.await_use(cluster, group, transport, PAIR)

        self.each(check, [(transport,) for transport in TRANSPORTS])

    def test_a_half_that_loses_ipv4_takes_its_link_local_addresses(self):
        def check(transport):
            with Cluster(f"pair --addresses none {transport}", after_up=True) as cluster:
                group = self.start(cluster, transport)
                self.check_return_without_first_subnet(cluster, group, transport)

        self.each(check, [(transport,) for transport in TRANSPORTS])

    def test_a_refusal_at_another_address_is_not_taken_for_the_peers_end(self):
        def check(node):
            with Cluster("pair --addresses none", after_up=True) as cluster:
                self.filter_input(cluster, "ip6", "tcp flags & (syn|ack) == syn reject")
                group = self.start(cluster, "")
                saved = cluster.folder / "addresses"
                cluster.on_node(node, f"ip -4 address save label 'en*' > {saved}")
                cluster.on_node(node, "ip -4 address flush label 'en*'")
                time.sleep(STAND_IN_SECONDS + 3)
                cluster.on_node(node, f"ip -4 address restore < {saved}")
                self.await_use(cluster, group, "", PAIR)

        self.each(check, [(node,) for node in range(2)])

    def test_a_half_returns_although_arp_has_misled_it_at_another_address(self):
        with Cluster("pair --addresses none --rdma", after_up=True) as cluster:
            group = self.start(cluster, "--rdma")
            for node, far in enumerate(reversed(cluster.puppets)):
                cluster.on_node(node, "echo 0 | tee /proc/sys/net/ipv4/conf/*/arp_ignore")
                for half, name in enumerate(HALF_NAMES):
                    cluster.on_node(node, f"ip address add 169.254.{half}.{node + 1}/16 dev {name}")
                twin = far.ask(f"shell ip -brief link show {HALF_NAMES[1]}").split()[2]
                entry = f"169.254.0.{2 - node} lladdr {twin} dev {HALF_NAMES[0]}"
                cluster.on_node(node, f"ip neighbour replace {entry}")
            time.sleep(SCAN_SECONDS)
            cluster.on_node(0, f"ip -6 address flush dev {HALF_NAMES[0]}")
            self.change(cluster, "delete", "10.0.0", [0])
            time.sleep(STAND_IN_SECONDS + 2)
            self.change(cluster, "add", "10.0.0", [0])
            self.await_use(cluster, group, "--rdma", PAIR)


class Routers(Finding):
    def route_through_node_2(self, cluster):
        """Each of the first two nodes' halves gets a subnet to itself, which node 2 joins."""
        cluster.on_node(2, "echo 1 > /proc/sys/net/ipv4/ip_forward")
        for node in range(2):
            for half, name in enumerate(HALF_NAMES):
                own, other = f"10.{half}.{node}", f"10.{half}.{1 - node}"
                cluster.on_node(2, f"echo 0 > /proc/sys/net/ipv4/conf/{name}/send_redirects")
                cluster.on_node(2, f"ip address add {own}.1/24 dev {name}")
                cluster.on_node(node, f"ip address add {own}.2/24 dev {name}")
                cluster.on_node(node, f"ip route add {other}.0/24 via {own}.1")
        cluster.on_node(2, "echo 0 > /proc/sys/net/ipv4/conf/all/send_redirects")

    def test_ports_that_only_a_router_joins_are_fabric(self):
        def check(transport):
            lab = f"switch:3 {transport} --addresses none --no-ipv6"
            with Cluster(lab, [0, 1], BRAID_MANAGEMENT="control") as cluster:
                self.route_through_node_2(cluster)
                group = cluster.init()
                group.ask("all")
                routers = set() if transport else halves("2.0")
                # Stripes pass over a half for a while if its thread has been off its core.
                self.await_use(cluster, group, transport, PAIR | routers)
                self.assert_quiet(cluster)

        self.each(check, [(transport,) for transport in TRANSPORTS])

    def test_a_routed_half_returns_although_another_address_came_before_its_own(self):
        lab = "switch:3 --rdma --addresses none --no-ipv6"
        with Cluster(lab, [0, 1], BRAID_MANAGEMENT="control") as cluster:
            self.route_through_node_2(cluster)
            group = cluster.init()
            self.await_use(cluster, group, True, PAIR)
            cluster.on_node(0, f"ip address flush dev {HALF_NAMES[0]}")
            cluster.on_node(0, f"ip address add 10.9.0.2/24 dev {HALF_NAMES[0]}")
            self.await_use(cluster, group, True, {"0.0.1", "1.0.1"})
            time.sleep(SCAN_SECONDS)
            cluster.on_node(0, f"ip address add 10.0.0.2/24 dev {HALF_NAMES[0]}")
            cluster.on_node(0, "ip route add 10.0.1.0/24 via 10.0.0.1")
            self.await_use(cluster, group, True, PAIR)
            cluster.settled = False

    def test_a_rank_that_forwards_in_its_kernel_is_no_router(self):
        lab = "switch:3 --addresses none --no-ipv6"
        with Cluster(lab, after_up=True, NCCL_DEBUG="INFO") as cluster:
            self.route_through_node_2(cluster)
            cluster.init()
            self.assertRegex(cluster.log(), "rank 0 reaches rank 1 .*a relay through node2")


class Meeting(Finding):
    def test_with_management_down_the_far_rank_meets_through_its_links(self):
        def check(transport, silent, settings):
            with Cluster(f"ring:4 {transport}", **settings) as cluster:
                cluster.init()
                for node in range(4):
                    cluster.cut(f"{node}.management", silent)
                for slot in (1, 2):
                    cluster.init(slot=slot).call("alltoall")
                cluster.settled = False

        cases = [(t, silent, {}) for t in TRANSPORTS for silent in (False, True)]
        with tempfile.NamedTemporaryFile("w") as key:
            print("braid-key-1", "5e" * 32, file=key, flush=True)
            known = {"NCCL_COMM_ID": "192.168.0.10:29400", "BRAID_KEY_FILE": key.name}
            self.each(check, [*cases, ("", False, known)])


if __name__ == "__main__":
    main()
