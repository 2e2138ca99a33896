"""A cluster of `braid lab` with a puppet for each rank, which a test drives from outside."""

import json
import os
import re
import shlex
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import unittest
from collections import Counter, namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BUILD = Path(os.environ["BUILD"]).resolve()
PATIENCE = 45
MEBIBYTE = 1 << 20
# Control messages stay far below this, and any large call far above.
TRICKLE = MEBIBYTE // 4
# Bytes a second on each path: 20 heartbeats, with their headers and TCP's acknowledgements.
HEARTBEATS = 20 * 250
SYSTEM_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR = 2, 4, 5, 6
OPERATIONS = [
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "reduce",
    "alltoall",
    "gather",
    "scatter",
    "shift",
]

Answer = namedtuple("Answer", "code at text")


def environment(settings):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("NCCL_", "BRAID_"))}
    device = {"BRAID_DEVICE": os.environ.get("BRAID_DEVICE", "cpu")}
    return kept | device | {name: str(value) for name, value in settings.items()}


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.02)


def entering(puppet):
    """The words that run a command in the network of a puppet's node."""
    enter = ["nsenter", f"--target={puppet.pid}", "--net"]
    if os.readlink(f"/proc/{puppet.pid}/ns/user") != os.readlink("/proc/self/ns/user"):
        enter += ["--user", "--preserve-credentials"]
    return enter


def inside(puppet, command, text):
    """Runs a command that changes the network of a puppet's node."""
    subprocess.run([*entering(puppet), *command.split()], input=text, text=True, check=True)


class Puppet:
    """See puppet.c."""

    def __init__(self, connection):
        connection.settimeout(PATIENCE)
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid = struct.unpack("3i", credentials)[0]
        self.connection = connection
        self.answers = connection.makefile()
        self.killed = self.ended = False
        rank, self.host = self.ask("shell echo $RANK $(uname -n)").split()
        self.rank = int(rank)

    def tell(self, order):
        self.connection.sendall(f"{order}\n".encode())

    def answer(self):
        line = self.answers.readline()
        assert line, "a puppet has ended"
        code, at, text = line.split(" ", 2)
        return Answer(int(code), float(at), text.strip())

    def success(self):
        answer = self.answer()
        assert answer.code == 0, answer
        return answer.text

    def ask(self, order):
        self.tell(order)
        return self.success()

    def signal(self, number):
        os.kill(self.pid, number)
        if number == signal.SIGKILL:
            self.killed = self.ended = True

    def is_in(self, call, task=None):
        """Whether a thread is blocked in that call of the kernel, and not waiting for a core."""
        return call in Path(f"/proc/{self.pid}/task/{task or self.pid}/wchan").read_text()

    def exit(self):
        self.tell("exit")
        self.await_end()

    def await_end(self):
        assert not self.answers.readline()
        self.ended = True

    def close(self):
        self.answers.close()
        self.connection.close()


