"""Over RDMA: communicators given up half made (ROUNDS times), that sleep, or in a daemon."""

import os
import time

from cluster import MEBIBYTE, Case, Cluster, main, wait_until

# These three are as in tests/support/abandon.h.
SPLIT, INIT = 0, 4
TUNABLES = "glibc.malloc.tcache_count=0"
ROUNDS = int(os.environ.get("ROUNDS", "200"))
# A round takes 0.55 MiB of rings for each peer, and registers them with each half.
PINNED_SLACK = 48 * MEBIBYTE


def pinned(cluster):
    return max(node["rdma"]["peak_pinned_bytes"] for node in cluster.report()["nodes"])


def descriptors(puppet):
    return set(os.listdir(f"/proc/{puppet.pid}/fd"))


class Abandoned(Case):
    def test_neither_the_process_nor_its_nic_holds_more(self):
        with Cluster("ring:3 --rdma", GLIBC_TUNABLES=TUNABLES) as cluster:
            group = cluster.init()
            for puppet in group.puppets:
                puppet.connection.settimeout(60 + ROUNDS)
            before = pinned(cluster)
            for kind in (SPLIT, INIT):
                print(*group.ask("abandon", kind, ROUNDS), sep="\n")
            self.assertLess(pinned(cluster), before + PINNED_SLACK)
            group.call("all_reduce")


class Idle(Case):
    def test_a_communicator_that_slept_through_a_cut_works(self):
        with Cluster("ring:3 --rdma") as cluster:
            group = cluster.init()
            group.call("all_reduce")
            cluster.settled = False
            time.sleep(1.5)
            cluster.cut("0.0")
            time.sleep(2)
            group.call("alltoall")


class Guest(Case):
    def test_no_rdma_device_takes_the_place_of_closed_stdio(self):
        with Cluster("pair --rdma") as cluster:
            for puppet in cluster.puppets:
                puppet.ask("close-output")
            cluster.init().call("all_reduce")
            for puppet in cluster.puppets:
                wait_until(lambda p=puppet: not descriptors(p) & {"1", "2"}, "free numbers")


if __name__ == "__main__":
    main()
