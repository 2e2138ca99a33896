"""A lost path is only a pause. CUTS and SEED set the length and the course of the random test."""

import os
import random
import time

from cluster import MEBIBYTE, Case, Cluster, halves, main, ring_halves, wait_until

BOTH_WAYS = [(False,), (True,)]  # with loss of carrier, and silently
FAILED = ("the cable between", "has failed", "used again once it is back")


class Failover(Case):
    def start(self, cluster):
        group = cluster.init()
        group.call("all_reduce")
        return group

    def cut_under_load(self, cluster, group, *places, silent):
        group.churn()
        for place in places:
            cluster.cut(place, silent)
        group.stop()

    def test_a_half_leaves_its_twin_to_carry_on(self):
        def check(silent, threads):
            with Cluster("pair", BRAID_TCP_THREADS=threads) as cluster:
                group = self.start(cluster)
                self.cut_under_load(cluster, group, "0.0.1", silent=silent)
                self.assert_warned(cluster, [0, 1], *FAILED, "enP2p1s0f0np0 to enP2p1s0f0np0")
                self.assertEqual(set(cluster.traffic(group, "all_reduce")), {"0.0.0", "1.0.0"})
                cluster.mend("0.0.1")
                cluster.await_use(group, halves("0.0", "1.0"))
                self.assert_warned(cluster, [0, 1])

        self.each(check, [(False, 0), (True, 0), (False, 2), (True, 2)])

    def test_a_blocked_stderr_delays_the_warning_and_not_the_job(self):
        timeout = 3
        with Cluster("pair", BRAID_TIMEOUT=timeout) as cluster:
            group = self.start(cluster)
            blocked = cluster.puppets[0]
            blocked.ask("block-stderr")
            cluster.cut("0.0.1")
            self.assert_warned(cluster, [1], *FAILED)
            tasks = os.listdir(f"/proc/{blocked.pid}/task")
            wait_until(lambda: any(blocked.is_in("pipe_write", t) for t in tasks), "the write")
            # Without heartbeats, the other rank would have given this one up by now.
            time.sleep(timeout + 1)
            group.call("all_reduce")
            line = blocked.ask("drain-stderr")
            for words in (*FAILED, "braid warning", "The job goes on"):
                self.assertIn(words, line)

    def test_a_cable_leaves_the_other_way_round_the_ring(self):
        def check(silent):
            with Cluster("ring:4") as cluster:
                group = self.start(cluster)
                self.cut_under_load(cluster, group, "0.0", silent=silent)
                self.assert_warned(
                    cluster, [0, 1], *FAILED, "enp1s0f0np0", "enP2p1s0f0np0", "a relay through"
                )
                used = set(cluster.traffic(group, "all_reduce"))
                self.assertEqual(used, ring_halves(4) - halves("0.0", "1.1"))
                cluster.mend("0.0")
                cluster.await_use(group, ring_halves(4))
                self.assertLess(max(cluster.sent()[f"{n}.management"] for n in range(4)), MEBIBYTE)
                self.assert_warned(cluster, [0, 1])

        self.each(check, BOTH_WAYS)

    def test_packed_slots_of_the_fused_norm_are_resent_and_relayed(self):
        def check(silent):
            # Slow cables, so that each cut finds packed slots on their way.
            with Cluster("ring:3 --rate 20M", BRAID_PACK="lossless") as cluster:
                group = cluster.init()
                group.tell("churn-norm", 384)
                wait_until(lambda: cluster.sent()["0.0.1"] > MEBIBYTE // 4, "the first slots")
                cluster.cut("0.0", silent)
                self.assert_warned(cluster, [0, 1], *FAILED, "a relay through")
                for puppet in group.puppets:
                    puppet.tell("stop")
                for text in group.successes():
                    payload, wire = map(int, text.split()[2:])
                    self.assertLess(wire, 0.75 * payload)

        self.each(check, BOTH_WAYS)

    def test_nodes_of_several_ranks_outlive_a_cable(self):
        with Cluster("ring:3", [0, 1, 2, 0, 1, 2], BRAID_MANAGEMENT="control") as cluster:
            group = cluster.init()
            cluster.settled = False
            self.cut_under_load(cluster, group, "0.0", silent=False)
            used = cluster.traffic(group, "all_reduce", 8 * MEBIBYTE)
            self.assertEqual(set(used), ring_halves(3) - halves("0.0", "1.1"))

    def test_a_schedule_for_leaf_switches_outlives_a_half(self):
        with Cluster("leaves:2x2", [0, 2, 1, 3], BRAID_MANAGEMENT="control") as cluster:
            for puppet, node in zip(cluster.puppets, cluster.nodes, strict=True):
                puppet.ask(f"set BRAID_LEAF s{node // 2}")
            group = cluster.init()
            cluster.settled = False
            group.churn(4 * MEBIBYTE)
            cluster.cut("0.0.1")
            group.stop()
            before = cluster.sent_up()
            used = set(cluster.traffic(group, "all_reduce", 8 * MEBIBYTE))
            # Each leaf still sends one copy to the spine. Without the names it would send two.
            self.assertLess(cluster.sent_up() - before, 2 * 1.25 * 8 * MEBIBYTE)
            self.assertIn("0.0.0", used)
            self.assertNotIn("0.0.1", used)

    def test_half_then_ring_then_management_and_back(self):
        def check(silent):
            with Cluster("ring:3") as cluster:
                cluster.init()
                pair = cluster.init([0, 1], slot=1)
                steps = [
                    ("0.0.0", {"0.0.1", "1.1.1"}),
                    ("0.0.1", halves("0.1", "2.0", "2.1", "1.0")),
                    ("1.0", {"0.management", "1.management"}),
                ]
                for place, used in steps:
                    self.cut_under_load(cluster, pair, place, silent=silent)
                    cluster.await_use(pair, used)
                said = [host for host, text in cluster.warnings() if "data for" in text]
                self.assertCountEqual(said, ["node0", "node1"])
                for (place, _), (_, used) in zip(steps[:0:-1], steps[-2::-1], strict=True):
                    cluster.mend(place)
                    cluster.await_use(pair, used)

        self.each(check, BOTH_WAYS)

    def test_a_second_failure_during_the_recovery(self):
        def check(silent, delay):
            with Cluster("ring:4") as cluster:
                group = self.start(cluster)
                group.churn()
                cluster.cut("0.0", silent)
                time.sleep(delay)
                cluster.cut("2.0", silent)
                group.stop()
                group.call("alltoall")
                wait_until(lambda: len(cluster.warnings(*FAILED)) >= 4, "both cables' names")

        self.each(check, [(False, 0), (True, 0.3), (True, 0.5)])

    def test_the_only_cable_is_waited_for(self):
        def check(silent):
            with Cluster("pair --no-management") as cluster:
                group = self.start(cluster)
                group.churn()
                cluster.cut("0.0", silent)
                time.sleep(1.5)
                cluster.mend("0.0")
                group.stop()
                cluster.await_use(group, halves("0.0", "1.0"))

        self.each(check, BOTH_WAYS)

    def test_a_path_that_has_died_unnoticed_is_not_named_as_the_detour(self):
        with Cluster("ring:2 --no-management") as cluster:
            self.start(cluster)
            cluster.hand.ask("shell braid lab cut --silent 0.1 && braid lab cut 0.0")
            self.assert_warned(cluster, [0, 1], *FAILED, "The job waits for it")
            cluster.mend("0.0")
            cluster.mend("0.1")
            cluster.settled = False

    def test_a_cable_that_flaps_carries_nothing_until_it_is_steady(self):
        with Cluster("ring:2") as cluster:
            group = self.start(cluster)
            group.churn(2 * MEBIBYTE)
            cluster.cut("0.0")
            self.assert_warned(cluster, [0, 1], *FAILED)
            before = cluster.sent()
            # In one command, so that it is never up for long, however slow this test is.
            cluster.hand.ask(
                "shell for i in 1 2 3 4; do braid lab mend 0.0; sleep 0.3; braid lab cut 0.0; done"
            )
            sent = cluster.sent() - before
            group.stop()
            self.assertLess(sum(sent[half] for half in halves("0.0", "1.1")), MEBIBYTE // 8)
            cluster.mend("0.0")
            cluster.await_use(group, ring_halves(2))
            self.assert_warned(cluster, [0, 1])

    def test_the_warning_repeats_while_the_job_is_degraded(self):
        with Cluster("pair", BRAID_PATIENCE=1) as cluster:
            self.start(cluster)
            cluster.cut("0.0.1")
            words = ("is still out", "enP2p1s0f0np0", "goes on over")
            wait_until(lambda: len(dict(cluster.warnings(*words))) == 2, "both ends' reminders")
            self.assertEqual(len(cluster.warnings(*FAILED)), 2)
            cluster.settled = False

    def test_random_cuts_and_mends_under_changing_data(self):
        seed = int(os.environ.get("SEED") or random.randrange(1 << 32))
        cuts = int(os.environ.get("CUTS", "30"))

        def check(lab, size, threads):
            chance = random.Random(f"{seed} {lab}")
            places = [f"{node}.0{half}" for node in range(size) for half in ("", "", ".0", ".1")]
            places += [f"{node}.management" for node in range(size)]
            out = []
            with Cluster(lab, BRAID_TCP_THREADS=threads) as cluster:
                group = self.start(cluster)
                group.churn()
                for count in range(1, cuts // 2 + 1):
                    out.append(chance.choice(places))
                    cluster.cut(out[-1], silent=chance.random() < 0.5)
                    time.sleep(chance.choice([0, 0.01, 0.1, 0.3, 0.7]))
                    # Up to three at once. Now and then all are mended, and the job must move.
                    while len(out) > (chance.randrange(3) if count % 10 else 0):
                        cluster.mend(out.pop(chance.randrange(len(out))))
                    if count % 10 == 0:
                        group.stop()
                        group.churn()
                for place in out:
                    cluster.mend(place)
                group.stop()
                cluster.await_use(group, ring_halves(size))
                cluster.settled = False

        print(f"SEED={seed}")
        self.each(check, [("ring:4", 4, 0), ("ring:3 --addresses none", 3, 2)])


if __name__ == "__main__":
    main()