class Group:
    """One communicator, as `slot` of each of these puppets."""

    def __init__(self, puppets, slot):
        self.puppets, self.slot = puppets, slot

    def tell(self, order, *words):
        for puppet in self.puppets:
            puppet.tell(" ".join(map(str, (order, self.slot, *words))))

    def successes(self):
        return [puppet.success() for puppet in self.puppets]

    def ask(self, order, *words):
        self.tell(order, *words)
        return self.successes()

    def start(self, operation, size=4 * MEBIBYTE, root=0, times=1):
        self.tell("call", OPERATIONS.index(operation), size // 4, root, times)

    def call(self, *arguments, **options):
        self.start(*arguments, **options)
        self.successes()

    def churn(self, size=300_000):
        self.tell("churn", size // 4)

    def stop(self):
        """Ends a churn. Returns its rounds, and the seconds of the longest."""
        for puppet in self.puppets:
            puppet.tell("stop")
        rounds, longest = zip(*(text.split() for text in self.successes()), strict=True)
        return int(rounds[0]), max(map(float, longest))


class Cluster:
    """`ranks` gives each puppet's node. One more puppet joins nothing, and moves the cables.

    The nodes have Linux's default ARP, unless they are to be as `braid up` leaves them."""

    def __init__(self, lab, ranks=None, after_up=False, **settings):
        if ranks is None:
            ranks = range(int(match[1]) if (match := re.match(r"\w+:(\d+)", lab)) else 2)
        self.nodes = list(ranks)
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name)
        self.ids = 0
        self.settled = True  # no warning is still to come
        self.puppets = []
        self.listener = socket.create_server(str(self.folder / "master"), family=socket.AF_UNIX)
        self.listener.settimeout(PATIENCE)
        places = ",".join(map(str, [*self.nodes, self.nodes[0]]))
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [
                    *(BUILD / "braid", "lab", *lab.split(), "--ranks", places, "--keep-going"),
                    *([] if after_up else ["--twin-arp"]),
                    *("--report", self.folder / "report", "--"),
                    *(BUILD / "tests/cluster_puppet", self.folder / "master"),
                ],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(settings),
            )

    def __enter__(self):
        try:
            puppets = [Puppet(self.listener.accept()[0]) for _ in range(len(self.nodes) + 1)]
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        *self.puppets, self.hand = sorted(puppets, key=lambda puppet: puppet.rank)
        return self

    def __exit__(self, kind, error, trace):
        everyone = [*self.puppets, self.hand] if self.puppets else []
        try:
            if not kind:
                self.finish(everyone)
        except BaseException as late:
            kind = type(late)
            raise
        finally:
            self.process.kill()
            self.process.wait()
            if kind:
                print(f"{self.process.args}\n{self.log()}", file=sys.stderr)
            for puppet in everyone:
                puppet.close()
            self.listener.close()
            self.scratch.cleanup()

    def finish(self, everyone):
        """The ranks must exit cleanly, and with no further warning."""
        warnings = self.warnings()
        for puppet in everyone:
            if not puppet.ended:
                puppet.tell("exit")
        self.process.wait(PATIENCE)
        for rank in json.loads((self.folder / "report").read_text())["ranks"]:
            assert rank["exit"] == 0 or everyone[rank["rank"]].killed, rank
        assert self.warnings() == warnings or not self.settled

    def new_id(self, maker):
        self.ids += 1
        path = self.folder / f"id{self.ids}"
        maker.ask(f"id {path}")
        return path

    def group(self, members=None, slot=0):
        return Group([self.puppets[m] for m in members] if members else self.puppets, slot)

    def start_init(self, members=None, slot=0):
        group = self.group(members, slot)
        path = self.new_id(group.puppets[0])
        for rank, puppet in enumerate(group.puppets):
            puppet.tell(f"init {slot} {path} {rank} {len(group.puppets)}")
        return group

    def init(self, members=None, slot=0):
        group = self.start_init(members, slot)
        group.init_seconds = max(map(float, group.successes()))
        return group

    def freeze_during_init(self, rank):
        """Stops `rank` between the rendezvous and its first connection."""
        path = self.new_id(self.hand)
        *early, late = sorted(self.puppets, key=lambda puppet: puppet.rank != rank)
        for puppet in early:
            puppet.tell(f"init 0 {path} {puppet.rank} {len(self.puppets)}")
        tasks = Path(f"/proc/{self.hand.pid}/task").iterdir()
        (host,) = (task.name for task in tasks if (task / "comm").read_text() == "braid-meet\n")

        def both_wait():
            time.sleep(0.03)
            return early[0].is_in("poll") and self.hand.is_in("poll", host)

        wait_until(lambda: all(both_wait() for _ in range(5)), "the rendezvous")
        early[0].signal(signal.SIGSTOP)
        late.tell(f"init 0 {path} {late.rank} {len(self.puppets)}")
        wait_until(lambda: early[1].is_in("nanosleep"), "the others to have met")

    def on_node(self, node, command):
        """For any node, with a rank or without."""
        return self.hand.ask(f"shell braid lab exec {node} {shlex.quote(command)}")

    def cut(self, where, silent=False):
        self.hand.ask(f"shell braid lab cut {'--silent' if silent else ''} {where}")

    def mend(self, where):
        self.hand.ask(f"shell braid lab mend {where}")

    def lose(self, where, share):
        self.hand.ask(f"shell braid lab lose {where} {share}")

    def report(self):
        return json.loads(self.hand.ask("shell braid lab report"))

    def sent(self):
        """Bytes so far, by NODE.PORT.HALF or by a name such as 0.management."""
        return Counter(
            {
                f"{node['node']}."
                + ("{port}.{half}" if device["kind"] == "half" else "{kind}").format(
                    **device
                ): device["tx_bytes"]
                for node in self.report()["nodes"]
                for device in node["devices"]
            }
        )

    def rdma_counts(self, counter):
        """One of the emulated NIC's counters, by NODE.PORT.HALF."""
        return Counter(
            {
                f"{node['node']}.{device['port']}.{device['half']}": device["rdma"][counter]
                for node in self.report()["nodes"]
                for device in node["devices"]
                if device["kind"] == "half"
            }
        )

    def sent_up(self):
        """Bytes so far from all the leaf switches to the spine."""
        return sum(uplink["tx_bytes"] for uplink in self.report()["uplinks"])

    def data(self, sent, since):
        """The devices in `sent` that had more than the control traffic of that much time."""
        paths = max(Counter(self.nodes).values()) * (len(self.nodes) - 1)
        limit = TRICKLE + HEARTBEATS * paths * (time.monotonic() - since)
        return {name: size for name, size in sent.items() if size > limit}

    def traffic(self, group, *arguments, **options):
        """The bytes that each device sends for a call, if it has data to send."""
        since, before = time.monotonic(), self.sent()
        group.call(*arguments, **options)
        return self.data(self.sent() - before, since)

    def await_use(self, group, used):
        """Makes calls until one has data on just these devices."""
        deadline = time.monotonic() + PATIENCE
        while set(seen := self.traffic(group, "all_reduce")) != used:
            assert time.monotonic() < deadline, f"{set(seen) ^ used} differ, in {seen}"

    def log(self):
        return (self.folder / "log").read_text()

    def warnings(self, *words):
        """Those with all these words, as (host, text)."""
        found = re.findall(r"^(\w+):\d+ braid warning: (.*)$", self.log(), re.MULTILINE)
        return [(host, text) for host, text in found if all(word in text for word in words)]


