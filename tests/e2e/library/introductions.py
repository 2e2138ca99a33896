"""Any process of a job relays, whether or not it shares a communicator with both ends."""

import time

from cluster import MEBIBYTE, Case, Cluster, halves, main, ring_halves

ROWS, COLUMNS = ([0, 1], [2, 3]), ([0, 2], [1, 3])


def init_all(cluster, groups, slot):
    """Side by side and each from its own id, as vLLM makes them."""
    groups = [cluster.start_init(members, slot) for members in groups]
    for group in groups:
        group.successes()
    return groups


class Introductions(Case):
    def test_both_dimensions_stay_on_the_cables_with_no_world(self):
        def check(lab, rows, columns, management="data"):
            with Cluster(lab, BRAID_MANAGEMENT=management) as cluster:
                init_all(cluster, rows, 0)
                for group in init_all(cluster, columns, 1):
                    group.call("alltoall")
                self.assertLess(max(cluster.sent()[f"{n}.management"] for n in range(4)), MEBIBYTE)
                self.assert_quiet(cluster)

        self.each(
            check,
            [
                ("ring:4", ROWS, COLUMNS),
                ("ring:4 --rdma", ROWS, COLUMNS),
                ("chain:3", [[0, 1]], [[0, 2]], "control"),
                ("ring:6", [[0, 1], [2, 3], [4, 5]], [[0, 2, 4], [1, 3, 5]]),
            ],
        )

    def test_the_diagonals_leave_the_management_network_if_they_were_made_first(self):
        with Cluster("ring:4") as cluster:
            first, _ = init_all(cluster, COLUMNS, 0)
            init_all(cluster, ROWS, 1)
            cluster.await_use(first, ring_halves(4))
            cluster.settled = False

    def test_they_relay_round_a_cable_that_is_pulled(self):
        with Cluster("ring:3") as cluster:
            pair = cluster.init([0, 1])
            cluster.init([1, 2], slot=1)
            cluster.cut("0.0")
            cluster.await_use(pair, halves("0.1", "2.0", "2.1", "1.0"))
            cluster.settled = False

    def test_two_that_could_not_meet_when_they_were_introduced_meet_later(self):
        def check(silent, timeout):
            with Cluster("chain:3", BRAID_TIMEOUT=timeout) as cluster:
                cluster.cut("1.management")
                cluster.cut("1.0", silent)
                cluster.init([0, 1])
                ends = cluster.init([0, 2], slot=1)
                time.sleep(4)
                cluster.mend("1.0")
                cluster.await_use(ends, halves("0.0", "1.1", "1.0", "2.1"))
                cluster.settled = False

        self.each(check, [(False, 3), (True, 3), (True, 1000)])

    def test_a_process_of_another_job_is_not_introduced(self):
        with Cluster("chain:3") as cluster:
            cluster.puppets[1].ask("set BRAID_JOB another")
            cluster.init([0, 1])
            ends = cluster.init([0, 2], slot=1)
            used = cluster.traffic(ends, "all_reduce")
            self.assertEqual(set(used), {"0.management", "2.management"})
            self.assert_warned(cluster, [0, 2], "run a rank on each node between")


if __name__ == "__main__":
    main()
