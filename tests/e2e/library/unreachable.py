"""Where a cluster differs from the lab's, a rank that cannot connect names the real cause."""

import signal
from pathlib import Path

from cluster import Case, Cluster, halves, inside, main

PORTS = "29600-29609"
HALVES = ("enp1s0f0np0", "enP2p1s0f0np0")
ANY_RANGE = "set BRAID_PORTS=29600-29699 on every node, and open those TCP ports to the job's nodes"
THE_RANGE = f"open the TCP ports of BRAID_PORTS={PORTS} to the job's nodes only"
CONTAINER = "in a container with a network of its own"
HOST_NETWORK = "`--network host`"
FIREWALL = """table inet wall {
    chain %s { type filter hook %s priority 0; oifname lo accept; iifname lo accept; %s; }
}
"""
NAT = """table ip docker {
    chain out { type nat hook postrouting priority 100; ip saddr 172.17.0.0/16 masquerade; }
}
"""


def guard(puppet, verdict, calls="", hook="input"):
    """As a firewall that keeps state does, it stops only new connections."""
    inside(puppet, "nft -f -", FIREWALL % (hook, hook, f"{calls} tcp flags == syn {verdict}"))


def readdress(puppet, device, address):
    inside(puppet, "ip -batch -", f"address flush dev {device}\naddress add {address} dev {device}")


def contain(cluster, rank, address="172.17.0.2"):
    """Puts the rank on its node's Docker bridge, behind NAT. The lab needs `--decoys=docker`."""
    puppet = cluster.puppets[rank]
    inside(puppet, "nft -f -", NAT)
    pid = puppet.ask("isolate")
    cluster.on_node(
        cluster.nodes[rank],
        f"ip link add veth{rank} up master docker0 type veth peer name eth0 netns {pid} && "
        "echo 1 >/proc/sys/net/ipv4/ip_forward",
    )
    commands = ["link set lo up", "link set eth0 up", f"address add {address}/16 dev eth0"]
    inside(puppet, "ip -batch -", "\n".join([*commands, "route add default via 172.17.0.1"]))


def failing(lab, **settings):
    cluster = Cluster(lab, after_up=True, BRAID_TIMEOUT=2, **settings)
    cluster.settled = False
    return cluster


class Unreachable(Case):
    def assert_rendezvous_fails(self, cluster, *words, never=()):
        answer = cluster.start_init().puppets[1].answer()
        cluster.puppets[0].signal(signal.SIGKILL)
        self.assertNotEqual(answer.code, 0)
        for word in ("cannot reach the rendezvous", *words):
            self.assertIn(word, answer.text)
        for word in never:
            self.assertNotIn(word, answer.text)

    def assert_slow(self, cluster, *words):
        cluster.init().call("all_reduce", 4096)
        self.assert_warned(cluster, range(2), "over the management network", *words)


class Firewalls(Unreachable):
    def test_one_before_the_rendezvous(self):
        def check(node, hook, verdict, settings, words):
            with failing("pair", **settings) as cluster:
                guard(cluster.puppets[node], verdict, hook=hook)
                ended = () if verdict == "reject with tcp reset" else ("still be running",)
                self.assert_rendezvous_fails(cluster, *words, never=ended)

        prohibit = "reject with icmpx type admin-prohibited"
        cases = [
            (0, "input", "drop", {}, ["is up, and a firewall there or here drops", ANY_RANGE]),
            (1, "output", "drop", {"BRAID_PORTS": PORTS}, ["on this host lets no TCP", THE_RANGE]),
            (0, "input", prohibit, {"BRAID_PORTS": PORTS}, ["a firewall rejects", THE_RANGE]),
            (0, "input", "reject with tcp reset", {}, ["a firewall refuses", ANY_RANGE]),
        ]
        self.each(check, cases)

    def test_an_id_that_nothing_listens_for_is_named_before_any_firewall(self):
        with failing("pair") as cluster:
            maker, latecomer = cluster.puppets
            path = cluster.new_id(maker)
            maker.exit()
            latecomer.tell(f"init 0 {path} 1 2")
            self.assertRegex(
                latecomer.answer().text,
                "nothing listens for this id.*aborted.*Only if that process is still waiting",
            )

    def test_a_range_that_only_one_node_has(self):
        with failing("pair") as cluster:
            cluster.puppets[1].ask(f"set BRAID_PORTS {PORTS}")
            guard(cluster.puppets[0], "drop", f"tcp dport != {PORTS}")
            self.assert_rendezvous_fails(cluster, f"BRAID_PORTS={PORTS} is not set there too")

    def test_one_that_opens_only_the_rendezvous(self):
        def check(verdict, cause):
            with failing("pair", BRAID_PORTS=PORTS) as cluster:
                cluster.hand.ask("set BRAID_PORTS 29700-29700")
                for puppet in cluster.puppets:
                    guard(puppet, verdict, f"tcp dport {PORTS}")
                path = cluster.new_id(cluster.hand)
                for puppet in cluster.puppets:
                    puppet.tell(f"init 0 {path} {puppet.rank} 2")
                texts = [puppet.answer().text for puppet in cluster.puppets]
                self.assertIn(cause, str(texts))
                for text in texts:
                    self.assertIn(THE_RANGE, text)

        self.each(check, [("drop", "there or here drops"), ("reject", "a firewall refuses")])

    def test_one_that_closes_only_the_cables(self):
        with Cluster("pair", after_up=True) as cluster:
            for puppet in cluster.puppets:
                guard(puppet, "drop", "iifname != enP7s7")
            self.assert_slow(cluster, "passes ARP and no TCP", ANY_RANGE)