def halves(*ports):
    return {f"{port}.{half}" for port in ports for half in (0, 1)}


def ring_halves(size):
    return halves(*(f"{node}.{port}" for node in range(size) for port in (0, 1)))


class Case(unittest.TestCase):
    def assert_quiet(self, cluster):
        self.assertEqual(cluster.warnings(), [])

    def assert_warned(self, cluster, hosts, *words):
        """Exactly one warning from each of these nodes, with all these words, and no other."""
        wait_until(lambda: len(cluster.warnings()) >= len(hosts), "the warnings")
        warnings = cluster.warnings()
        self.assertCountEqual([host for host, _ in warnings], [f"node{n}" for n in hosts])
        for _, text in warnings:
            for word in words:
                self.assertIn(word, text)

    def each(self, function, cases):
        """Cases spend most of their time waiting, so several run at once."""
        with ThreadPoolExecutor(4) as pool:
            for case, outcome in [(case, pool.submit(function, *case)) for case in cases]:
                with self.subTest(case):
                    outcome.result()


def skip_without_labs():
    probe = subprocess.run(
        [BUILD / "braid", "lab", "pair", "true"], capture_output=True, text=True, check=False
    )
    if "cannot make namespaces" in probe.stderr or "privileged container" in probe.stderr:
        print("skipped:", probe.stderr)
        sys.exit(77)


def main():
    skip_without_labs()
    unittest.main()
