"""Brief faults while communicators are made and ended. The soak tests found each of these."""

import time

from cluster import Case, Cluster, main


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


if __name__ == "__main__":
    main()
