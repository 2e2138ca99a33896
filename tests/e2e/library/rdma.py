"""The verbs wire, on the lab's emulated ConnectX-7."""

import time

from cluster import MEBIBYTE, SYSTEM_ERROR, Case, Cluster, halves, main, ring_halves, wait_until

SLOT = 128 << 10  # far more than the notes of a whole test
PAIR = halves("0.0", "1.0")
SWITCH = halves("0.0", "1.0", "2.0", "3.0")
STAGED = ("cannot register", "ulimit -l unlimited", "goes on over RDMA, through smaller rings")


def on_rdma(lab, *arguments, **options):
    return Cluster(f"{lab} --rdma", *arguments, **options)


def total(cluster, counter):
    return sum(cluster.rdma_counts(counter).values())


def peaks(cluster, name):
    return [node["rdma"][name] for node in cluster.report()["nodes"]]


class RdmaCase(Case):
    def used(self, cluster, group, size=16 * MEBIBYTE):
        """The halves whose NIC sends an all-reduce's data, if TCP sends none."""
        before = cluster.rdma_counts("tx_bytes")
        if cluster.traffic(group, "all_reduce", size):
            return None
        sent = cluster.rdma_counts("tx_bytes") - before
        return {half for half, size in sent.items() if size >= SLOT}

    def await_use(self, cluster, group, used):
        wait_until(lambda: self.used(cluster, group) == used, used)

    def check(self, lab, used, ranks=None):
        with on_rdma(lab, ranks) as cluster:
            group = cluster.init()
            group.ask("all")
            self.assertEqual(self.used(cluster, group), used)
            self.assertEqual(total(cluster, "unaligned_writes"), 0)
            self.assertEqual(total(cluster, "rnr"), 0)
            self.assert_quiet(cluster)


class Finding(RdmaCase):
    def test_every_operation_is_exact_on_every_shape(self):
        self.each(
            self.check,
            [
                ("pair", PAIR),
                ("ring:4 --mixed-names", ring_halves(4)),
                ("switch:4", SWITCH),
                ("ring:3 --addresses none --mtu 1=1500", ring_halves(3)),
            ],
        )

    def test_both_halves_are_used_every_time_with_ipv4_alone(self):
        def check(lab, used):
            with on_rdma(f"{lab} --no-ipv6") as cluster:
                self.assertEqual(self.used(cluster, cluster.init()), used)
                self.assert_quiet(cluster)

        # Which half wins the race to answer ARP is chance.
        cases = [("pair --addresses link-local", PAIR)] * 8
        for mode in ("link-local", "planes", "30"):
            cases += [(f"ring:3 --addresses {mode}", ring_halves(3))]
            cases += [(f"switch:4 --addresses {mode}", SWITCH)]
        self.each(check, cases)

    def test_a_queue_pair_that_cannot_connect_is_tried_again_at_init(self):
        # Either node may be the one that calls, and each has its own way to fail.
        labs = [f"pair --no-ipv6 --failed-connects {node}=1" for node in (0, 1)]
        self.each(self.check, [(lab, PAIR) for lab in labs])

    def test_and_afterwards(self):
        with on_rdma("pair --failed-connects 0=3") as cluster:
            group = cluster.init()
            cluster.settled = False
            self.await_use(cluster, group, PAIR)
            cluster.init(slot=1).ask("all")

    def test_one_that_never_can_is_named_and_no_firewall_is_blamed(self):
        # Which end calls is chance, so with three there is likelier to be one of each kind.
        with on_rdma("switch:3 --failed-connects 0.0.0=1000") as cluster:
            cluster.init().call("all_reduce")
            cluster.settled = False
            wait_until(lambda: cluster.warnings("timed out", "is tried again"), "the warning")
            self.assertEqual(cluster.warnings("firewall"), [])

    def test_a_stale_cache_line_fails_init(self):
        with on_rdma("pair --stale 1=1", BRAID_TIMEOUT=5) as cluster:
            answer = cluster.start_init().puppets[1].answer()
            self.assertEqual(answer.code, SYSTEM_ERROR)
            self.assertRegex(answer.text, "from rank 0 .*NET/IB.* wrong bytes; they are stale")
            cluster.puppets[0].answer()
            cluster.settled = False


class Memlock(RdmaCase):
    def test_rings_are_registered_only_with_the_devices_that_lead_to_their_peers(self):
        with on_rdma("ring:4") as cluster:
            cluster.init().call("all_reduce", 8 * MEBIBYTE)
            # To each of two neighbours, on two halves: 8 MiB of bulk rings, as much of transit
            # rings, 1 MiB of small rings, and the path's own.
            self.assertLess(max(peaks(cluster, "peak_pinned_bytes")), 2 * 2 * 19 * MEBIBYTE)

    def test_a_job_runs_over_rdma_in_8_mib_and_says_so(self):
        def check(lab, used, limited):
            with on_rdma(lab) as cluster:
                groups = [cluster.init(slot=slot) for slot in range(3)]
                self.assert_warned(cluster, limited, *STAGED)
                groups[0].ask("all")
                for group in groups:
                    self.assertEqual(self.used(cluster, group), used)

        self.each(
            check,
            [
                ("pair --memlock 8M", PAIR, [0, 1]),
                ("pair --memlock 1=8M", PAIR, [1]),
                ("switch:4 --memlock 8M", SWITCH, range(4)),
            ],
        )

    def test_within_it_a_cable_is_still_relayed_round_and_used_again(self):
        with on_rdma("ring:4 --memlock 8M") as cluster:
            group = cluster.init()
            cluster.settled = False
            group.churn()
            cluster.cut("0.0")
            group.stop()
            # New rings must not take the room of the paths that are out.
            cluster.init(slot=1).call("alltoall")
            self.await_use(cluster, group, ring_halves(4) - halves("0.0", "1.1"))
            cluster.mend("0.0")
            self.await_use(cluster, group, ring_halves(4))

    def test_where_not_even_a_path_fits_init_turns_to_tcp_and_names_the_limit(self):
        with on_rdma("pair --memlock 256K") as cluster:
            group = cluster.init()
            self.assertEqual(set(cluster.traffic(group, "all_reduce")), PAIR)
            wait_until(cluster.warnings, "the warning")
            for _, text in cluster.warnings():
                self.assertRegex(text, "memlock limit is 256 KiB.*TCP is used")
                self.assertNotIn("firewall", text)