class Containers(Unreachable):
    def test_the_id_comes_from_one(self):
        def check(second, words):
            with failing("pair --decoys=docker") as cluster:
                contain(cluster, 0)
                if second:
                    contain(cluster, 1, second)
                self.assert_rendezvous_fails(cluster, words, HOST_NETWORK, never=["firewall"])

        cases = [("172.17.0.2", CONTAINER), ("172.17.0.3", CONTAINER), (None, "private to a")]
        self.each(check, cases)

    def test_one_without_the_rdma_devices_is_told_which_flag_it_lacks(self):
        if Path("/dev/infiniband").exists():
            self.skipTest("this machine has /dev/infiniband")
        with Cluster("pair --rdma") as cluster:
            # The emulated libibverbs then lists no device, as the real one does there.
            cluster.on_node(0, "mv /run/braid-lab/rdma/state /run/braid-lab/rdma/hidden")
            cluster.on_node(0, "mv /dev/infiniband /dev/hidden")
            cluster.init()
            self.assert_warned(cluster, range(2), "over TCP", "there is no /dev/infiniband")

    def test_two_that_have_met_on_a_host(self):
        with failing("pair --decoys=docker") as cluster:
            path = cluster.new_id(cluster.hand)
            for puppet in cluster.puppets:
                contain(cluster, puppet.rank)
            for puppet in cluster.puppets:
                puppet.tell(f"init 0 {path} {puppet.rank} 2")
            for puppet in cluster.puppets:
                self.assertRegex(puppet.answer().text, f"{CONTAINER}.*{HOST_NETWORK}")

    def test_one_behind_nat_joins_a_host_and_is_told_why_it_is_slow(self):
        with Cluster("pair --decoys=docker", after_up=True) as cluster:
            contain(cluster, 1)
            self.assert_slow(cluster, f"node1 is {CONTAINER}", HOST_NETWORK)


class Addresses(Unreachable):
    def test_nodes_that_have_the_same_addresses_or_no_subnet_in_common(self):
        def check(subnet, words):
            with failing("pair --no-ipv6 --no-management") as cluster:
                for half, device in enumerate(HALVES):
                    readdress(cluster.puppets[1], device, f"10.{subnet + half}.0.1/30")
                self.assert_rendezvous_fails(cluster, words, "braid up", never=["firewall"])

        self.each(check, [(100, "is also that of"), (50, "no route leads to 10.10")])

    def test_the_same_on_the_cables_alone(self):
        def check(subnet, words):
            with Cluster("pair --no-ipv6", after_up=True) as cluster:
                for half, device in enumerate(HALVES):
                    readdress(cluster.puppets[1], device, f"10.{subnet + half}.0.1/30")
                self.assert_slow(cluster, words, "braid up")

        self.each(check, [(100, "both have the address"), (50, "share no subnet")])

    def test_no_address_and_no_ipv6(self):
        with Cluster("pair --no-ipv6 --addresses none") as cluster:
            self.assert_slow(cluster, "no fabric device with both carrier and an", "braid up")

    def test_a_host_that_is_gone_is_not_taken_for_a_firewall(self):
        with failing("pair --no-management") as cluster:
            cluster.cut("0.0", silent=True)
            self.assert_rendezvous_fails(cluster, "nothing answers ARP", never=["firewall"])

    def test_nor_is_a_route_that_takes_the_subnet_elsewhere(self):
        with failing("pair --no-ipv6 --addresses none --decoys=wifi") as cluster:
            cluster.on_node(0, "ip address flush dev wlP9s9")
            inside(cluster.puppets[1], "ip route add 192.168.0.10 via 192.168.50.1", "")
            self.assert_rendezvous_fails(cluster, "another route keeps", never=["firewall"])

    def test_machines_with_one_name_are_still_two(self):
        with Cluster("pair", NCCL_HOSTID="spark") as cluster:
            used = cluster.traffic(cluster.init(), "all_reduce")
            self.assertEqual(set(used), halves("0.0", "1.0"))
            self.assert_quiet(cluster)


if __name__ == "__main__":
    main()
