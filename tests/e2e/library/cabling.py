"""Any cabling works with no settings, and the data takes the cables."""

import signal
import tempfile
import time
from pathlib import Path

from cluster import MEBIBYTE, TRICKLE, Case, Cluster, halves, inside, main, ring_halves

ONE_PACKET_AT_A_TIME = [
    f"link set {name} gso_max_segs 1" for name in ("enp1s0f0np0", "enP2p1s0f0np0")
]
DROP_LARGER_THAN = """table inet switch {
    chain in { type filter hook prerouting priority 0; meta length gt %d drop; }
}
"""
# Of each connection, on the second half.
DROP_FIRST_CALLS = """table ip switch {
    set seen { type inet_service; flags dynamic; }
    chain in {
        type filter hook prerouting priority 0
        iifname enP2p1s0f0np0 tcp flags == syn tcp sport != @seen add @seen { tcp sport } drop
    }
}
"""
# Only slots make so long a bundle of packets, and a veth checks no sums.
SPOIL_SLOTS = """table ip switch {
    chain in {
        type filter hook prerouting priority 0
        meta l4proto tcp meta length gt 12000 @th,1600,32 set 0x5a5a5a5a
    }
}
"""


class Cabling(Case):
    def check(self, lab, used, ranks=None, after_up=False):
        """Every operation is exact, in silence, and only the halves in `used` carry data."""
        with Cluster(lab, ranks, after_up) as cluster:
            since = time.monotonic()
            cluster.init().ask("all")
            sent = cluster.sent()
            self.assertEqual(set(cluster.data(sent, since)), used, sent)
            self.assert_quiet(cluster)

    def test_every_operation_is_exact_on_every_shape(self):
        self.each(
            self.check,
            [
                *((f"ring:{size}", ring_halves(size)) for size in (8, 5, 4, 3)),
                ("pair", halves("0.0", "1.0")),
                ("chain:3", halves("0.0", "1.1", "1.0", "2.1")),
                ("switch:4", halves("0.0", "1.0", "2.0", "3.0")),
            ],
        )

    def test_any_port_to_any_port_whatever_the_names(self):
        self.each(
            self.check,
            [
                ("0.1-1.1 --mixed-names", halves("0.1", "1.1")),
                ("0.0-1.0,1.1-2.1,2.0-0.1 --mixed-names", ring_halves(3), [0, 1, 2]),
                ("ring:2", ring_halves(2)),
                ("0.0-1.1,1.0-s0,2.0-s0", halves("0.0", "1.1", "1.0", "2.0"), [0, 1, 2]),
            ],
        )

    def test_any_addresses(self):
        flags = [
            "--addresses 24",
            "--addresses planes",
            "--addresses link-local",
            "--addresses none",
            "--addresses none --no-management",
        ]
        self.each(self.check, [(f"ring:3 {more}", ring_halves(3)) for more in flags])

    def test_any_ipv4_addresses_alone_once_halves_answer_only_for_themselves(self):
        labs = [f"ring:3 --no-ipv6 --addresses {mode}" for mode in ("30", "planes", "link-local")]
        self.each(self.check, [(lab, ring_halves(3), None, True) for lab in labs])

    def test_with_no_ipv6_to_turn_to_tcp_is_exact_and_loses_no_half_in_silence(self):
        def check(mode):
            with Cluster(f"ring:3 --no-ipv6 --addresses {mode}") as cluster:
                group = cluster.init()
                group.ask("all")
                used = set(cluster.traffic(group, "all_reduce"))
                # Which half wins the race to answer is chance, so there may be nothing to say.
                cluster.settled = False
                self.assertTrue(used == ring_halves(3) or cluster.warnings(), used)
                for _, text in cluster.warnings():
                    self.assertRegex(text, "answers ARP .* net.ipv4.conf.all.arp_ignore=1")

        self.each(check, [("30",), ("planes",), ("link-local",)])

    def test_where_the_twin_has_surely_won_that_is_named_and_the_half_is_kept(self):
        """As when a neighbour's entry is older than arp_ignore."""

        def check(misled):
            with Cluster("pair --no-ipv6", after_up=True) as cluster:
                near, far = cluster.puppets[misled], cluster.puppets[1 - misled]
                address = far.ask("shell ip -brief address show enp1s0f0np0").split()[2]
                twin = far.ask("shell ip -brief link show enP2p1s0f0np0").split()[2]
                entry = f"{address.split('/')[0]} lladdr {twin} dev enp1s0f0np0"
                inside(near, f"ip neighbour replace {entry}", "")
                cluster.await_use(cluster.init(), halves("0.0", "1.0"))
                self.assert_warned(cluster, [misled], "answers ARP for enp1s0f0np0", "arp_ignore=1")

        self.each(check, [(0,), (1,)] * 2)

    def test_a_subnet_for_each_name_on_a_ring_is_no_cause_for_a_warning(self):
        names = ("enp1s0f0np0", "enP2p1s0f0np0", "enp1s0f1np1", "enP2p1s0f1np1")
        with Cluster("0.0-1.0,1.1-2.1,2.0-3.0,3.1-0.1 --addresses none", range(4)) as cluster:
            for node, puppet in enumerate(cluster.puppets):
                lines = [
                    f"address add 192.168.{100 + i}.{node + 1}/24 dev {name}"
                    for i, name in enumerate(names)
                ]
                inside(puppet, "ip -batch -", "\n".join(lines))
            self.assertEqual(set(cluster.traffic(cluster.init(), "all_reduce")), ring_halves(4))
            self.assert_quiet(cluster)

    def test_mtus_that_differ(self):
        self.check("ring:3 --mtu 1=1500 --mtu 2.0.1=4000", ring_halves(3))

    def test_a_switch_with_a_smaller_mtu_is_named_and_smaller_packets_are_used(self):
        def check(dropping, passes):
            with Cluster("switch:2", BRAID_MANAGEMENT="off") as cluster:
                for puppet in cluster.puppets:
                    # Or TCP's packets would cross a veth in bundles.
                    inside(puppet, "ip -batch -", "\n".join(ONE_PACKET_AT_A_TIME))
                for node in dropping:
                    inside(cluster.puppets[node], "nft -f -", DROP_LARGER_THAN % passes)
                group = cluster.init()
                self.assertEqual(set(cluster.traffic(group, "all_reduce")), halves("0.0", "1.0"))
                kept = f"kept to {1500 if passes >= 1500 else 1280} bytes"
                self.assert_warned(cluster, range(2), "MTU 9000", kept, "MTU of the switch")

        # Either rank may be the one that calls, so a loss one way is one of offers or of answers.
        self.each(check, [([0], 1500), ([1], 4000), ([0, 1], 1450)])

    def test_a_half_that_loses_its_first_call_is_still_found(self):
        with Cluster("pair --no-ipv6", after_up=True) as cluster:
            for puppet in cluster.puppets:
                inside(puppet, "nft -f -", DROP_FIRST_CALLS)
            self.assertEqual(
                set(cluster.traffic(cluster.init(), "all_reduce")), halves("0.0", "1.0")
            )
            self.assert_quiet(cluster)

    def test_one_that_never_answers_is_named(self):
        with Cluster("pair") as cluster:
            cluster.cut("0.0.1", silent=True)
            self.assertEqual(set(cluster.traffic(cluster.init(), "all_reduce")), {"0.0.0", "1.0.0"})
            [(_, text)] = cluster.warnings()
            self.assertRegex(text, "enP2p1s0f0np0 does not reach enP2p1s0f0np0 .*braid doctor")

    def test_a_path_that_spoils_bytes_fails_init(self):
        with Cluster("pair", BRAID_TIMEOUT=5) as cluster:
            for puppet in cluster.puppets:
                inside(puppet, "nft -f -", SPOIL_SLOTS)
            answers = [puppet.answer() for puppet in cluster.start_init().puppets]
            self.assertNotIn(0, [answer.code for answer in answers])
            self.assertRegex(str(answers), "test message from rank . .* arrived with wrong bytes")
            cluster.settled = False

    def test_devices_that_lie_about_carry_nothing(self):
        self.check("ring:4 --decoys", ring_halves(4))

    def test_many_containers_do_not_crowd_out_the_management_network(self):
        veths = "".join(
            f"link add a{i} up type veth peer name b{i}\nlink set b{i} up\n"
            f"address add fe80::a:{i}/64 dev a{i} nodad\n"
            for i in range(20)
        )
        with Cluster("ring:4") as cluster:
            inside(cluster.puppets[0], "ip -batch -", veths)
            cluster.init().call("all_reduce")

    def test_ranks_in_any_order_any_subset_and_several_on_a_node(self):
        self.each(
            self.check,
            [
                ("ring:5", ring_halves(5), [3, 0, 2, 4, 1]),
                ("ring:4", halves("3.0", "0.1", "0.0", "1.1"), [1, 3, 0]),
                ("ring:4", halves("2.0", "3.1"), [3, 2]),
                ("chain:3", halves("0.0", "1.1", "1.0", "2.1"), [0, 1, 2, 0, 1, 2]),
            ],
        )


