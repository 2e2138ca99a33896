"""A healthy job never dies: ranks that are stopped, and links that are silent, are waited for.

Unless a test says otherwise, the settings are the defaults. So outages outlast 30 s.
OUTAGE sets their length in seconds."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cluster import MEBIBYTE, REMOTE_ERROR, SYSTEM_ERROR, Case, Cluster, inside, main, wait_until

OUTAGE = float(os.environ.get("OUTAGE", "35"))
TRANSPORTS = ("", "--rdma")
LATE = ("waits for", "has said nothing for", "stopped or starved")
REFUSE_NEW_CALLS = """table inet firewall {
    chain in { type filter hook input priority 0; tcp flags == syn reject with tcp reset; }
}
"""
DELAY_PATHS_AND_CALLS = """table inet late {
    set brief { type inet_proto; flags timeout; elements = { tcp timeout 500ms }; }
    chain in {
        type filter hook input priority 0; meta l4proto @brief tcp sport . tcp dport { %s } drop
    }
    chain out { type filter hook output priority 0; meta l4proto @brief tcp flags == syn drop; }
}
"""
ESTABLISHED, LISTENING = "01", "0A"


def pause(puppet, seconds):
    puppet.signal(signal.SIGSTOP)
    time.sleep(seconds)
    puppet.signal(signal.SIGCONT)


def name_of(puppet):
    return f"rank {puppet.rank} (host {puppet.host}, pid"


def list_sockets(puppet):
    """Each TCP socket's own port, its peer's port and its state."""
    tables = (Path(f"/proc/{puppet.pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return [(int(row[1][-4:], 16), int(row[2][-4:], 16), row[3]) for row in rows]


def find_dialler(cluster):
    """Of a pair, the end that makes the paths: it has accepted fewer connections."""

    def count_accepted(puppet):
        sockets = list_sockets(puppet)
        listening = {port for port, _, state in sockets if state == LISTENING}
        return sum(state == ESTABLISHED and port in listening for port, _, state in sockets)

    return min(cluster.puppets, key=count_accepted)


class LongOutages(Case):
    """They spend their time asleep, so all run at once."""

    def assert_only_named(self, cluster, victim):
        for puppet in cluster.puppets:
            texts = [text for host, text in cluster.warnings(*LATE) if host == puppet.host]
            self.assertEqual(any(name_of(victim) in text for text in texts), puppet is not victim)
        others = set(cluster.warnings()) - set(cluster.warnings(*LATE))
        self.assertEqual([text for _, text in others if "has waited" not in text], [])

    def an_idle_rank_is_stopped(self, lab):
        with Cluster(lab) as cluster:
            group = cluster.init()
            pause(cluster.puppets[1], OUTAGE)
            group.call("alltoall")
            group.ask("async")
            self.assert_quiet(cluster)

    def an_idle_host_is_silenced(self, lab):
        with Cluster(lab) as cluster:
            group = cluster.init()
            cluster.cut(1, silent=True)
            time.sleep(OUTAGE)
            group.ask("async")
            cluster.mend(1)
            group.call("alltoall")
            cluster.settled = False

    def a_rank_is_stopped_during_calls(self, lab):
        with Cluster(lab) as cluster:
            group = cluster.init()
            group.churn()
            time.sleep(0.2)
            pause(cluster.puppets[1], OUTAGE)
            group.stop()
            self.assert_only_named(cluster, cluster.puppets[1])

    def the_only_relay_is_stopped(self, lab):
        with Cluster(lab) as cluster:
            cluster.init()
            ends = cluster.init([0, 2], slot=1)
            cluster.cut("0.management")
            ends.churn()
            pause(cluster.puppets[1], OUTAGE)
            ends.stop()
            self.assertEqual(len(cluster.warnings(*LATE, "a process that relays for it")), 2)
            cluster.settled = False

    def a_rank_is_stopped_before_a_split(self, lab):
        with Cluster(lab) as cluster:
            group = cluster.init()
            cluster.puppets[1].signal(signal.SIGSTOP)
            cluster.group(slot=1).tell("split", 0, 0)
            pause(cluster.puppets[1], OUTAGE)
            group.successes()
            cluster.group(slot=1).call("all_reduce")
            self.assert_only_named(cluster, cluster.puppets[1])

    def the_maker_of_the_id_is_stopped(self, lab):
        with Cluster(lab) as cluster:
            path = cluster.new_id(cluster.puppets[0])
            cluster.puppets[0].signal(signal.SIGSTOP)
            for puppet in cluster.puppets:
                puppet.tell(f"init 0 {path} {puppet.rank} 2")
            pause(cluster.puppets[0], OUTAGE)
            cluster.group().successes()
            cluster.group().call("all_reduce")
            self.assertTrue(cluster.warnings("made the id", "stopped or starved"))

    def a_rank_is_stopped_after_the_rendezvous(self, lab):
        with Cluster(lab) as cluster:
            cluster.freeze_during_init(1)
            pause(cluster.puppets[1], OUTAGE)
            cluster.group().successes()
            cluster.group().call("alltoall")
            self.assert_only_named(cluster, cluster.puppets[1])

    def the_wait_for_a_silent_host_counts_from_its_start(self, lab):
        with Cluster(lab) as cluster:
            cluster.init()
            cluster.cut(1, silent=True)
            time.sleep(5)
            began = time.monotonic()
            cluster.group([0]).tell("until-error", 1000)
            answer = cluster.puppets[0].answer()
            self.assertEqual(answer.code, REMOTE_ERROR, answer)
            self.assertIn(name_of(cluster.puppets[1]), answer.text)
            self.assertIn("30 s (BRAID_TIMEOUT)", answer.text)
            self.assertGreater(answer.at - began, 30)
            cluster.settled = False

    def the_host_of_the_maker_is_silent(self, lab):
        with Cluster(lab) as cluster:
            cluster.init()
            maker, other = cluster.puppets
            path = cluster.new_id(maker)
            cluster.cut(0, silent=True)
            other.tell(f"init 1 {path} 1 2")
            answer = other.answer()
            self.assertEqual(answer.code, SYSTEM_ERROR, answer)
            self.assertIn("cannot reach the rendezvous", answer.text)
            self.assertEqual(cluster.warnings("host answers"), [])
            cluster.settled = False

    def test_each(self):
        cases = [
            (check, f"{lab} {transport}")
            for check, lab in [
                (self.an_idle_rank_is_stopped, "ring:3"),
                (self.an_idle_host_is_silenced, "pair"),
                (self.a_rank_is_stopped_during_calls, "pair"),
                (self.the_wait_for_a_silent_host_counts_from_its_start, "pair"),
            ]
            for transport in TRANSPORTS
        ]
        cases += [
            (self.the_only_relay_is_stopped, "chain:3"),
            (self.a_rank_is_stopped_before_a_split, "pair"),
            (self.the_maker_of_the_id_is_stopped, "pair"),
            (self.the_host_of_the_maker_is_silent, "pair"),
            (self.a_rank_is_stopped_after_the_rendezvous, "ring:4 --rdma"),
        ]
        with ThreadPoolExecutor(len(cases)) as pool:
            for case, outcome in [(case, pool.submit(*case)) for case in cases]:
                with self.subTest(f"{case[0].__name__} on {case[1]}"):
                    outcome.result()


class BusyLinks(Case):
    def test_a_rank_that_relays_for_others_still_gives_up_a_silent_host(self):
        with Cluster("chain:4", BRAID_TIMEOUT=5) as cluster:
            cluster.init()
            ends = cluster.init([0, 2], slot=1)
            relay, victim = cluster.puppets[1], cluster.puppets[3]
            ends.churn()
            relay.tell(f"exchange 0 {victim.rank}")
            time.sleep(0.5)  # until its own word has arrived, so that only the receive waits
            cluster.cut(3, silent=True)
            answer = relay.answer()
            self.assertEqual(answer.code, REMOTE_ERROR, answer)
            self.assertIn(name_of(victim), answer.text)
            ends.stop()
            cluster.settled = False


class Refusals(Case):
    def test_an_address_that_passes_to_another_machine_proves_no_death(self):
        def check(transport, at_once):
            with Cluster(f"ring:5 {transport}", range(4)) as cluster:
                group = cluster.init()
                victim = cluster.puppets[2]
                if at_once:
                    victim.signal(signal.SIGSTOP)
                cluster.on_node(2, "ip address flush dev enP7s7")
                cluster.on_node(4, "ip address add 192.168.0.12/24 dev enP7s7")
                for node in (0, 1, 3):
                    cluster.on_node(node, "ip neighbour flush dev enP7s7")
                if not at_once:
                    wait_until(lambda: len(cluster.warnings("enP7s7")) >= 3, "the warnings")
                for seconds in (0.5, 3):
                    pause(victim, seconds)
                    group.call("alltoall", 1000)
                group.ask("async")
                self.assertNotIn("has ended", cluster.log())
                cluster.settled = False

        self.each(check, [(t, at_once) for t in TRANSPORTS for at_once in (False, True)])

    def test_nor_does_a_firewall_that_refuses_only_new_calls(self):
        with Cluster("pair") as cluster:
            group = cluster.init()
            inside(cluster.puppets[1], "nft -f -", REFUSE_NEW_CALLS)
            pause(cluster.puppets[1], 3)
            group.call("all_reduce")
            self.assert_quiet(cluster)

    def test_nor_does_one_that_refuses_the_calls_of_the_answering_end_after_an_outage(self):
        def check(transport, late):
            with Cluster(f"pair {transport}") as cluster:
                group = cluster.init()
                inside(find_dialler(cluster), "nft -f -", REFUSE_NEW_CALLS)
                cluster.cut(1, silent=True)
                time.sleep(3 + late)
                cluster.mend(1)
                group.call("all_reduce")
                self.assertNotIn("has ended", cluster.log())
                cluster.settled = False

        self.each(check, [(t, late) for t in TRANSPORTS for late in (0, 0.6)])


class IdleLosses(Case):
    def await_async_error(self, puppet):
        def error():
            puppet.tell("async 0")
            return puppet.answer()

        wait_until(lambda: error().code, "an asynchronous error")
        answer = error()
        self.assertEqual(answer.code, REMOTE_ERROR)
        return answer.text

    def test_a_death_is_told_at_once_and_fails_only_the_calls_that_need_that_rank(self):
        def check(transport, was_stopped):
            with Cluster(f"ring:4 {transport}", BRAID_TIMEOUT=1000) as cluster:
                cluster.init()
                *others, victim = cluster.puppets
                if was_stopped:
                    victim.signal(signal.SIGSTOP)
                    time.sleep(2)
                victim.signal(signal.SIGKILL)
                for puppet in others:
                    self.assertIn(name_of(victim), self.await_async_error(puppet))
                self.assert_warned(cluster, range(3), "has lost", "its process has ended")
                others[0].tell("exchange 0 1")
                others[1].ask("exchange 0 0")
                others[0].success()

        self.each(check, [(t, was_stopped) for t in TRANSPORTS for was_stopped in (False, True)])

    def test_so_is_that_of_a_stopped_process_whose_port_closes_before_its_paths(self):
        def check(transport):
            with Cluster(f"pair {transport}") as cluster:
                cluster.init()
                witness, victim = cluster.puppets
                paths = {
                    f"{port} . {peer}"
                    for port, peer, state in list_sockets(victim)
                    if state == ESTABLISHED
                }
                victim.signal(signal.SIGSTOP)
                time.sleep(2)
                inside(witness, "nft -f -", DELAY_PATHS_AND_CALLS % ", ".join(paths))
                victim.signal(signal.SIGKILL)
                self.assertIn(name_of(victim), self.await_async_error(witness))
                self.assert_warned(cluster, [0], "has lost", "its process has ended")

        self.each(check, [(transport,) for transport in TRANSPORTS])

    def test_so_is_a_death_behind_a_neighbour_that_is_stopped(self):
        def check(transport):
            with Cluster(f"chain:3 {transport}") as cluster:
                cluster.init()
                witness, neighbour, victim = cluster.puppets
                neighbour.signal(signal.SIGSTOP)
                time.sleep(1)
                victim.signal(signal.SIGKILL)
                self.assertIn(name_of(victim), self.await_async_error(witness))
                neighbour.signal(signal.SIGCONT)
                cluster.settled = False

        self.each(check, [(transport,) for transport in TRANSPORTS])

    def test_a_death_that_takes_time_to_prove_is_not_blamed_on_a_cable(self):
        # A refusal on the management network may be another machine's, so it has to stand.
        with Cluster("pair") as cluster:
            cluster.cut("0.0")
            cluster.init()
            witness, victim = cluster.puppets
            victim.signal(signal.SIGKILL)
            self.assertIn(name_of(victim), self.await_async_error(witness))
            wait_until(lambda: cluster.warnings("has lost"), "the warning")
            self.assertEqual(cluster.warnings("the cable between"), [])
            cluster.settled = False

    def test_a_rank_that_was_given_up_learns_so_and_blames_nobody_else(self):
        def check(lab, rank):
            with Cluster(lab, BRAID_TIMEOUT=2) as cluster:
                cluster.init()
                ends = cluster.puppets[0], cluster.puppets[-1]
                victim, waiter = ends[rank], ends[not rank]
                victim.signal(signal.SIGSTOP)
                waiter.tell(f"exchange 0 {victim.rank}")
                self.assertEqual(waiter.answer().code, REMOTE_ERROR)
                victim.signal(signal.SIGCONT)
                self.assertIn("it had given this process up", self.await_async_error(victim))
                # On a GPU, the waiter's stream is held.
                cluster.group([waiter.rank]).ask("destroy")

        # Either may be the one that makes the paths.
        self.each(check, [(lab, r) for lab in ("pair", "chain:3") for r in (0, 1)])


class SlowInits(Case):
    def assert_on_cables(self, cluster, group):
        group.successes()
        used = cluster.traffic(group, "alltoall", MEBIBYTE)
        self.assertEqual([name for name in used if "management" in name], [])
        self.assertEqual(cluster.warnings("management network"), [])
        self.assertEqual(cluster.warnings("does not"), [])

    def test_ranks_that_stall_during_init_keep_their_cables(self):
        seed = int(os.environ.get("SEED") or random.randrange(1 << 32))

        def check(number):
            chance = random.Random(f"{seed} {number}")
            with Cluster(f"ring:4 {TRANSPORTS[number % 2]}") as cluster:
                group = cluster.start_init()
                for _ in range(3):
                    time.sleep(chance.uniform(0, 0.15))
                    stalled = chance.sample(cluster.puppets, chance.randint(1, 2))
                    for puppet in stalled:
                        puppet.signal(signal.SIGSTOP)
                    time.sleep(chance.uniform(0.4, 0.8))
                    for puppet in stalled:
                        puppet.signal(signal.SIGCONT)
                self.assert_on_cables(cluster, group)
                self.assert_quiet(cluster)

        print(f"SEED={seed}")
        self.each(check, [(number,) for number in range(int(os.environ.get("JOBS", "6")))])

    def test_so_do_ranks_on_a_congested_lan(self):
        def check(transport):
            with Cluster(f"ring:4 {transport}") as cluster:
                for node in range(4):
                    cluster.on_node(
                        node, "tc qdisc add dev enP7s7 root tbf rate 200kbit burst 2k latency 1s"
                    )
                self.assert_on_cables(cluster, cluster.start_init())
                cluster.settled = False

        self.each(check, [(transport,) for transport in TRANSPORTS])

    def test_the_warning_of_the_management_network_comes_again_with_its_cause(self):
        with Cluster("pair") as cluster:
            group = cluster.init()
            for count in (2, 4):
                cluster.cut("0.0")
                cluster.await_use(group, {"0.management", "1.management"})
                wait_until(lambda n=count: len(cluster.warnings("data for")) == n, "the warnings")
                cluster.mend("0.0")
                cluster.await_use(group, {"0.0.0", "0.0.1", "1.0.0", "1.0.1"})
            cluster.settled = False


if __name__ == "__main__":
    main()