class Loss(RdmaCase):
    def test_a_lossy_switch_is_not_taken_for_a_dead_cable(self):
        def check(share, settings, counter, least):
            with on_rdma(f"switch:4 --loss {share}", **settings) as cluster:
                group = cluster.init()
                wait_until(
                    lambda: group.call("alltoall", MEBIBYTE) or total(cluster, counter) >= least,
                    counter,
                )
                time.sleep(1)  # a warning would come this late
                self.assert_quiet(cluster)

        # Most losses are made good at once. It takes more of them to see the NIC wait for its
        # timer, which at 17 is longer than the silence that condemns a cable.
        recipe = {"NCCL_IB_TIMEOUT": 17, "NCCL_SOCKET_IFNAME": "enp1s0f0np0"}
        cases = [("1%", settings, "timeouts", 6) for settings in ({}, recipe)]
        self.each(check, [("0.1%", {}, "lost_packets", 50), *cases])

    def test_a_nic_that_would_wait_for_ever_is_replaced_and_the_cable_is_not_blamed(self):
        with on_rdma("pair --loss 1%", NCCL_IB_TIMEOUT=22) as cluster:
            group = cluster.init()
            cluster.settled = False
            wait_until(lambda: group.call("all_reduce") or cluster.warnings(), "a long wait")
            for _, text in cluster.warnings():
                self.assertRegex(text, "^RDMA between .* although their cable works")

    def test_the_bytes_on_their_way_to_one_receiver_are_bounded(self):
        with on_rdma("switch:4 --pcie-rate 1G") as cluster:
            cluster.init().call("gather", 8 * MEBIBYTE)
            # Two windows of 768 KiB, and the small rings of three senders. The bulk rings alone
            # would allow 12 MiB.
            self.assertLess(peaks(cluster, "peak_inbound_bytes")[0], 2.5 * MEBIBYTE)


class Striping(RdmaCase):
    def test_the_two_pcie_links_carry_what_they_can(self):
        def check(lab, share):
            with on_rdma(lab) as cluster:
                group = cluster.init()
                before = cluster.rdma_counts("tx_bytes")
                group.call("all_reduce", 8 * MEBIBYTE)
                sent = cluster.rdma_counts("tx_bytes") - before
                links = [sent[f"0.0.{half}"] + sent[f"0.1.{half}"] for half in (0, 1)]
                self.assertAlmostEqual(links[1] / sum(links), share, delta=0.04)

        self.each(
            check,
            [
                ("ring:3 --pcie-rate 40M", 1 / 2),
                ("switch:4 --pcie-rate 40M --pcie-rate 0.1=20M", 1 / 3),
            ],
        )


class Waking(RdmaCase):
    def test_a_relay_is_woken_for_slots_and_not_for_heartbeats(self):
        with on_rdma("ring:4") as cluster:
            cluster.init()
            diagonal = cluster.init([0, 2], slot=1)

            def heartbeats_wake_nobody():
                events, writes = total(cluster, "cq_events"), total(cluster, "writes")
                time.sleep(1)
                return total(cluster, "cq_events") == events and total(cluster, "writes") > writes

            for _ in range(2):
                wait_until(heartbeats_wake_nobody, "a quiet second")
                before = cluster.rdma_counts("cq_events")
                diagonal.call("all_reduce", 4096, times=4)
                woken = {half[0] for half in cluster.rdma_counts("cq_events") - before}
                self.assertTrue(woken & set("13"), woken)


class Failover(RdmaCase):
    def test_a_half_and_a_cable_fail_and_return(self):
        def check(lab, place, silent, whole, left):
            with on_rdma(lab) as cluster:
                group = cluster.init()
                group.churn()
                cluster.cut(place, silent)
                group.stop()
                self.assert_warned(cluster, [0, 1], "the cable between", "has failed")
                self.assertEqual(self.used(cluster, group), left)
                cluster.mend(place)
                self.await_use(cluster, group, whole)

        detour = ring_halves(4) - halves("0.0", "1.1")
        self.each(
            check,
            [
                *(("pair", "0.0.1", silent, PAIR, {"0.0.0", "1.0.0"}) for silent in (False, True)),
                *(("ring:4", "0.0", silent, ring_halves(4), detour) for silent in (False, True)),
            ],
        )


if __name__ == "__main__":
    main()