class Streams(Case):
    def test_several_tcp_streams_share_both_halves(self):
        with Cluster("ring:4", BRAID_TCP_THREADS=4, NCCL_DEBUG="INFO") as cluster:
            group = cluster.init()
            group.ask("all")
            self.assertIn("4 streams for bulk", cluster.log())
            self.assertEqual(set(cluster.traffic(group, "all_reduce", times=4)), ring_halves(4))
            threads = cluster.puppets[0].ask("shell cat /proc/$PPID/task/*/comm").split()
            self.assertEqual(threads.count("braid-tcp"), 4)
            self.assert_quiet(cluster)

    def test_a_slow_half_gets_less(self):
        with Cluster("pair --rate 200M --rate 0.0.1=25M") as cluster:
            group = cluster.init()
            group.call("all_reduce", 8 * MEBIBYTE)
            sent = cluster.traffic(group, "all_reduce", 16 * MEBIBYTE)
            self.assertGreater(sent["0.0.0"], 2 * sent["0.0.1"])


class Relay(Case):
    def test_collectives_pass_only_between_neighbours(self):
        # A relay would send each byte twice, so the total shows that there was none.
        size = 8 * MEBIBYTE
        for lab in ("ring:5", "chain:4"):
            ranks = [0, 2, 4, 1, 3] if lab == "ring:5" else [2, 0, 3, 1]
            with Cluster(lab, ranks) as cluster:
                group = cluster.init()
                count = len(ranks)
                for operation, share, least in [
                    ("all_reduce", size, 2 * size),
                    ("all_gather", size // count, size),
                    ("reduce_scatter", size // count, size),
                    ("broadcast", size, size),
                    ("reduce", size, size),
                ]:
                    total = sum(cluster.traffic(group, operation, share, root=1).values())
                    self.assertLess(total, 1.1 * least * (count - 1), (lab, operation))
                    self.assertGreater(total, 0.9 * least * (count - 1), (lab, operation))

    def check_diagonal(self, cluster, pair):
        pair.ask("all")
        before = cluster.sent()
        used = cluster.traffic(pair, "shift", 8 * MEBIBYTE, root=1)
        sent = cluster.sent() - before  # `used` leaves out a half that has had only a slot.
        self.assertLessEqual(set(used), ring_halves(4))
        self.assertGreaterEqual(sum(sent[half] for half in ring_halves(4)), 4 * 8 * MEBIBYTE)
        self.assertEqual({name[0] for name in used}, set("0123"), "it goes both ways round")

    def test_a_diagonal_from_a_fresh_id_while_the_ranks_between_idle_or_work(self):
        with Cluster("ring:4") as cluster:
            cluster.init()
            pair, others = cluster.init([0, 2], slot=1), cluster.init([1, 3], slot=1)
            self.check_diagonal(cluster, pair)
            others.churn()
            self.check_diagonal(cluster, pair)
            others.stop()
            self.assert_quiet(cluster)

    def test_a_diagonal_by_splitting(self):
        with Cluster("ring:4") as cluster:
            world = cluster.init()
            for puppet in cluster.puppets:
                puppet.tell(f"split 1 0 {puppet.rank % 2}")
            world.successes()
            self.check_diagonal(cluster, cluster.group([0, 2], slot=1))
            self.assert_quiet(cluster)

    def test_ranks_relay_after_their_own_communicator_is_gone(self):
        with Cluster("ring:4", BRAID_MANAGEMENT="control") as cluster:
            cluster.init().ask("destroy")
            self.check_diagonal(cluster, cluster.init([2, 0]))
            self.assert_quiet(cluster)

    def test_ranks_relay_while_they_wait_in_another_call(self):
        with Cluster("ring:4") as cluster:
            cluster.init()
            pair = cluster.init([0, 2], slot=1)
            cluster.group([1, 3]).start("all_reduce")
            self.check_diagonal(cluster, pair)
            cluster.group([0, 2]).call("all_reduce")
            cluster.group([1, 3]).successes()
            self.assert_quiet(cluster)

    def test_a_diagonal_outlives_the_ranks_between(self):
        with Cluster("ring:4") as cluster:
            cluster.init()
            pair = cluster.init([0, 2], slot=1)
            cluster.puppets[1].exit()
            used = cluster.traffic(pair, "all_reduce")
            self.assertEqual(set(used), halves("0.1", "3.0", "3.1", "2.0"))
            self.assert_quiet(cluster)
            cluster.puppets[3].exit()
            used = cluster.traffic(pair, "all_reduce")
            self.assertEqual(set(used), {"0.management", "2.management"})
            self.assert_warned(cluster, [0, 2], "over the management network")

    def test_a_rank_that_exits_first_relays_what_is_under_way(self):
        with Cluster("chain:3", BRAID_MANAGEMENT="control") as cluster:
            cluster.init()
            pair = cluster.init([0, 2], slot=1)
            pair.start("all_reduce", times=30)
            cluster.puppets[1].exit()
            pair.successes()

    def test_and_waits_for_ends_that_lack_a_core_for_a_moment(self):
        def check(*paused):
            with Cluster("chain:3", BRAID_MANAGEMENT="control") as cluster:
                cluster.init()
                pair = cluster.init([0, 2], slot=1)
                pair.call("all_reduce")
                for rank in paused:
                    cluster.puppets[rank].signal(signal.SIGSTOP)
                pair.start("all_reduce", times=10)
                cluster.puppets[1].tell("exit")
                time.sleep(0.3)
                for rank in paused:
                    cluster.puppets[rank].signal(signal.SIGCONT)
                pair.successes()
                cluster.puppets[1].await_end()

        for paused in [(0,), (2,), (0, 2)]:
            with self.subTest(paused):
                check(*paused)

    def test_all_to_all_both_ways_round_a_long_ring_does_not_deadlock(self):
        with Cluster("ring:7") as cluster:
            used = cluster.traffic(cluster.init(), "alltoall", 5 * MEBIBYTE)
            self.assertEqual(set(used), ring_halves(7))
            self.assert_quiet(cluster)


class Choices(Case):
    def used(self, cluster):
        return set(cluster.traffic(cluster.init(), "all_reduce", times=4))

    def test_info_gives_the_topology_and_each_wire(self):
        with Cluster("ring:4", NCCL_DEBUG="INFO") as cluster:
            cluster.init()
            lines = [line for line in cluster.log().splitlines() if line.startswith("node0:")]
            self.assertLessEqual(len(lines), 6)
            for pattern in [
                "the ranks form a ring",
                "reaches rank 1 .*NET/Socket enp1s0f0np0 to enp1s0f1np1",
                "reaches rank 1 .*NET/Socket enP2p1s0f0np0 to enP2p1s0f1np1",
                "reaches rank 2 .*a relay through node[13]",
            ]:
                self.assertRegex("\n".join(lines), pattern)

    def test_that_goes_to_a_file_for_each_process_on_request(self):
        with tempfile.TemporaryDirectory() as folder:
            with Cluster("pair", NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=f"{folder}/%h.%p") as cluster:
                cluster.init()
                self.assertNotIn("reaches rank", cluster.log())
            for node in range(2):
                [path] = Path(folder).glob(f"node{node}.[0-9]*")
                self.assertRegex(path.read_text(), f"reaches rank {1 - node} .*NET/Socket")

    def test_the_management_network_is_the_last_resort_and_is_named(self):
        with Cluster("ring:4 --decoys", [0, 2]) as cluster:
            self.assertEqual(self.used(cluster), {"0.management", "2.management"})
            cluster.init(slot=1).call("all_reduce")
            self.assert_warned(
                cluster, [0, 2], "management network", "enP7s7", "no working cable", "check the"
            )

    def test_a_setting_forbids_it(self):
        for value, words in [("control", "BRAID_MANAGEMENT forbids"), ("off", "cannot reach")]:
            with Cluster("ring:4", [0, 2], BRAID_MANAGEMENT=value, BRAID_TIMEOUT=2) as cluster:
                answer = cluster.start_init().puppets[1].answer()
                self.assertNotEqual(answer.code, 0)
                self.assertIn(words, answer.text)
                cluster.puppets[0].signal(signal.SIGKILL)
                self.assertLess(max(cluster.sent().values()), TRICKLE)

    def test_with_it_off_not_even_heartbeats_go_there(self):
        with Cluster("ring:3 --no-ipv6", after_up=True, BRAID_MANAGEMENT="off") as cluster:
            self.assertEqual(self.used(cluster), ring_halves(3))
            # The rendezvous leaves the kernel to route, which asks in vain for the gateway.
            self.assertLess(max(cluster.sent()[f"{node}.management"] for node in range(3)), 1000)
            self.assert_quiet(cluster)

    def test_a_choice_of_devices_is_honoured(self):
        for value, half in [("enP2", 1), ("^enP2,enP7", 0), ("=enp1s0f0np0", 0)]:
            with Cluster("pair", NCCL_SOCKET_IFNAME=value) as cluster:
                self.assertEqual(self.used(cluster), {f"0.0.{half}", f"1.0.{half}"})
                self.assert_warned(cluster, range(2), "is idle", f"IFNAME={value} leaves", "unset")

    def test_a_choice_that_is_stale_or_cuts_the_fabric_is_overridden(self):
        def check(value):
            with Cluster("ring:3", NCCL_SOCKET_IFNAME=value) as cluster:
                self.assertEqual(self.used(cluster), ring_halves(3))
                self.assert_warned(cluster, range(3), "NCCL_SOCKET_IFNAME", "overridden", "unset")

        self.each(check, [("eth9",), ("enP7s7",), ("enp1s0f0np0,enP2p1s0f0np0",)])

    def test_so_is_an_address_family_that_the_cables_lack(self):
        with Cluster("pair --no-ipv6", after_up=True, NCCL_SOCKET_FAMILY="AF_INET6") as cluster:
            self.assertEqual(self.used(cluster), halves("0.0", "1.0"))
            self.assert_warned(cluster, range(2), "NCCL_SOCKET_FAMILY", "overridden", "unset")

    def test_a_recipe_for_rdma_does_no_harm_where_there_is_none(self):
        with Cluster("pair", NCCL_IB_HCA="mlx5_0", NCCL_IB_GID_INDEX=3) as cluster:
            self.assertEqual(self.used(cluster), halves("0.0", "1.0"))
            self.assert_quiet(cluster)

    def test_insisting_on_rdma_where_there_is_none_fails_with_the_cause(self):
        with Cluster("pair", NCCL_NET="IB") as cluster:
            for puppet in cluster.start_init().puppets:
                answer = puppet.answer()
                self.assertNotEqual(answer.code, 0)
                self.assertIn("NCCL_NET=IB is set, and no RDMA port reaches it", answer.text)


if __name__ == "__main__":
    main()
