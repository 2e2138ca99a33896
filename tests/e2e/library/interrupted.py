"""Faults while communicators are made and ended. The soak tests found each of these."""

import signal
import time

from cluster import Case, Cluster, main, wait_until


class Interrupted(Case):
    def test_the_rendezvous_waits_for_a_cable_that_is_out_when_the_id_is_made(self):
        def check(place, silent):
            # Only the management network joins nodes 0 and 2.
            with Cluster("ring:4", [0, 2]) as cluster:
                cluster.cut(place, silent)
                group = cluster.start_init()
                time.sleep(3.5)  # ARP gives up after 3 s
                cluster.mend(place)
                group.successes()
                group.call("all_reduce", 4000)
                cluster.settled = False

        places = ["0.management", "2.management"]
        self.each(check, [(place, silent) for place in places for silent in (False, True)])

    def test_a_rank_that_waits_at_the_rendezvous_moves_off_a_cable_that_is_cut(self):
        def check(delay, silent):
            with Cluster("pair", BRAID_TIMEOUT=8) as cluster:
                late, early = cluster.puppets
                path = cluster.new_id(cluster.hand)
                # So the cable is the way that it takes.
                cluster.cut("1.management")
                early.tell(f"init 0 {path} 1 2")
                wait_until(lambda: cluster.hand.ask("shell ss -Hnt state established"), "its call")
                time.sleep(0.5)
                cluster.mend("1.management")
                cluster.cut("0.0", silent)
                time.sleep(delay)
                late.tell(f"init 0 {path} 0 2")
                cluster.group().successes()
                cluster.group().call("all_reduce", 4000)
                cluster.settled = False

        # With no delay, the roster is first sent into the cut.
        self.each(check, [(0, False), (0, True), (5, True)])

    def step_and_stall(self, cluster, pairs):
        """Each pair's ranks run in turns, the nth pair's for n turns. One then stays stopped."""
        paths = [cluster.new_id(cluster.hand) for _ in pairs]
        for pair, path in zip(pairs, paths, strict=True):
            for rank, puppet in enumerate(pair.puppets):
                puppet.tell(f"init 0 {path} {rank} 2")
            pair.puppets[1].signal(signal.SIGSTOP)
        for turn in range(len(pairs)):
            time.sleep(0.05)
            for pair in pairs[turn:]:
                pair.puppets[turn % 2].signal(signal.SIGSTOP)
                pair.puppets[1 - turn % 2].signal(signal.SIGCONT)
        time.sleep(12)  # a new socket gets 10 s to speak
        for puppet in cluster.puppets:
            puppet.signal(signal.SIGCONT)

    def test_a_long_stall_at_any_step_of_sharing_memory_is_no_death(self):
        turns = 10
        with Cluster("pair", [0, 0] * turns) as cluster:
            pairs = [cluster.group([2 * n, 2 * n + 1]) for n in range(turns)]
            self.step_and_stall(cluster, pairs)
            for pair in pairs:
                pair.successes()
                pair.call("all_reduce", 4000)
            cluster.settled = False


if __name__ == "__main__":
    main()
