"""A rank that dies or falls silent is an error that names it. One that only pauses is not."""

import signal
import time

from cluster import REMOTE_ERROR, Case, Cluster, main, wait_until

EACH_OF_FOUR = [(rank,) for rank in range(4)]


class Losses(Case):
    def assert_named(self, cluster, victim, *words):
        for puppet in cluster.puppets:
            if puppet is not victim:
                answer = puppet.answer()
                self.assertEqual(answer.code, REMOTE_ERROR, answer)
                for word in (f"rank {victim.rank} (host {victim.host}, pid", *words):
                    self.assertIn(word, answer.text)

    def start_calls(self, cluster):
        group = cluster.init()
        group.tell("until-error", 300_000)
        time.sleep(0.05)

    def test_a_rank_that_is_killed_during_calls(self):
        def check(rank, lab):
            # With no time limit, only noticing the death can end the calls.
            with Cluster(lab, BRAID_TIMEOUT=1000) as cluster:
                self.start_calls(cluster)
                cluster.puppets[rank].signal(signal.SIGKILL)
                self.assert_named(cluster, cluster.puppets[rank], "its process has ended")
                self.assert_quiet(cluster)

        self.each(check, [*((rank, "ring:4") for rank in range(4)), (1, "chain:3")])

    def test_a_rank_that_is_frozen_during_calls(self):
        def check(rank):
            with Cluster("ring:4", BRAID_TIMEOUT=3) as cluster:
                self.start_calls(cluster)
                cluster.puppets[rank].signal(signal.SIGSTOP)
                self.assert_named(cluster, cluster.puppets[rank], "3 s (BRAID_TIMEOUT)")
                cluster.puppets[rank].signal(signal.SIGCONT)
                self.assertEqual(cluster.puppets[rank].answer().code, REMOTE_ERROR)

        self.each(check, EACH_OF_FOUR)

    def test_a_host_that_loses_every_cable(self):
        def check(silent):
            with Cluster("ring:4", BRAID_TIMEOUT=3) as cluster:
                self.start_calls(cluster)
                cluster.cut(2, silent)
                self.assert_named(cluster, cluster.puppets[2], "BRAID_TIMEOUT")
                self.assertEqual(cluster.puppets[2].answer().code, REMOTE_ERROR)
                cluster.settled = False

        self.each(check, [(False,), (True,)])

    def test_a_rank_that_is_killed_or_frozen_during_init(self):
        def check(rank, number):
            timeout = 1000 if number == signal.SIGKILL else 3
            with Cluster("ring:4 --decoys=docker", BRAID_TIMEOUT=timeout) as cluster:
                victim = cluster.puppets[rank]
                cluster.freeze_during_init(rank)
                # Before any call to it, or with those in progress.
                time.sleep(rank % 2 * 0.6)
                victim.signal(number)
                self.assert_named(cluster, victim)
                if number == signal.SIGSTOP:
                    victim.signal(signal.SIGKILL)

        self.each(check, [(r, n) for r in range(4) for n in (signal.SIGKILL, signal.SIGSTOP)])

    def test_the_maker_of_the_id_is_frozen_while_a_rank_waits(self):
        with Cluster("pair", BRAID_TIMEOUT=3, BRAID_PATIENCE=1) as cluster:
            early, maker = cluster.puppets
            early.tell(f"init 0 {cluster.new_id(maker)} 0 2")
            wait_until(lambda: cluster.warnings("ranks to call init: 1"), "a reminder")
            maker.signal(signal.SIGSTOP)
            answer = early.answer()
            maker.signal(signal.SIGCONT)
            self.assertEqual(answer.code, REMOTE_ERROR, answer)
            self.assertIn("has been silent for 3 s (BRAID_TIMEOUT)", answer.text)

    def test_a_short_freeze_passes_in_silence(self):
        def check(rank):
            with Cluster("ring:4") as cluster:
                victim = cluster.puppets[rank]
                cluster.freeze_during_init(rank)
                time.sleep(1.2)
                victim.signal(signal.SIGCONT)
                group = cluster.group()
                group.successes()
                group.churn()
                victim.signal(signal.SIGSTOP)
                time.sleep(1.2)
                victim.signal(signal.SIGCONT)
                time.sleep(0.8)
                group.stop()
                self.assert_quiet(cluster)

        self.each(check, EACH_OF_FOUR)

    def test_a_whole_job_may_pause_for_longer_than_the_timeout(self):
        """Whichever of a rank's threads runs first afterwards must see that it was away."""
        with Cluster("pair", BRAID_TIMEOUT=2, BRAID_TCP_THREADS=4) as cluster:
            group = cluster.init()
            group.churn()
            time.sleep(0.3)
            for number, seconds in 2 * ((signal.SIGSTOP, 2.3), (signal.SIGCONT, 0.3)):
                for puppet in cluster.puppets:
                    puppet.signal(number)
                time.sleep(seconds)
            group.stop()
            self.assert_quiet(cluster)

    def test_a_rank_that_leaves_after_its_last_call_is_no_error(self):
        with Cluster("ring:4") as cluster:
            group = cluster.init()
            workers = cluster.group([1, 2, 3])
            group.call("reduce", 1000)
            workers.start("gather", 1000)
            workers.successes()
            for puppet in workers.puppets:
                puppet.tell("exit")
                puppet.ended = True
            cluster.group([0]).call("gather", 1000)
            cluster.group([0]).ask("destroy")
            self.assertNotIn("braid", cluster.log())


if __name__ == "__main__":
    main()
