"""A half that loses packets is demoted, named with its loss, and used again once it is sound."""

import re
import subprocess
import time

from cluster import MEBIBYTE, Case, Cluster, entering, halves, inside, main, wait_until

TRANSPORTS = ("", "--rdma")
LOSSY, SOUND = "enP2p1s0f0np0|roceP2p1s0f0", "enp1s0f0np0|rocep1s0f0"
# TCP resends after 200 ms, and again 400 ms later. Bare acknowledgements have no PSH.
LOSE_DATA = """table inet brief {
    set brief { type inet_proto; flags timeout; elements = { tcp timeout %s }; }
    chain in {
        type filter hook input priority 0
        iifname "enP2p1s0f0np0" meta l4proto @brief tcp flags & psh == psh counter drop
    }
}
"""


def on_each_transport(*cases):
    return [(f"{lab} {transport}", *rest) for lab, *rest in cases for transport in TRANSPORTS]


class Job:
    """Small calls, on a cluster whose halves are as `braid up` leaves them."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.group = cluster.init()

    def run_until(self, condition, what):
        wait_until(lambda: self.group.call("alltoall", 4096, times=50) or condition(), what)

    def run_for(self, seconds):
        end = time.monotonic() + seconds
        self.run_until(lambda: time.monotonic() > end, "the time to pass")

    def await_warnings(self, count):
        self.run_until(lambda: len(self.cluster.warnings()) >= count, "the warnings")

    def sent(self):
        sent = self.cluster.sent()
        if "--rdma" in self.cluster.process.args:
            sent += self.cluster.rdma_counts("tx_bytes")
        return sent

    def used(self):
        """The devices that send anything like their share of a large call."""
        before = self.sent()
        self.group.call("alltoall", 8 * MEBIBYTE)
        return {name for name, size in (self.sent() - before).items() if size > MEBIBYTE}

    def await_use(self, wanted, unwanted=()):
        """A measurement's padding can pass for data, and can rest a half, but only for a moment."""

        def is_so():
            used = self.used()
            return wanted <= used and not used & {*unwanted, "0.management"}

        self.run_until(is_so, f"the use of {wanted}")


class Lossy(Case):
    def assert_figures(self, cluster, least, most):
        for _, text in cluster.warnings():
            figures = re.findall(r"([\d.]+)% of", text)
            self.assertTrue(figures, text)
            for figure in figures:
                self.assertTrue(least <= float(figure) <= most, text)

    def test_a_lossy_half_is_demoted_and_named_each_time(self):
        def check(lab, settings):
            with Cluster(lab, after_up=True, NCCL_DEBUG="INFO", **settings) as cluster:
                job = Job(cluster)
                for times in (1, 2):
                    cluster.lose("0.0.1", "1%")
                    job.await_warnings(2 * times)
                    self.assert_warned(cluster, [0, 1] * times, "% of the packets to node0. ")
                    job.await_use({"0.0.0", "1.0.0"}, {"0.0.1", "1.0.1"})
                    if times == 1:
                        cluster.lose("0.0.1", 0)
                        wait_until(lambda: cluster.log().count("is sound again") == 2, "the return")
                        job.await_use(halves("0.0", "1.0"))
                self.assert_figures(cluster, 0.3, 3)
                for _, text in cluster.warnings():
                    self.assertRegex(text, f"({LOSSY}).* loses .* goes on over .*({SOUND})")

        self.each(check, [*on_each_transport(("pair", {})), ("pair", {"BRAID_TCP_THREADS": 2})])

    def test_only_the_peers_that_it_leads_to_give_it_up(self):
        def check(lab, places, pairs, others):
            with Cluster(lab, after_up=True) as cluster:
                job = Job(cluster)
                for place in places:
                    cluster.lose(place, "1%")
                job.await_warnings(2 * len(pairs))
                job.await_use(others, places)
                named = [
                    re.search(r"between node(\d) and node(\d)", text).groups()
                    for _, text in cluster.warnings("goes on over")
                ]
                self.assertCountEqual(named, [tuple(p[::way]) for p in pairs for way in (1, -1)])
                self.assertEqual(len(cluster.warnings()), len(named))

        self.each(
            check,
            on_each_transport(
                ("ring:3", ["0.0.1", "1.1.1"], ["01"], halves("1.0", "2.0", "2.1", "0.1")),
                ("switch:3", ["0.0.1"], ["01", "02"], halves("1.0", "2.0")),
            ),
        )

    def test_with_no_better_half_it_is_named_and_kept(self):
        def check(lab, cut, settings, used):
            with Cluster(lab, after_up=True, **settings) as cluster:
                job = Job(cluster)
                if cut:
                    cluster.cut(cut)
                    job.await_warnings(2)
                cluster.lose("0.0", "1%")
                job.run_until(
                    lambda: len(cluster.warnings(" loses ", "stays in use")) >= len(used),
                    "the warnings",
                )
                job.await_use(used)
                self.assertEqual(cluster.warnings("management"), [])
                self.assertEqual(cluster.warnings(" loses ", "goes on over"), [])
                cluster.settled = False

        self.each(
            check,
            on_each_transport(
                ("pair", "0.0.0", {}, {"0.0.1", "1.0.1"}),
                ("pair", None, {"BRAID_PATIENCE": 3}, halves("0.0", "1.0")),
            ),
        )

    def test_a_segment_that_is_lost_twice_is_not_taken_for_a_failed_cable(self):
        def check(settings):
            with Cluster("pair", after_up=True, **settings) as cluster:
                cluster.init()
                inside(cluster.puppets[0], "nft -f -", LOSE_DATA % "500ms")
                time.sleep(2.5)
                rules = [*entering(cluster.puppets[0]), "nft", "list", "table", "inet", "brief"]
                self.assertRegex(subprocess.check_output(rules, text=True), "counter packets [1-9]")
                self.assertEqual(cluster.warnings("has failed"), [])

        self.each(check, [({},), ({"BRAID_TCP_THREADS": 2},)])

    def test_a_half_that_goes_on_carrying_only_acknowledgements_is_given_up(self):
        with Cluster("pair", after_up=True) as cluster:
            job = Job(cluster)
            inside(cluster.puppets[0], "nft -f -", LOSE_DATA % "1h")
            job.run_until(lambda: cluster.warnings("has failed", "it fell silent"), "the warning")
            job.await_use({"0.0.0", "1.0.0"})
            cluster.settled = False

    def test_slight_loss_is_tolerated(self):
        def check(lab):
            with Cluster(lab, after_up=True) as cluster:
                job = Job(cluster)
                cluster.lose("0.0.1", "0.05%")
                job.run_for(4)
                job.await_use(halves("0.0", "1.0"))
                self.assert_quiet(cluster)

        self.each(check, on_each_transport(("pair",)))


if __name__ == "__main__":
    main()
